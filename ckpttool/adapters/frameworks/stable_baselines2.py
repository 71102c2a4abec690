"""The zip files of Stable-Baselines 2: settings in JSON, and TensorFlow's variables in an npz."""

from __future__ import annotations

from contextlib import suppress

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.detect import ZIP_MAGIC
from ckpttool.containers.zip import read_directory
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError

_MEMBERS = {"data", "parameters", "parameter_list"}


class StableBaselines2(Adapter):
    name = "stable-baselines2"
    priority = -45  # Its settings begin as those of Stable-Baselines3 do.

    def claims(self, probe: Probe) -> bool:
        if probe.head.startswith(ZIP_MAGIC) and probe.document_or_none() is None:
            with suppress(CheckpointError):
                return read_directory(probe.blob).keys() >= _MEMBERS
        return False

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.containers.numpy import read_npz

        document = read_npz(read_directory(probe.blob)["parameters"], probe.max_memory)
        draft = Draft(probe, self.name, {"parameters": document.tree}, [probe.path], documents=[document])
        draft.place({("parameters",): ""})
        return draft.finish()


ADAPTER = StableBaselines2()
