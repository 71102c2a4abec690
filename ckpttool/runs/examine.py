"""Reading the headers of one file, set of files or folder, to learn whether it is a checkpoint and in what state."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from operator import attrgetter
from pathlib import Path
from typing import Any

from ckpttool.adapters.base import Save
from ckpttool.adapters.common.companions import recorded
from ckpttool.adapters.common.filenames import is_temporary, parse_name
from ckpttool.adapters.common.strip_marks import MARK, with_mark
from ckpttool.adapters.common.training_settings import defining_settings
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_of, read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError
from ckpttool.model.plain_values import number_in
from ckpttool.model.run import Contents, Entry
from ckpttool.model.tensor import Role, files_of
from ckpttool.storage.files import files_under, is_dir, is_link
from ckpttool.storage.removal import stamp
from ckpttool.storage.sampling import sampling
from ckpttool.storage.store import store_of

_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", MARK}  # What file browsers, and we, leave in a folder.


@dataclass(frozen=True)
class Candidate:
    """An entry in the making. It keeps no tensor records, so a thousand checkpoints take little memory."""

    entry: Entry
    save: Save | None
    summary: Checkpoint | None  # Without tensors or state. None if it could not be read.
    roles: frozenset[Role] = frozenset()  # Of its tensors.
    lost_leader: str | None = None  # For a companion that is alone: the name that its leading file would have.

    @property
    def name(self) -> str:
        """The name that places it in a series."""
        return self.lost_leader or self.entry.name

    def having(self, **fields: Any) -> Candidate:
        """A copy whose entry has these fields."""
        return replace(self, entry=replace(self.entry, **fields))

    def unfinished(self, why: str) -> Candidate:
        return self.having(status="incomplete", why=why, resumable=False)


def examine(probe: Probe, run: Path, save: Save | None = None) -> Candidate:
    """The entry's kind and series are left for the caller, who sees its neighbours."""
    checkpoint, error = _read(probe)
    is_folder = is_dir(probe.path) and probe.path != run
    try:
        files = _files(probe.path, run, save, checkpoint, is_folder)
    except CheckpointError:
        files, error = (
            (),
            error or UnreadableError(probe.path, "io_error", "it cannot be listed", "Check its permissions"),
        )
    unfinished = _why_unfinished(probe, save, checkpoint)
    entry = Entry(
        path=probe.path,
        run=run,
        kind="unnumbered",
        status="incomplete" if unfinished else "damaged" if error else "complete",
        step=save.step if save else None,
        epoch=save.epoch if save else None,
        is_folder=is_folder,
        folders=(probe.path,) if is_folder else (),
        has_weights=_has_whole_weights(probe, files, checkpoint),
        why=unfinished or (_brief(error, probe.path) if error else None),
        error=error,
    )
    entry = with_files(entry, files)
    return Candidate(entry, save, None) if checkpoint is None else _described(entry, save, checkpoint)


def with_files(entry: Entry, files: Sequence[Path]) -> Entry:
    """The entry with these files before its own, and their size and time counted in."""
    size, modified = entry.bytes, entry.modified
    for file in files or (entry.path,):
        with suppress(OSError):  # A live job may have rotated it away.
            status = file.stat()
            size += status.st_size if files and not file.is_dir() else 0
            modified = max(modified, status.st_mtime)
    stamps = (*filter(None, map(stamp, files)), *entry.stamps)
    return replace(entry, files=(*files, *entry.files), bytes=size, modified=modified, stamps=stamps)


def _read(probe: Probe) -> tuple[Checkpoint | None, CheckpointError | None]:
    try:
        checkpoint = read_checkpoint(probe)
        if not store_of(probe.path).can_rename and store_of(probe.path).can_write:  # Its folder is listed already.
            checkpoint = with_mark(checkpoint, probe, look_beside=True)
    except CheckpointError as error:
        return None, error
    return checkpoint, deciding_error([problem.error for problem in checkpoint.problems])


def deciding_error(errors: Sequence[CheckpointError]) -> CheckpointError | None:
    """Whatever we merely could not read comes first: such a checkpoint may be whole, and is never deleted."""
    return min(errors, key=lambda error: isinstance(error, DamagedError), default=None)


def _why_unfinished(probe: Probe, save: Save | None, checkpoint: Checkpoint | None) -> str | None:
    if checkpoint and checkpoint.stripped and checkpoint.stripped.has_all_other_files:
        save = None  # All that its layout misses was taken out on purpose.
    known = (save.unfinished if save else None) or (checkpoint.unfinished if checkpoint else None)
    return known or ("it has a temporary name" if is_temporary(probe.name) else None)


def _described(entry: Entry, save: Save | None, checkpoint: Checkpoint) -> Candidate:
    weights = [tensor for tensor in checkpoint.tensors if tensor.role == "model"]
    contents = Contents(
        structure=sum(map(hash, map(attrgetter("name", "shape"), weights))),
        weight_count=len(weights),
        is_model=bool(weights) and not checkpoint.loose,
        step=recorded(checkpoint, "step"),
        epoch=recorded(checkpoint, "epoch"),
        updates=_updates(checkpoint),
        settings=defining_settings(checkpoint),
        weight_files=_weight_files(entry, checkpoint),
        other_files=_other_files(entry, checkpoint) if entry.is_folder and not is_link(entry.path) else (),
    )
    entry = replace(
        entry,
        format=checkpoint.format,
        step=entry.step if checkpoint.step is None else checkpoint.step,
        epoch=entry.epoch if checkpoint.epoch is None else checkpoint.epoch,
        log_step=checkpoint.log_step,
        metrics=dict(checkpoint.metrics),
        resumable=checkpoint.resume_obstacle is None and entry.status != "incomplete",
        contents=contents,
        stripped=checkpoint.stripped,
    )
    summary = replace(checkpoint, tensors=(), state=None, checksummed=(), config=None, metadata={})
    return Candidate(entry, save, summary, frozenset(tensor.role for tensor in checkpoint.tensors))


def _updates(checkpoint: Checkpoint) -> float | None:
    if checkpoint.stripped is not None:
        return checkpoint.stripped.updates
    said = parse_name(checkpoint.path.name)
    if (recorded(checkpoint, "step"), said.step, said.epoch) == (None, None, None):
        for tensor in checkpoint.tensors:
            if tensor.role == "optimizer" and tensor.numel == 1 and tensor.name.endswith("step"):
                with suppress(CheckpointError), sampling():
                    return number_in(tensor)
    return None


def _weight_files(entry: Entry, checkpoint: Checkpoint) -> tuple[Path, ...]:
    if len(entry.files) == 1:
        return entry.files
    return tuple(files_of(tensor for tensor in checkpoint.tensors if tensor.role == "model"))


def _other_files(folder: Entry, checkpoint: Checkpoint) -> tuple[Path, ...]:
    read, globs = set(checkpoint.files), adapter_of(checkpoint).own_files

    def is_own(file: Path) -> bool:
        name = file.relative_to(folder.path).as_posix()
        return file in read or file.name in _LITTER or any(fnmatchcase(name, glob) for glob in globs)

    return tuple(file for file in folder.files if not is_own(file))


def _has_whole_weights(probe: Probe, files: tuple[Path, ...], checkpoint: Checkpoint | None) -> bool:
    """A save that cannot be read as one, as when its index was never written, may still have a whole weights file."""
    if checkpoint is not None:
        if not any("model" in problem.roles for problem in checkpoint.problems):
            return any(tensor.role == "model" for tensor in checkpoint.tensors)
        files = tuple(file for problem in checkpoint.problems for file in problem.spare)  # The others are mere shards.
    for file in files:
        with suppress(CheckpointError):
            if file != probe.path and read_checkpoint(Probe(file, probe.max_memory)).parameters:
                return True
    return False


def _brief(error: CheckpointError, path: Path) -> str:
    return error.detail if error.path in (None, path) else f"{(error.path or path).name}: {error.detail}"


def _files(
    path: Path, run: Path, save: Save | None, checkpoint: Checkpoint | None, is_folder: bool
) -> tuple[Path, ...]:
    if save is not None and save.files:
        return (*save.files, *(file for file in (checkpoint.files if checkpoint else ()) if file.name.endswith(MARK)))
    if is_folder:
        return (path,) if is_link(path) else tuple(files_under(path))
    if path == run:  # A final model. The folder's README is more likely the run's than the model's.
        return tuple(file for file in (checkpoint.files if checkpoint else ()) if file.name != "README.md")
    return checkpoint.files if checkpoint else (path,)
