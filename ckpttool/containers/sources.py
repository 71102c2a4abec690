"""Dense elements as they lie in a blob: in C order, strided, or needing a change to their bits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType, word_size
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MAX_DIMENSIONS, MIB, require_memory
from ckpttool.model.tensor import CHUNK_BYTES, Source, Tensor
from ckpttool.storage import crc
from ckpttool.storage.blobs import MemoryBlob
from ckpttool.storage.files import is_remote
from ckpttool.storage.scratch import scratch

if TYPE_CHECKING:
    from numpy.typing import NDArray

_WINDOW_BYTES = 2 * MIB
_BYTES_WORTH_A_READ = 2000  # Not a power of two, whose multiples would fight over the same cache lines.
# A gap shorter than this is read through, since one more system call would cost more.
_SKIPPABLE_GAP_BYTES = 8192
_ROWS_AT_ONCE = 1 << 15


@dataclass(frozen=True, slots=True)
class Contiguous(Source):
    blob: Blob
    offset: int  # In bytes.
    itemsize: int

    def read_into(self, start: int, out: memoryview) -> None:
        offset = self.offset + start * self.itemsize
        self.blob.read_into(offset, out)
        crc.observe(self.blob, offset, out)

    def blobs(self) -> tuple[Blob, ...]:
        return (self.blob,)

    def verbatim(self) -> tuple[Blob, int]:
        return self.blob, self.offset

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        if is_remote(self.blob.path):  # A store is read in large ranges, so each band would fetch all of it.
            return None
        strides = shape[1] * self.itemsize, self.itemsize
        return Strided(self.blob, self.offset, self.itemsize, shape, strides, max_memory=0).band(shape, columns)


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
        flat = np.frombuffer(out, f"u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"V{self.itemsize}")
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


@dataclass(frozen=True, slots=True)
class Adjusted(Source):
    """Stored elements that are big-endian, or that torch has marked as conjugated or negated."""

    stored: Source
    dtype: DType
    swap: bool = False
    conjugate: bool = False
    negate: bool = False

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        stored = self.stored.band(shape, columns)
        return stored and replace(self, stored=stored)

    @property
    def chunk_bytes(self) -> int:
        return self.stored.chunk_bytes

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        self.stored.read_into(start, out)
        size = word_size(self.dtype)
        words = np.frombuffer(out, f"<u{size}")
        sign = words.dtype.type(1 << (8 * size - 1))
        if self.swap:
            words.byteswap(inplace=True)
        if self.conjugate and self.dtype.category == "complex":
            words[1::2] ^= sign
        if self.negate and self.dtype.category == "int":
            np.negative(words, out=words)
        elif self.negate:
            words ^= sign


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def checked_sizes(path: Path, sizes: Any, what: str = "shape") -> tuple[int, ...]:
    """A shape or a list of strides from a file."""
    valid = isinstance(sizes, (tuple, list)) and len(sizes) <= MAX_DIMENSIONS
    if not valid or not all(type(size) is int and 0 <= size < 1 << 63 for size in sizes):
        raise corrupt(path, f"a tensor's {what} is not a list of at most {MAX_DIMENSIONS} whole numbers")
    return _shared(tuple(sizes))


@lru_cache(maxsize=1024)
def _shared(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """A model has many tensors and few shapes."""
    return sizes


def view(
    blob: Blob, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, max_memory: int
) -> Source:
    """The source for a view into a blob, checked to lie inside it. Strides and offset count elements."""
    itemsize = dtype.itemsize
    if 0 in shape:
        return Contiguous(blob, 0, itemsize)
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    end = (offset + sum((size - 1) * stride for size, stride in axes) + 1) * itemsize
    if end > blob.size:
        detail = f"a tensor of shape {list(shape)} needs {end:,} bytes of {blob.label}, which has {blob.size:,}"
        raise corrupt(blob.path, detail)
    if not axes or (len(axes) == 1 and axes[0][1] == 1):
        return Contiguous(blob, offset * itemsize, itemsize)
    sizes, byte_strides = tuple(size for size, _ in axes), tuple(stride * itemsize for _, stride in axes)
    return Strided(blob, offset * itemsize, itemsize, sizes, byte_strides, max_memory)


def in_stored_order(*tensors: Tensor) -> tuple[Tensor, ...]:
    """For work that does not care about order: transposed views, all turned alike, as the plain runs that they are."""
    sources = [tensor.source for tensor in tensors if isinstance(tensor.source, Strided)]
    if len(sources) < len(tensors):
        return tensors
    orders = {(each.shape, tuple(stride // each.itemsize for stride in each.strides)) for each in sources}
    shape, strides = min(orders)
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    if len(orders) > 1 or c_strides([shape[axis] for axis in axes]) != tuple(strides[axis] for axis in axes):
        return tensors
    plain = (Contiguous(each.blob, each.offset, each.itemsize) for each in sources)
    return tuple(replace(tensor, source=source) for tensor, source in zip(tensors, plain, strict=True))


def little_endian(source: Source, dtype: DType, big_endian: bool) -> Source:
    return Adjusted(source, dtype, swap=True) if big_endian and word_size(dtype) > 1 else source
