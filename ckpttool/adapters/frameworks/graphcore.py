"""`step_N/` folders with a `training_state.pt` beside the weights, as the Graphcore examples write them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.progress import Facts
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.folder import PRETRAINED_FILES, numbered_folders, read_pretrained
from ckpttool.adapters.frameworks.hf.shards import weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

_STATE_FILE = "training_state.pt"
_FOLDER = re.compile(r"step_(\d{1,18})")


class Graphcore(Adapter):
    name = "graphcore"
    priority = -2
    markers = (_STATE_FILE,)
    own_files = PRETRAINED_FILES

    def claims(self, probe: Probe) -> bool:
        return _STATE_FILE in probe.files and bool(weight_sets(probe))

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name)
        read_pretrained(draft)
        state = draft.state.get("training_state")
        draft.learn(state)
        # Restoring compares the pickled config, which need not be the one in config.json.
        draft.config = {**(draft.config or {}), **(Facts(state).config() or {})} or None
        return draft.finish()

    def saves(self, folder: Probe) -> Iterable[Save]:
        return numbered_folders(folder, _FOLDER, _STATE_FILE, "step_N")


ADAPTER = Graphcore()
