"""Views whose elements lie apart in a blob, and the arithmetic of shapes that reading them takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ckpttool.model.blob import Blob
from ckpttool.model.limits import MIB, require_memory
from ckpttool.model.tensor import CHUNK_BYTES, Source
from ckpttool.storage.blobs import MemoryBlob
from ckpttool.storage.scratch import scratch

if TYPE_CHECKING:
    from numpy.typing import NDArray

_WINDOW_BYTES = 2 * MIB
_BYTES_WORTH_A_READ = 2000  # Not a power of two, whose multiples would fight over the same cache lines.
# A gap shorter than this is read through, since one more system call would cost more.
_SKIPPABLE_GAP_BYTES = 8192
_ROWS_AT_ONCE = 1 << 15


@dataclass(frozen=True, slots=True)
class Strided(Source):
    """A view whose elements are gathered through a small window, however far apart they lie."""

    blob: Blob
    offset: int  # In bytes, as are the strides.
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    max_memory: int
    largest_chunk: int = field(default=32 * MIB, compare=False)

    def blobs(self) -> tuple[Blob, ...]:
        return (self.blob,)

    def band(self, shape: tuple[int, int], columns: range) -> Strided | None:
        if shape != self.shape or self.blob.sequential:
            return None
        return replace(self, offset=self.offset + columns.start * self.strides[1], shape=(shape[0], len(columns)))

    @property
    def chunk_bytes(self) -> int:
        """Each chunk of a transposed tensor visits every stored row, so it takes a good piece of each."""
        along = min(range(len(self.shape)), key=lambda axis: self.strides[axis] or math.inf)
        columns = math.prod(self.shape[along + 1 :])
        size = min(columns * min(_BYTES_WORTH_A_READ, self.shape[along] * self.itemsize), self.largest_chunk)
        if size <= CHUNK_BYTES or not self.strides[along]:
            return CHUNK_BYTES
        return size - size % (columns * self.itemsize) or size  # Part of a row costs as many reads as many rows.

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        blob, base = self.blob, self.offset
        if blob.sequential:
            span = _span(self.shape, self.strides, self.itemsize)
            require_memory(blob.path, f"a strided view of the compressed {blob.label}", span, self.max_memory)
            blob, base = _held(blob, base, span), 0
        flat = np.frombuffer(out, opaque_type(self.itemsize))
        done = 0
        for corner, extent in boxes(self.shape, start, start + len(flat)):
            count = math.prod(extent)
            offset = base + sum(index * stride for index, stride in zip(corner, self.strides, strict=True))
            _fill(flat[done : done + count].reshape(extent), blob, offset, self.strides)
            done += count


@lru_cache(maxsize=2)
def _held(blob: Blob, offset: int, size: int) -> Blob:
    data = bytearray(size)
    blob.read_into(offset, memoryview(data))
    return MemoryBlob(blob.path, data)


def _span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + itemsize


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a range of C-order elements into rectangular blocks, in order, each as (corner, extent)."""
    if not shape:
        yield (), ()
        return
    steps = c_strides(shape)
    while start < stop:
        corner = tuple(start // step % size for step, size in zip(steps, shape, strict=True))
        axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        count = min((stop - start) // steps[axis], shape[axis] - corner[axis])
        yield corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * steps[axis]


def _fill(target: NDArray[Any], blob: Blob, offset: int, strides: tuple[int, ...]) -> None:
    """Copy one block, halving it along its widest stride until what it spans in the blob fits the window."""
    import numpy as np

    shape, itemsize = target.shape, target.itemsize
    span = _span(shape, strides, itemsize)
    axis = max(range(len(shape)), key=lambda each: strides[each] if shape[each] > 1 else -1)
    rows, stride = shape[axis], strides[axis]
    row_span = span - (rows - 1) * stride
    far_apart = rows > 1 and stride - row_span > _SKIPPABLE_GAP_BYTES
    if far_apart and rows * row_span <= _WINDOW_BYTES and rows <= _ROWS_AT_ONCE:
        window = scratch("strided", rows * row_span)
        blob.gather(range(offset, offset + rows * stride, stride), row_span, window)
        strides = (*strides[:axis], row_span, *strides[axis + 1 :])
    elif not far_apart and span <= _WINDOW_BYTES:
        window = scratch("strided", span)
        blob.read_into(offset, window)
    else:
        first, second = np.split(target, [rows // 2], axis)
        _fill(first, blob, offset, strides)
        _fill(second, blob, offset + rows // 2 * stride, strides)
        return
    target[...] = np.ndarray(shape, target.dtype, window, strides=strides)


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def opaque_type(itemsize: int) -> str:
    """A numpy type for moving elements of this size without looking at them."""
    return f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"
