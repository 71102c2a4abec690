"""Files of weights that lie under the folder that was given, and that no check has read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.adapters.common.filenames import has_checkpoint_ending
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.resources import Resources
from ckpttool.ops.validate.pickles import check_calls
from ckpttool.ops.validate.results import Check, Outcomes, is_limit, is_outage
from ckpttool.storage.files import Listing, is_dir, is_link, lexists, list_folder, real_path
from ckpttool.storage.store import store_of

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_ONLY_WEIGHTS = (".safetensors", ".onnx", ".gguf")
_NOT_READ_HERE = (".tflite", ".ot", ".mlmodel", ".engine", ".pt2", ".pte")
_MOST_NAMED = 12


@dataclass
class Covered:
    """What the checks of a folder have spoken for."""

    paths: set[Path] = field(default_factory=set)  # A folder stands for all that is in it.
    models: set[Path] = field(default_factory=set)  # Folders that were read as one checkpoint.
    runs: set[Path] = field(default_factory=set)

    def add(self, checkpoint: Checkpoint) -> None:
        self.paths.update(checkpoint.files)
        if is_dir(checkpoint.path):
            self.models.add(checkpoint.path)

    def model_around(self, file: Path) -> Path | None:
        """A run's folder may hold its final model, and much else."""
        return next((each for each in file.parents[:2] if each in self.models and each not in self.runs), None)


def check_the_rest(top: Path, covered: Covered, resources: Resources) -> Iterator[Check | Note]:
    """Each fails if its header shows damage or runs code, and is else named in a note. No values are read."""
    unchecked: list[str] = []
    unsearched: list[str] = []
    for file in _weight_files(top, covered, unsearched):
        name = str(file.relative_to(top))
        try:
            yield from _check_header(file, covered, resources)
            unchecked.append(name)
        except CheckpointError as error:
            if not lexists(file):  # A live job has rotated it away.
                continue
            if failure := _failure(error, file, covered):
                yield failure
            else:
                unchecked.append(f"{name} ({error.cause})")
    if unchecked:
        names = some(unchecked, _MOST_NAMED)
        text = f"{top}: the values in these files were not checked; to check one, give its own path: {names}"
        yield Note("not_checked", text)
    if unsearched:
        names = some(unsearched, _MOST_NAMED)
        yield Note("not_checked", f"{top}: these folders were not searched; to check one, give its own path: {names}")


def _check_header(file: Path, covered: Covered, resources: Resources) -> Iterator[Check]:
    """Outside a model's folder, a `.bin` or an `.npz` is more often a data set, and is not opened."""
    if file.suffix in (*_CHECKPOINT_SUFFIXES, *_ONLY_WEIGHTS) or covered.model_around(file):
        other = read_checkpoint(Probe(file, resources.max_memory))
        other.require_whole()
        yield from check_calls(other)


def _failure(error: CheckpointError, file: Path, covered: Covered) -> Check | None:
    if is_outage(error):
        raise error
    if file.parent in covered.runs and file.suffix in _CHECKPOINT_SUFFIXES:  # It may be a save, damaged past telling.
        return None if is_limit(error) else Outcomes(file, "structure").error(error)
    if not _is_damage(error, file):
        return None
    model = covered.model_around(file)
    return (Outcomes(model, "other_weights") if model else Outcomes(file, "structure")).error(error)


def _is_damage(error: CheckpointError, file: Path) -> bool:
    """A clone often fetches only the weights that it needs, and leaves pointers for the rest."""
    if error.cause == "not_a_checkpoint":
        return file.suffix in _ONLY_WEIGHTS
    return isinstance(error, DamagedError) and error.cause != "git_lfs_pointer"


def _weight_files(top: Path, covered: Covered, unsearched: list[str]) -> Iterator[Path]:
    """In the folders that are searched for runs. `unsearched` gets each that cannot be, with the reason."""
    folders = [top]
    for folder in folders:
        try:
            listing = list_folder(folder)
        except CheckpointError as error:
            if is_outage(error):
                raise
            if error.cause != "not_found":
                unsearched.append(f"{folder.relative_to(top)} ({error.cause})")
            continue
        if listing.folders or folder != top or any(name.startswith(".") for name in listing.files):
            listing = _searched_part(folder, listing, is_top=folder == top)
        for name in listing.files:
            if (has_checkpoint_ending(name) or name.endswith(_NOT_READ_HERE)) and folder / name not in covered.paths:
                yield folder / name
        for inner in (folder / name for name in listing.folders if folder / name not in covered.paths):
            if not is_link(inner) or inner in covered.models:
                folders.append(inner)
            elif not real_path(inner).is_relative_to(real_path(top)):
                unsearched.append(f"{inner.relative_to(top)} (a link)")


def _searched_part(folder: Path, listing: Listing, *, is_top: bool) -> Listing:
    """Without what is hidden, is never a run, or is condemned by an interrupted prune."""
    from ckpttool.runs.walk import NEVER_RUNS, NOT_ENTERED_IF_IT_HAS  # A plain model's folder needs neither.
    from ckpttool.storage.removal import is_leftover

    if not is_top and not NOT_ENTERED_IF_IT_HAS.isdisjoint(listing.files):
        return Listing((), ())
    gone = store_of(folder).condemned(folder, listing.files) if any(map(is_leftover, listing.files)) else set()
    left_out = gone | NEVER_RUNS
    files, folders = (
        tuple(name for name in names if not name.startswith(".") and name not in left_out)
        for names in (listing.files, listing.folders)
    )
    return Listing(files, folders)
