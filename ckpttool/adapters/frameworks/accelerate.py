"""The folders of accelerate's `save_state`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.folder_files import read_folder_files, read_progress_files
from ckpttool.adapters.common.save_folders import holds_several_saves, name_kind
from ckpttool.adapters.common.subfolders import Host, sharded_among, with_subfolders
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks import save_folder
from ckpttool.adapters.frameworks.hf.folder import ACCELERATE_MARK, numbered_folders, read_pretrained
from ckpttool.adapters.frameworks.hf.shards import weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

_AUTOMATIC = re.compile(r"checkpoint_(\d{1,18})")
SHARDED_FOLDER = re.compile(r"pytorch_model(_fsdp)?(_\d+)?|optimizer_\d+")
_SCRIPT_STATE = "train_state.json"  # sd-scripts adds it, with the step and the epoch.
_BY_SCRIPT = {"step_N": r"step_(\d{1,18})", "epoch_N": r"epoch_(\d{1,18})", "checkpoint-N": r"checkpoint-(\d{1,18})"}


class Accelerate(Host):
    name = "accelerate"
    priority = -1  # A Trainer checkpoint can hold these files too.
    markers = ("random_states_*.pkl",)
    own_files = (*save_folder.ADAPTER.own_files, "pytorch_model_fsdp*.bin")

    def claims(self, probe: Probe) -> bool:
        if self.subfolders(probe):
            return True
        if {ACCELERATE_MARK, "optimizer.bin"}.isdisjoint(probe.files):
            return False
        if weight_sets(probe):
            return True
        # A script's hook saves the model in a form of its own, as diffusers' scripts do.
        layout = probe.once(save_folder.layout_of)
        is_a_save = ACCELERATE_MARK in probe.files or name_kind(probe.name) == "save"
        has_model = bool(layout.files.leading or layout.files.others or layout.parts)
        return is_a_save and has_model and not holds_several_saves(layout.files)

    def subfolders(self, folder: Probe) -> Mapping[str, Adapter]:
        if ACCELERATE_MARK not in folder.files and "pytorch_model_fsdp_0" not in folder.listing.folders:
            return {}
        return sharded_among(folder, filter(SHARDED_FOLDER.fullmatch, folder.listing.folders))

    def read(self, probe: Probe) -> Checkpoint:
        sharded = self.subfolders(probe)
        is_state = not sharded or ACCELERATE_MARK in probe.files  # `save_fsdp_model` can be called by itself.
        draft = Draft(probe, self.name if is_state else "")
        parts = sharded or probe.once(save_folder.layout_of).parts
        if sharded or weight_sets(probe):
            read_pretrained(draft)
        else:
            layout = probe.once(save_folder.layout_of)
            read_folder_files(draft, layout.files, model_is_elsewhere=layout.has_model_in_parts)
        read_progress_files(draft, {_SCRIPT_STATE} & probe.files)
        if is_state and not any(name.startswith("random_states_") for name in probe.files):
            draft.unfinished = f"it has no {ACCELERATE_MARK}, which is written after the optimizer"
        # Automatic names count saves, and the `step` in the random states counts accumulated gradients.
        return with_subfolders(draft.finish(count_is_step=not _AUTOMATIC.fullmatch(probe.name)), probe, parts)

    def saves(self, folder: Probe) -> Iterable[Save]:
        for save in numbered_folders(folder, _AUTOMATIC, ACCELERATE_MARK, "checkpoint_N"):
            yield replace(save, step=None)
        for series, pattern in _BY_SCRIPT.items():
            for save in numbered_folders(folder, re.compile(pattern), ACCELERATE_MARK, series):
                epoch = parse_name(save.path.name).epoch
                yield save if epoch is None else replace(save, step=None, epoch=epoch)


ADAPTER = Accelerate()
