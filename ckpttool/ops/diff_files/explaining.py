"""Which checkpoint each differing file is of, and which of its tensors differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.ops.diff_files.records import FileDifference, TensorDifference
from ckpttool.ops.listing import find_runs

_ELEMENTS = 1 << 20  # A whole number of any quantization's blocks.
_Tensors = dict[tuple[str, str], Tensor]  # By role and name.


def explained(
    a: Path, b: Path, differences: Sequence[FileDifference], resources: Resources
) -> Iterator[FileDifference]:
    if not differences:
        return
    owners = _owners(b, resources) | _owners(a, resources)

    @lru_cache(maxsize=4)  # The files of a checkpoint come one after another.
    def read(path: Path) -> Checkpoint:
        return read_checkpoint(Probe(path, resources.max_memory))

    def tensors_in(root: Path, file: FileDifference) -> _Tensors:
        """A companion is no part of what its leader's path reads, and is read by itself."""
        path = _under(root, file.name)
        checkpoint = read(_under(root, file.checkpoint or file.name))
        return _tensors_in(checkpoint if path in checkpoint.files else read(path), path)

    for each in differences:
        each = replace(each, checkpoint=owners.get(each.name))
        if each.status == "different":
            try:
                tensors = _compared(tensors_in(a, each), tensors_in(b, each))
                each = replace(each, tensors=tuple(tensors))
            except CheckpointError as error:  # Most files, such as logs, hold no tensors.
                is_telling = isinstance(error, DamagedError) and each.checkpoint is not None
                each = replace(each, why=f"{each.why}; {error.path}: {error.detail}") if is_telling else each
        yield each


def _under(root: Path, name: str) -> Path:
    return root if name in ("", ".") else root / name


def _owners(root: Path, resources: Resources) -> dict[str, str]:
    with suppress(CheckpointError):
        saves = [entry for run in find_runs(root, (), None, resources, need="saves").runs for entry in run.entries]
        return {
            file.relative_to(root).as_posix(): save.path.relative_to(root).as_posix()
            for save in saves
            for file in save.files
            if file.is_relative_to(root)
        }
    return {}


def _tensors_in(checkpoint: Checkpoint, file: Path) -> _Tensors:
    for problem in checkpoint.problems:
        if problem.error.path == file:
            raise problem.error
    held = (t for t in checkpoint.tensors if t.source and any(blob.path == file for blob in t.source.blobs()))
    return {(tensor.role, tensor.name): tensor for tensor in held}


def _compared(ours: _Tensors, theirs: _Tensors) -> Iterator[TensorDifference]:
    """By their bytes as they lie, with no checksum in the way: a copy that fails one is what is being looked for."""
    for key in ours | theirs:
        if key not in ours or key not in theirs:
            yield TensorDifference(*key, "missing" if key in ours else "extra")
        elif not _are_equal(ours[key], theirs[key]):
            yield TensorDifference(*key, "different")


def _are_equal(a: Tensor, b: Tensor) -> bool:
    ranges = ((start, min(start + _ELEMENTS, a.numel)) for start in range(0, a.numel, _ELEMENTS))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and all(a.read(*each) == b.read(*each) for each in ranges)
