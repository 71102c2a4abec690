"""Sparse tensors, read as their dense values a block of entries at a time."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt, unsupported
from ckpttool.model.numbers import decode, read_numbers
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.strided import c_strides

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_BLOCK = 1 << 16


@dataclass(frozen=True, eq=False)
class Sparse(Source):
    path: Path
    shape: tuple[int, ...]
    values: Tensor
    indices: tuple[Tensor, ...]
    # The first and last position that each block of values touches, so that later reads can pass it by.
    _reach: dict[int, tuple[int, int]] = field(default_factory=dict, init=False, repr=False)

    def blobs(self) -> tuple[Blob, ...]:
        return tuple(blob for part in (self.values, *self.indices) if part.source for blob in part.source.blobs())

    @abstractmethod
    def _positions(self, first: int, stop: int) -> NDArray[np.int64]:
        """Where in the dense tensor each of these stored numbers goes."""

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        dtype = self.values.dtype
        out[:] = bytes(len(out))
        dense = np.frombuffer(out, f"V{dtype.itemsize}")
        for places, raw in self._entries(start, start + len(dense)):
            # Repeated positions add up, as in to_dense().
            if dtype.numpy is not None:
                with np.errstate(all="ignore"):
                    np.add.at(dense.view(dtype.numpy), places, raw.view(dtype.numpy))
            elif len(np.unique(places)) == len(places) and not any(dense[places].tobytes()):
                dense[places] = raw
            elif dtype is DType.BFLOAT16:
                _add_bfloat16(dense, places, raw)
            else:
                raise unsupported(self.path, f"a sparse {dtype} tensor has repeated indices")

    def _entries(self, start: int, stop: int) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        import numpy as np

        for first in range(0, self.values.numel, _BLOCK):
            low, high = self._reach.get(first, (start, start))
            if high < start or low >= stop:
                continue
            last = min(first + _BLOCK, self.values.numel)
            positions = self._positions(first, last)
            self._reach[first] = int(positions.min()), int(positions.max())
            wanted = (positions >= start) & (positions < stop)
            raw = np.frombuffer(self.values.read(first, last), f"V{self.values.dtype.itemsize}")
            yield positions[wanted] - start, raw[wanted]

    def _checked(self, indices: NDArray[Any], size: int) -> NDArray[np.int64]:
        if indices.min() < 0 or indices.max() >= size:
            raise corrupt(self.path, f"a sparse tensor of shape {list(self.shape)} has an index outside it")
        return indices.astype("i8")


def _add_bfloat16(dense: NDArray[Any], places: NDArray[np.int64], raw: NDArray[Any]) -> None:
    """Add in rounds of distinct positions, rounding to nearest even after each as torch does."""
    import numpy as np

    while len(places):
        unique, first = np.unique(places, return_index=True)
        with np.errstate(all="ignore"):
            total = decode(dense[unique].tobytes(), DType.BFLOAT16) + decode(raw[first].tobytes(), DType.BFLOAT16)
        bits = total.view(np.uint32)
        dense.view("<u2")[unique] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        places, raw = np.delete(places, first), np.delete(raw, first)


class Coordinates(Sparse):
    """COO: `indices` holds one tensor with a row for each sparse dimension."""

    def _positions(self, first: int, stop: int) -> NDArray[np.int64]:
        import numpy as np

        (table,) = self.indices
        dimensions, count = table.shape
        entry, positions = np.divmod(np.arange(first, stop), math.prod(self.shape[dimensions:]))
        low, high = int(entry[0]), int(entry[-1]) + 1
        for axis, stride in enumerate(c_strides(self.shape)[:dimensions]):
            along = self._checked(read_numbers(table, axis * count + low, axis * count + high), self.shape[axis])
            positions += along[entry - low] * stride
        return positions  # type: ignore[no-any-return, unused-ignore]


@dataclass(frozen=True, eq=False)
class Compressed(Sparse):
    """CSR, CSC and their block forms: `indices` holds the compressed tensor and the plain one."""

    by_rows: bool
    block: tuple[int, int]

    def _positions(self, first: int, stop: int) -> NDArray[np.int64]:
        import numpy as np

        compressed, plain = self.indices
        batch_dimensions = len(plain.shape) - 1
        rows, columns = self.shape[batch_dimensions : batch_dimensions + 2]
        inner = math.prod(self.shape[batch_dimensions + 2 :])
        height, width = self.block
        cell, within = np.divmod(np.arange(first, stop), inner)
        entry, in_block = np.divmod(cell, height * width)
        batch, in_batch = np.divmod(entry, plain.shape[-1])
        low = int(entry[0])
        minor = read_numbers(plain, low, int(entry[-1]) + 1)[entry - low]
        major = np.full_like(entry, -1)
        length = compressed.shape[-1]
        for each in np.unique(batch).tolist():
            members = batch == each
            for offset in range(0, length, _BLOCK):
                bounds = read_numbers(compressed, each * length + offset, each * length + min(offset + _BLOCK, length))
                major[members] += np.searchsorted(bounds, in_batch[members], side="right")
        block_row, block_column = (major, minor) if self.by_rows else (minor, major)
        row = self._checked(block_row, rows // height) * height + in_block // width
        column = self._checked(block_column, columns // width) * width + in_block % width
        return ((batch * rows + row) * columns + column) * inner + within  # type: ignore[no-any-return, unused-ignore]
