"""Composer's plain dicts, which keep their progress in a `timestamp`."""

from __future__ import annotations

from typing import Any

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.frameworks.torch import PLAIN_DICT_PRIORITY, draft_of, tree_of
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.plain_values import number_in
from ckpttool.model.tree import lookup


class Composer(Adapter):
    name = "composer"
    priority = PLAIN_DICT_PRIORITY

    def claims(self, probe: Probe) -> bool:
        return _count(tree_of(probe), "batch") is not None

    def read(self, probe: Probe) -> Checkpoint:
        draft = draft_of(probe)
        # Its `iteration` is a group of epochs, and no step.
        draft.step, draft.epoch = _count(draft.state, "batch"), _count(draft.state, "epoch")
        return draft.finish()


def _count(tree: Any, unit: str) -> int | float | None:
    clock = lookup(tree, "state", "timestamp")
    return number_in(lookup(lookup(clock, "Timestamp") or clock, unit))


ADAPTER = Composer()
