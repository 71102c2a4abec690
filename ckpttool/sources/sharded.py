"""Tensors that were saved in pieces, put together as they are read."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.limits import MIB, over_limit
from ckpttool.model.numbers import decode
from ckpttool.model.tensor import CHUNK_BYTES, Source, Tensor
from ckpttool.sources.strided import boxes, c_strides, opaque_type
from ckpttool.storage.scratch import scratch

_MAX_SPLIT_DIMENSIONS = 8


class Stretch(NamedTuple):
    """Elements of a source that lie one after another."""

    source: Source
    start: int
    length: int


@dataclass(frozen=True, slots=True)
class Joined(Source):
    """Stretches laid end to end."""

    stretches: tuple[Stretch, ...]
    ends: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, stretches: Sequence[Stretch], itemsize: int) -> Joined:
        return cls(tuple(stretches), tuple(itertools.accumulate(each.length for each in stretches)), itemsize)

    @property
    def length(self) -> int:
        return self.ends[-1] if self.ends else 0

    def between(self, start: int, stop: int) -> Iterator[Stretch]:
        index = bisect_right(self.ends, start)
        while start < stop:
            (source, first, length), end = self.stretches[index], self.ends[index]
            if count := min(stop, end) - start:
                yield Stretch(source, first + length - (end - start), count)
            start, index = start + count, index + 1

    def read_into(self, start: int, out: memoryview) -> None:
        done = 0
        for source, first, count in self.between(start, start + len(out) // self.itemsize):
            source.read_into(first, out[done : done + count * self.itemsize])
            done += count * self.itemsize

    def blobs(self) -> tuple[Blob, ...]:
        return tuple(dict.fromkeys(blob for each in self.stretches for blob in each.source.blobs()))


class Tile(NamedTuple):
    """A rectangular part of a tensor. None of its sizes is zero."""

    corner: tuple[int, ...]
    extent: tuple[int, ...]
    source: Source


@dataclass(frozen=True, slots=True)
class Tiled(Source):
    """Tiles, sorted by corner, that cover a shape exactly once."""

    shape: tuple[int, ...]
    itemsize: int
    tiles: tuple[Tile, ...]
    tallest: int  # The largest extent on dimension 0, which bounds the search for the tiles of a row.

    @classmethod
    def of(cls, shape: tuple[int, ...], itemsize: int, tiles: Sequence[Tile]) -> Source:
        if len(tiles) == 1:
            return tiles[0].source
        ordered = tuple(sorted(tiles, key=lambda tile: tile.corner))
        return cls(shape, itemsize, ordered, max((tile.extent[0] for tile in tiles), default=0))

    def blobs(self) -> tuple[Blob, ...]:
        return tuple(blob for tile in self.tiles for blob in tile.source.blobs())

    @property
    def stored_bytes(self) -> int:
        return sum(tile.source.stored_bytes for tile in self.tiles)

    @property
    def chunk_bytes(self) -> int:
        side_by_side = bool(self.tiles) and self.tiles[0].extent[1:] != self.shape[1:]
        return 4 * MIB if side_by_side else CHUNK_BYTES  # Each read then visits every tile of its rows.

    def read_into(self, start: int, out: memoryview) -> None:
        done = 0
        for corner, extent in boxes(self.shape, start, start + len(out) // self.itemsize):
            size = math.prod(extent) * self.itemsize
            first = bisect_right(self.tiles, corner[0] - self.tallest, key=lambda tile: tile.corner[0])
            last = bisect_left(self.tiles, corner[0] + extent[0], key=lambda tile: tile.corner[0])
            for tile in self.tiles[first:last]:
                self._copy(tile, corner, extent, out[done : done + size])
            done += size

    def _copy(self, tile: Tile, corner: tuple[int, ...], extent: tuple[int, ...], out: memoryview) -> None:
        """A box is one index, then a range, then whole dimensions: so its part of a tile is one stretch of that."""
        low = [max(pair) for pair in zip(corner, tile.corner, strict=True)]
        high = [min(a + n, b + m) for a, n, b, m in zip(corner, extent, tile.corner, tile.extent, strict=True)]
        sizes = [stop - start for start, stop in zip(low, high, strict=True)]
        if min(sizes) <= 0:
            return
        count, start = math.prod(sizes), _position(low, tile.corner, tile.extent)
        target = _position(low, corner, extent)
        if _position([stop - 1 for stop in high], corner, extent) - target + 1 == count:
            tile.source.read_into(start, out[target * self.itemsize : (target + count) * self.itemsize])
            return

        import numpy as np

        part = scratch("tile", count * self.itemsize)
        tile.source.read_into(start, part)
        element = opaque_type(self.itemsize)
        window = tuple(slice(a - c, b - c) for a, b, c in zip(low, high, corner, strict=True))
        np.frombuffer(out, element).reshape(extent)[window] = np.frombuffer(part, element).reshape(sizes)


def _position(index: Sequence[int], corner: Sequence[int], extent: Sequence[int]) -> int:
    return sum((i - c) * stride for i, c, stride in zip(index, corner, c_strides(extent), strict=True))


def coverage_fault(path: Path, shape: tuple[int, ...], tiles: Sequence[Tile]) -> str | None:
    """What keeps the tiles from covering the shape exactly once, or None if they do."""
    for corner, extent, _ in tiles:
        fits = len(corner) == len(extent) == len(shape)
        if not fits or any(start + size > limit for start, size, limit in zip(corner, extent, shape, strict=True)):
            return f"reach outside its shape {list(shape)}"
    covered, wanted = sum(math.prod(tile.extent) for tile in tiles), math.prod(shape)
    if covered != wanted:
        return f"hold {covered:,} elements, and it has {wanted:,}"
    if len(tiles) < 2:
        return None
    split = [axis for axis, size in enumerate(shape) if any(tile.extent[axis] != size for tile in tiles)]
    if len(split) > _MAX_SPLIT_DIMENSIONS:
        raise over_limit(path, "the number of dimensions on which a tensor is split", _MAX_SPLIT_DIMENSIONS)
    # The signed corners of a box are the differences of its indicator function along every axis. So those of the
    # tiles cancel those of the whole just when each element is in one tile, and no pair of tiles need be compared.
    signs: Counter[tuple[int, ...]] = Counter()
    for weight, corner, extent in [(-1, (0,) * len(shape), shape), *((1, t.corner, t.extent) for t in tiles)]:
        for far in itertools.product((0, 1), repeat=len(split)):
            vertex = tuple(corner[axis] + side * extent[axis] for axis, side in zip(split, far, strict=True))
            signs[vertex] += weight * (-1) ** sum(far)
    return "overlap, and leave part of it out" if any(signs.values()) else None


@dataclass(frozen=True, slots=True)
class _AsFloat32(Source):
    stored: Source
    dtype: DType

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        raw = scratch("as float32", len(out) // 4 * self.dtype.itemsize)
        self.stored.read_into(start, raw)
        with np.errstate(all="ignore"):
            np.frombuffer(out, "<f4")[:] = decode(raw, self.dtype)


def as_float32(tensor: Tensor) -> Tensor:
    """What `tensor.float()` gives for a floating-point tensor. Any other is left as it is."""
    if tensor.source is None or tensor.dtype.category != "float" or tensor.dtype is DType.FLOAT32:
        return tensor
    return Tensor(DType.FLOAT32, tensor.shape, _AsFloat32(tensor.source, tensor.dtype))
