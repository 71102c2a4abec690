"""Dense elements as they lie in a blob: in C order, strided, or needing a change to their bits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType, word_size
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MAX_DIMENSIONS
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.strided import Strided, c_strides
from ckpttool.storage import crc
from ckpttool.storage.store import store_of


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
        if store_of(self.blob.path).reads_ahead:  # Each band would fetch all of it.
            return None
        strides = shape[1] * self.itemsize, self.itemsize
        return Strided(self.blob, self.offset, self.itemsize, shape, strides, max_memory=0).band(shape, columns)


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
