"""VITS and its descendants: `G_N.pth` and `D_N.pth`, where N is the step and the `iteration` inside is the epoch."""

from __future__ import annotations

import re
from dataclasses import replace

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.filenames import stem_of
from ckpttool.adapters.frameworks.torch import PLAIN_DICT_PRIORITY, draft_of, tree_of
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

_KEYS = {"model", "iteration", "optimizer", "learning_rate"}
# WaveGlow saves the same keys under other names, and its `iteration` is the step.
_NAME = re.compile(r"(?:G|D|DUR|WD)_(?:(?P<count>\d{1,18})|[A-Za-z]+)")
_ROLLING_COUNT = 2333333  # RVC's name for the one save that it keeps rewriting.


class Vits(Adapter):
    name = "vits"
    priority = PLAIN_DICT_PRIORITY

    def claims(self, probe: Probe) -> bool:
        tree = tree_of(probe) if _NAME.fullmatch(stem_of(probe.name)) else None
        return isinstance(tree, dict) and tree.keys() == _KEYS

    def read(self, probe: Probe) -> Checkpoint:
        draft, match = draft_of(probe), _NAME.fullmatch(stem_of(probe.name))
        draft.epoch, draft.step = draft.step, None
        count = int(match["count"]) if match and match["count"] else None
        if count in (None, _ROLLING_COUNT, draft.epoch):  # Glow-TTS names its files by the epoch.
            return draft.finish()
        return replace(draft.finish(), step=count, named_counters=frozenset({"step"}))


ADAPTER = Vits()
