"""Reading one file, set of files or folder of a run, to learn whether it is a checkpoint and in what state."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.base import Save
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError
from ckpttool.model.run import Entry
from ckpttool.runs.naming import is_temporary
from ckpttool.storage.files import files_under, is_dir
from ckpttool.storage.removal import stamp


@dataclass
class Candidate:
    """An entry in the making. It keeps no tensor records, so a thousand checkpoints take little memory."""

    entry: Entry
    save: Save | None
    summary: Checkpoint | None  # Without tensors or state. None if it could not be read.
    structure: int | None = None  # The same for checkpoints whose models have the same names and shapes.
    has_tensors: bool = False

    @property
    def name(self) -> str:
        return self.entry.name

    def recorded(self, counter: str) -> int | float | None:
        """The step or epoch that the contents give."""
        if self.summary is None or counter in self.summary.named_counters:
            return None
        return self.summary.step if counter == "step" else self.summary.epoch

    def update(self, **fields: Any) -> None:
        self.entry = replace(self.entry, **fields)


def examine(probe: Probe, run: Path, save: Save | None = None) -> Candidate:
    """The entry's kind and series are left for the caller, who sees its neighbours."""
    checkpoint, errors = None, []
    try:
        checkpoint = read_checkpoint(probe)
        errors = [problem.error for problem in checkpoint.problems]
    except CheckpointError as failure:
        errors = [failure]
    # Whatever we merely could not read decides: such a checkpoint may be whole, and is never deleted.
    error = next((each for each in errors if not isinstance(each, DamagedError)), errors[0] if errors else None)
    unfinished = (save.unfinished if save else None) or (checkpoint.unfinished if checkpoint else None)
    if is_temporary(probe.name):
        unfinished = unfinished or "it has a temporary name"
    is_folder = is_dir(probe.path) and probe.path != run
    files = _files(probe.path, run, save, checkpoint, is_folder)
    if files is None:
        files, error = (), error or UnreadableError(probe.path, "io_error", "it cannot be listed", "Check its mode")
    weights = [tensor for tensor in checkpoint.tensors if tensor.role == "model"] if checkpoint else []
    sound = checkpoint is not None and not any("model" in problem.roles for problem in checkpoint.problems)
    size, modified = _size_and_time(files or (probe.path,))
    entry = Entry(
        path=probe.path,
        run=run,
        kind="unnumbered",
        status="incomplete" if unfinished else "damaged" if error else "complete",
        format=checkpoint.format if checkpoint else None,
        step=_first(checkpoint and checkpoint.step, save and save.step),
        epoch=_first(checkpoint and checkpoint.epoch, save and save.epoch),
        metrics=dict(checkpoint.metrics) if checkpoint else {},
        files=files,
        bytes=size if files else 0,
        modified=modified,
        is_folder=is_folder,
        resumable=checkpoint is not None and checkpoint.resume_obstacle is None and not unfinished,
        has_weights=bool(weights) if sound else _any_whole_weights(files, probe, checkpoint),
        why=unfinished or (_brief(error, probe.path) if error else None),
        error=error,
        stamps=tuple(each for each in map(stamp, files) if each is not None),
    )
    if checkpoint is None:
        return Candidate(entry, save, None)
    structure = hash(frozenset((tensor.name, tensor.shape) for tensor in weights))
    summary = replace(checkpoint, tensors=(), state=None, checksummed=(), config=None, metadata={})
    return Candidate(entry, save, summary, structure, bool(checkpoint.tensors))


def _any_whole_weights(files: tuple[Path, ...], unread: Probe, in_part: Checkpoint | None) -> bool:
    """A save that cannot be read as one, as when its index was never written, may still have a whole weights file."""
    if in_part is not None:  # Then it is known which of its files are mere shards.
        files = tuple(file for problem in in_part.problems for file in problem.spare)
    for file in files:
        with suppress(CheckpointError):
            if file != unread.path and read_checkpoint(Probe(file, unread.max_memory)).parameters:
                return True
    return False


def _first(*values: Any) -> int | float | None:
    return next((value for value in values if isinstance(value, (int, float))), None)


def _brief(error: CheckpointError, path: Path) -> str:
    return error.detail if error.path in (None, path) else f"{(error.path or path).name}: {error.detail}"


def _files(
    path: Path, run: Path, save: Save | None, checkpoint: Checkpoint | None, is_folder: bool
) -> tuple[Path, ...] | None:
    if save is not None and save.files:
        return save.files
    if is_folder:
        try:
            return (path,) if path.is_symlink() else tuple(files_under(path))
        except CheckpointError:
            return None
    if path == run:  # A final model. The folder's README is more likely the run's than the model's.
        return tuple(file for file in (checkpoint.files if checkpoint else ()) if file.name != "README.md")
    return checkpoint.files if checkpoint else (path,)


def _size_and_time(files: tuple[Path, ...]) -> tuple[int, float]:
    size, modified = 0, 0.0
    for file in files:
        with suppress(OSError):  # A live job may have rotated it away.
            status = file.stat()
            size, modified = size + (0 if file.is_dir() else status.st_size), max(modified, status.st_mtime)
    return size, modified
