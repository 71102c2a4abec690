"""A Ray trial's `checkpoint_000003/`, which holds whatever the script wrote. Its number counts saves, not steps."""

from __future__ import annotations

import re

from ckpttool.adapters.frameworks.save_folder import SaveFolder, read_save
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

_FOLDER = re.compile(r"checkpoint_\d{6}")
_TRIAL_FILES = frozenset({"params.json", "params.pkl", "result.json"})


class Ray(SaveFolder):
    name = "ray"
    priority = -4
    own_files = (*SaveFolder.own_files, ".metadata.json", ".is_checkpoint", "*.tune_metadata")

    def claims(self, probe: Probe) -> bool:
        is_named = probe.is_folder and _FOLDER.fullmatch(probe.name) is not None
        return is_named and not _TRIAL_FILES.isdisjoint(probe.parent.files) and super().claims(probe)

    def read(self, probe: Probe) -> Checkpoint:
        return read_save(probe, count_is_step=False)


ADAPTER = Ray()
