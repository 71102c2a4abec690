"""An output laid out to the byte before any value moves, so that a dry run and the space check are exact."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckpttool.containers.detect import read_document
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import DEFAULT_MAX_MEMORY
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous
from ckpttool.storage.blobs import MemoryBlob
from ckpttool.storage.files import open_file
from ckpttool.writers.bundle import ForeignObject, Omission

Piece = tuple[int, bytes | memoryview]  # An offset in a file, and the bytes that go there.
Pairs = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True, kw_only=True)
class FilePlan:
    name: str  # Within the plan's folder.
    size: int
    pieces: Sequence[Piece] = ()  # Written before the tensors, which may overwrite their padding.
    tensors: Sequence[tuple[int, Tensor]] = ()
    closing: Callable[[Sequence[int]], Iterable[Piece]] | None = None  # What depends on each tensor's CRC-32.
    check: Callable[[Path], None] | None = None  # Always run on the staged file.
    read_back: Callable[[Path], Pairs]  # Each tensor that was meant, with what a reader finds for it in the file.


@dataclass(frozen=True, kw_only=True)
class Plan:
    path: Path  # What to open afterwards.
    folder: Path
    files: Sequence[FilePlan]  # The one that marks the output as complete is last.
    remove: Sequence[str] = ()  # Files in the folder that the output supersedes without taking their names.
    omitted: Sequence[Omission] = ()
    objects: Sequence[ForeignObject] = ()
    notes: Sequence[str] = ()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def as_tensor(blob: Blob, name: str) -> Tensor:
    return Tensor(DType.UINT8, (blob.size,), Contiguous(blob, 0, 1), name=name)


def copied_file(name: str, contents: Blob | bytes) -> FilePlan:
    whole = as_tensor(MemoryBlob(Path(name), contents) if isinstance(contents, bytes) else contents, name)
    return FilePlan(name=name, size=whole.nbytes, tensors=[(0, whole)], read_back=partial(_whole_file, whole))


def _whole_file(meant: Tensor, path: Path) -> Pairs:
    return [(meant, as_tensor(open_file(path), meant.name))]


def read_back_by_key(meant: Mapping[str, Tensor], path: Path) -> Pairs:
    """For the formats that are one flat dict of tensors."""
    found = read_document(open_file(path), DEFAULT_MAX_MEMORY).tree
    if found.keys() != meant.keys():
        raise corrupt(path, "it lists other tensors than were written")
    return [(tensor, found[key]) for key, tensor in meant.items()]
