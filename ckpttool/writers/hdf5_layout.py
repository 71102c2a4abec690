"""Laying out an HDF5 file without writing it.

h5py builds the structure in memory and says where each dataset's values go. The values then take the same streamed
and staged way to the disk as those of every other format.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ckpttool.model.tensor import Tensor
from ckpttool.writers.plan import FilePlan, Piece, read_back_by_key

_PAGE = 1024
Attributes = Mapping[str, Mapping[str, Any]]  # By the path of the dataset or group.


class _SparseFile(io.RawIOBase):
    """A file of which only the pages that were written take memory."""

    def __init__(self) -> None:
        self.pages: dict[int, bytearray] = {}
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def _parts(self, buffer: Any) -> Iterator[tuple[int, slice, memoryview]]:
        left = memoryview(buffer).cast("B")
        while left:
            page, start = divmod(self._position, _PAGE)
            count = min(_PAGE - start, len(left))
            yield page, slice(start, start + count), left[:count]
            left, self._position = left[count:], self._position + count

    def write(self, buffer: Any) -> int:
        for page, place, part in self._parts(buffer):
            self.pages.setdefault(page, bytearray(_PAGE))[place] = part
        self.size = max(self.size, self._position)
        return memoryview(buffer).nbytes

    def readinto(self, buffer: Any) -> int:
        for page, place, part in self._parts(buffer):
            part[:] = self.pages.get(page, bytes(_PAGE))[place]
        return memoryview(buffer).nbytes

    def pieces(self) -> list[Piece]:
        starts = sorted(page * _PAGE for page in self.pages if page * _PAGE < self.size)
        return [(start, bytes(self.pages.pop(start // _PAGE)[: self.size - start])) for start in starts]


def hdf5_file(name: str, tensors: Mapping[str, Tensor], attributes: Attributes) -> FilePlan:
    import h5py

    file, placed = _SparseFile(), []
    with h5py.File(file, "w") as root:
        for key, tensor in tensors.items():
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            properties.set_obj_track_times(False)
            parent, _, leaf = key.rpartition("/")
            group = root.require_group(parent) if parent else root
            kind = h5py.h5t.py_create(tensor.dtype.numpy, logical=True)
            dataset = h5py.h5d.create(group.id, leaf.encode(), kind, h5py.h5s.create_simple(tensor.shape), properties)
            if tensor.numel:
                placed.append((dataset.get_offset(), tensor))
        for key, values in attributes.items():
            root[key].attrs.update(values)
    read_back = partial(read_back_by_key, tensors)
    return FilePlan(name=name, size=file.size, pieces=file.pieces(), tensors=placed, read_back=read_back)
