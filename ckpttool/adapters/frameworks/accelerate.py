"""The folders of accelerate's `save_state`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.folder import ACCELERATE_MARK, PRETRAINED_FILES, numbered_folders, read_pretrained
from ckpttool.adapters.frameworks.hf.shards import weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

_AUTOMATIC = re.compile(r"checkpoint_(\d{1,18})")
_BY_SCRIPT = {"step_N": r"step_(\d{1,18})", "epoch_N": r"epoch_(\d{1,18})", "checkpoint-N": r"checkpoint-(\d{1,18})"}


class Accelerate(Adapter):
    name = "accelerate"
    priority = -1  # A Trainer checkpoint can hold these files too.
    markers = ("random_states_*.pkl",)
    own_files = (*PRETRAINED_FILES, "latest", "zero_to_fp32.py", "pytorch_model_fsdp*.bin", "train_state.json")

    def claims(self, probe: Probe) -> bool:
        return bool({ACCELERATE_MARK, "optimizer.bin"} & probe.files) and bool(weight_sets(probe))

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name)
        read_pretrained(draft)
        if not any(name.startswith("random_states_") for name in probe.files):
            draft.unfinished = f"it has no {ACCELERATE_MARK}, which is written after the optimizer"
        # Automatic names count saves, and the `step` in the random states counts accumulated gradients.
        return draft.finish(count_is_step=not _AUTOMATIC.fullmatch(probe.name))

    def saves(self, folder: Probe) -> Iterable[Save]:
        for save in numbered_folders(folder, _AUTOMATIC, ACCELERATE_MARK, "checkpoint_N"):
            yield replace(save, step=None)
        for series, pattern in _BY_SCRIPT.items():
            for save in numbered_folders(folder, re.compile(pattern), ACCELERATE_MARK, series):
                epoch = parse_name(save.path.name).epoch
                yield save if epoch is None else replace(save, step=None, epoch=epoch)


ADAPTER = Accelerate()
