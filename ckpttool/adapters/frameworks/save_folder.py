"""A numbered or dated folder that is one save, as hand-written loops and most trainers make them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common import save_folders
from ckpttool.adapters.common.filenames import stem_of
from ckpttool.adapters.common.folder_files import (
    FolderFiles,
    is_usual,
    learn_progress,
    names_a_keepsake,
    names_a_network,
    read_folder_files,
)
from ckpttool.adapters.common.rank_files import holds_dtensors, rank_of, world_size_of
from ckpttool.adapters.common.role_hints import role_named
from ckpttool.adapters.common.subfolders import Host, host_history, sharded_parts, with_subfolders
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks import torch
from ckpttool.adapters.frameworks.hf.folder import PRETRAINED_FILES, read_config, read_pretrained, side_files
from ckpttool.adapters.frameworks.hf.shards import weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for, all_adapters
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import History

FORMAT = "torch-folder"
_SETTINGS = ("config.y*ml", "*_config.y*ml", "hparams.y*ml", "args.json", "args.y*ml", "meta.y*ml", "metadata.y*ml")
_DONE_MARKS = (".complete", ".done", "_SUCCESS", "COMPLETE", "DONE")


class SaveFolder(Host):
    name = "save-folder"
    priority = -6  # After the trainers that mark their folders; before hf, which reads no subfolders.
    markers: tuple[str, ...] = _DONE_MARKS
    own_files: tuple[str, ...] = (
        *(prefix + name for name in (*PRETRAINED_FILES, *_SETTINGS, *_DONE_MARKS) for prefix in ("", "*/")),
        *("latest", "zero_to_fp32.py"),
    )

    def claims(self, probe: Probe) -> bool:
        return probe.is_folder and probe.once(_is_one_save)

    def subfolders(self, folder: Probe) -> Mapping[str, Adapter]:
        return sharded_parts(folder) if save_folders.name_kind(folder.name) == "save" else {}

    def read(self, probe: Probe) -> Checkpoint:
        return probe.once(read_save)

    def saves(self, folder: Probe) -> Iterable[Save]:
        """`1000/` and `2000/`, once each is known to be a save, are in the order of their numbers."""
        bare = [name for name in folder.listing.folders if save_folders.name_kind(name) == "number"]
        claimed = [name for name in bare if self._reads(folder / name)] if len(bare) > 1 else []
        return [Save(folder.path / name, "N", is_assumed=True) for name in claimed] if len(claimed) > 1 else []

    def _reads(self, folder: Probe) -> bool:
        try:
            return self.claims(folder) and adapter_for(folder) is self
        except CheckpointError:  # Walking it will say why.
            return False

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History | None:
        return host_history(folder, checkpoints)


class _PartFolder(Adapter):
    """A subfolder of a save that no adapter knows, such as `actor/`. It is read as the save itself is."""

    name = "part"

    def claims(self, probe: Probe) -> bool:
        return False

    def read(self, probe: Probe) -> Checkpoint:
        return read_save(probe)


@dataclass(frozen=True)
class Layout:
    """What makes up a save's folder."""

    files: FolderFiles
    parts: Mapping[str, Adapter]  # Subfolders, and files in a framework's own format.

    @property
    def has_model_in_parts(self) -> bool:
        return any(role_named(stem_of(name)) is None for name in self.parts)


def layout_of(folder: Probe) -> Layout:
    files, parts = FolderFiles.of(folder), sharded_parts(folder)
    has_own = bool(files.leading or weight_sets(folder))
    for name in save_folders.part_folders(folder) or ():
        is_expected = role_named(name) or names_a_network(name) or is_usual(folder, name)
        if name not in parts and not names_a_keepsake(name) and (is_expected or not has_own):
            parts[name] = adapter_for(folder / name) or _PartFolder()
    foreign = {name: adapter for name in files.others if (adapter := _own_adapter(folder / files.sets[name][0]))}
    files.others = [name for name in files.others if name not in foreign]
    if not has_own and not files.others and not parts:  # Beside other weights, such a file is an export.
        parts |= {files.sets[name][0]: adapter for name, adapter in foreign.items()}
    return Layout(files, parts)


def _own_adapter(file: Probe) -> Adapter | None:
    """The adapter of a file that has none of torch's endings, such as `model.keras`."""
    if file.name.lower().endswith(torch.ADAPTER.suffixes):
        return None
    adapter = adapter_for(file)
    return None if adapter is torch.ADAPTER else adapter


def read_save(folder: Probe, *, count_is_step: bool = True) -> Checkpoint:
    layout = folder.once(layout_of)
    draft = Draft(folder, "" if layout.parts else FORMAT)
    if weight_sets(folder):
        read_pretrained(draft)
    else:
        read_folder_files(draft, layout.files, model_is_elsewhere=layout.has_model_in_parts)
        learn_progress(draft)
        read_config(draft, folder)
        draft.files += [file for file in side_files(folder) if file.name != "README.md"]
    return with_subfolders(draft.finish(count_is_step=count_is_step), folder, layout.parts)


def _is_one_save(folder: Probe) -> bool:
    kind = save_folders.name_kind(folder.name)
    if kind == "save" and sharded_parts(folder):
        return True
    if kind not in (None, "mixed"):
        return _has_the_form_of_a_save(folder) and (kind == "save" or _is_no_experiment(folder, kind))
    if weight_sets(folder):
        return False
    # `resnet_ep90` may be a run that has only one save so far, so only a plain `model.pt` counts there.
    files = FolderFiles.of(folder) if kind or any("rank" in name for name in folder.files) else FolderFiles()
    return bool(kind and files.leading) or _is_a_set_of_ranks(folder, files)


def _has_the_form_of_a_save(folder: Probe) -> bool:
    try:
        layout = folder.once(layout_of)
        is_run = save_folders.part_folders(folder) is None or save_folders.holds_several_saves(layout.files)
    except CheckpointError:  # A subfolder cannot be listed, which walking it will say.
        return False
    if weight_sets(folder):
        return bool(layout.parts) and not is_run
    if layout.files.leading:
        return True
    if is_run or any(each.priority < ADAPTER.priority and each.claims(folder) for each in all_adapters()):
        return False
    if layout.files.others or layout.has_model_in_parts:
        return True
    held = _held(folder) if layout.files.state else None  # A `train_state.pt` may hold the model too.
    return held is not None and not held.loose and bool(held.by_role("model"))


def _is_no_experiment(folder: Probe, kind: save_folders.NameKind) -> bool:
    layout = folder.once(layout_of)
    if save_folders.has_logs(folder) or save_folders.holds_several_saves(layout.files):
        return False
    return save_folders.part_folders(folder) is not None and save_folders.is_one_of_a_series(
        folder, kind, _held(folder)
    )


def _held(folder: Probe) -> Checkpoint | None:
    try:
        return folder.once(read_save)
    except CheckpointError:
        return None


def _is_a_set_of_ranks(folder: Probe, files: FolderFiles) -> bool:
    """Whatever it is called, a folder with only the ranks' pieces of one model is that model."""
    models = [files.sets[name][0] for name in (*files.leading, *files.others)]
    if len(models) != 1 or files.has_series or rank_of(models[0]) is None or save_folders.part_folders(folder) is None:
        return False
    if world_size_of(models[0]) is not None:
        return True
    document = (folder / models[0]).document_or_none()
    return document is not None and holds_dtensors(document)


ADAPTER = SaveFolder()
