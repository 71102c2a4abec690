"""Files of weights that lie beside what was checked, and were not read with it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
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
from ckpttool.storage.files import lexists, list_folder

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_ONLY_WEIGHTS = (".safetensors", ".onnx", ".gguf")
_NOT_READ_HERE = (".tflite", ".ot", ".mlmodel", ".engine", ".pt2", ".pte")


def check_strays(folders: Iterable[Path], claimed: Collection[Path], resources: Resources) -> Iterator[Check | Note]:
    """Files that are named like checkpoints and are none. Some hold other data; others are damaged past telling."""
    for folder in dict.fromkeys(folders):
        others = []
        for path in _files_in(folder):
            if path.suffix in _CHECKPOINT_SUFFIXES and path not in claimed:
                try:
                    yield from check_calls(read_checkpoint(Probe(path, resources.max_memory)))
                    others.append(path.name)
                except CheckpointError as error:
                    if is_limit(error):
                        others.append(path.name)
                    elif lexists(path):  # A live job may have rotated it away.
                        yield Outcomes(path, "structure").error(error)
        if others:
            text = (
                f"{folder}: these do not look like checkpoints, and are checked only if you give their paths: "
                f"{some(others)}"
            )
            yield Note("not_checked", text)


def check_other_weights(checkpoint: Checkpoint, resources: Resources) -> Iterator[Check | Note]:
    """Another copy of the model in its folder, as `model.onnx` is, is opened. Its values are not read."""
    own, top = set(checkpoint.files), checkpoint.path
    inner = (top / name for name in list_folder(top).folders if not name.startswith("."))
    files = (path for folder in (top, *inner) for path in _files_in(folder) if path not in own)
    outcomes, unchecked = Outcomes(top, "other_weights"), []
    for path in (each for each in files if has_checkpoint_ending(each.name) or each.suffix in _NOT_READ_HERE):
        name = str(path.relative_to(top))
        try:
            other = read_checkpoint(Probe(path, resources.max_memory))
            other.require_whole()
        except CheckpointError as error:
            if _is_damage(error, path):
                yield outcomes.error(error)
            else:
                unchecked.append(f"{name} ({error.cause})")
        else:
            yield from check_calls(other)
            unchecked.append(name)
    if unchecked:
        text = (
            f"{top}: the values in these files were not checked; to check one, give its own path: {some(unchecked, 12)}"
        )
        yield Note("not_checked", text)


def _is_damage(error: CheckpointError, path: Path) -> bool:
    """A clone often fetches only the weights that it needs, and leaves pointers for the rest."""
    if is_outage(error):
        raise error
    if error.cause == "not_a_checkpoint":
        return path.suffix in _ONLY_WEIGHTS
    return isinstance(error, DamagedError) and error.cause != "git_lfs_pointer"


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in list_folder(folder).files if not name.startswith(".")]
