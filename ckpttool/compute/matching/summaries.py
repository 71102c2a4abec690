"""What one read of a tensor tells of it, whatever the order of its axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpttool.compute.cast import cast_into
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.dtypes import DType, word_size
from ckpttool.model.numbers import decode
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied
from ckpttool.sources import simd_casts
from ckpttool.sources.strided import boxes
from ckpttool.storage.scratch import scratch

Array = NDArray[Any]

SKETCH_SIZE = 64
_LANDMARKS = 32
_FLAT_COLUMNS = 509  # A prime, so that it is in step with no row length.
_ELEMENTS_AT_ONCE = 1 << 18
_WORTH_SIMD = 1 << 12
_MOST_KEPT = 1 << 14
_NOTHING = np.empty(0)
_GOLDEN = 0x9E3779B97F4A7C15
_LARGEST = 1e15  # Squares of larger values would overflow. A mask's -3e38 says no more than this does.


@dataclass(slots=True)
class Summary:
    """It adds up over the parts of a tensor."""

    # For each dtype that it was cast to: the sums of its bits and of their squares. No order changes them.
    checksums: dict[DType, int] = field(default_factory=dict)
    count: int = 0
    mean: float = 0.0
    spread: float = 0.0  # The sum of squared distances from the mean.
    lowest: tuple[float, int] = (math.inf, 0)  # A value and its position.
    highest: tuple[float, int] = (-math.inf, 0)
    samples: Array = field(default_factory=lambda: _NOTHING)  # The values at `sample_positions`.
    # For its elements as they lie, its first axis and its last: the sums of slices, and their sizes, in a few slots.
    folded: Array = field(default_factory=lambda: np.zeros((3, 2, SKETCH_SIZE), np.float64))
    # Directions that noise in the values hardly turns, each with the length of the axis that it is along.
    sketches: list[tuple[int, Array]] = field(default_factory=list)

    @property
    def is_constant(self) -> bool:
        return self.lowest[0] == self.highest[0]

    def add(self, other: Summary) -> None:
        """`other` is of the part that follows."""
        for dtype, checksum in other.checksums.items():
            self.checksums[dtype] = (self.checksums.get(dtype, 0) + checksum) % (1 << 64)
        count, gap = self.count + other.count, other.mean - self.mean
        self.spread += other.spread + gap * gap * self.count * other.count / count
        self.mean += gap * other.count / count
        self.count = count
        self.lowest, self.highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        self.samples = np.concatenate((self.samples, other.samples))
        self.folded += other.folded

    def landmarks(self) -> tuple[Array, Array]:
        """Some positions, and the values there. The extremes are what tells a nearly empty tensor from another."""
        values, positions = zip(self.lowest, self.highest, strict=True)
        return np.append(sample_positions(self.count), positions), np.append(self.samples, values)

    def finish(self, shape: tuple[int, ...]) -> None:
        """Once all of it is added, make its sketches.

        A reshape keeps the first. Frameworks that permute axes nearly always leave an outer one on the outside.
        """
        sizes = long_axes(shape)
        lengths = (self.count, sizes[0], sizes[-1]) if len(sizes) > 1 else (self.count,)
        for size, (sums, counts) in zip(lengths, self.folded, strict=False):
            centred = sums - self.mean * counts
            if norm := float(np.linalg.norm(centred)):
                self.sketches.append((size, (centred / norm).astype(np.float32)))
        self.folded = _NOTHING


def long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def sample_positions(count: int) -> Array:
    """In order, and in step with no row length."""
    if count <= 2 * _LANDMARKS:
        return np.arange(count)
    return np.sort((np.arange(1, _LANDMARKS + 1) * (_GOLDEN / 2**64) % 1 * count).astype(np.int64))


def checksum_type(dtype: DType) -> DType:
    """Integers of all widths have one checksum."""
    return DType.INT64 if dtype.category in ("int", "bool") else dtype


def real_values(raw: bytes | memoryview, dtype: DType) -> Array:
    """As float32, with NaN as zero and Inf as a large number. Only for finding candidates."""
    with np.errstate(all="ignore"):
        values = np.empty(len(raw) // dtype.itemsize, np.float32)
        if dtype is DType.FLOAT32 or len(values) < _WORTH_SIMD or not simd_casts.cast(memoryview(raw), dtype, values):
            values = decode(raw, dtype).real.astype(np.float32, copy=False)
        if not -_LARGEST <= values.min() <= values.max() <= _LARGEST:
            values = np.nan_to_num(values).clip(-_LARGEST, _LARGEST)
    return values


def summarize(
    tensors: Sequence[Tensor], casts: Mapping[Tensor, Collection[DType]], resources: Resources
) -> dict[Tensor, Summary]:
    """`casts` has the other float types that each is to have a checksum in. Tied tensors are read once."""
    wanted: dict[Hashable, set[DType]] = {}
    for tensor in tensors:
        wanted.setdefault(tensor.memory, set()).update(casts[tensor])
    distinct = untied(tensors)
    rows = [Row((tensor.dequantized(),), tuple(wanted[tensor.memory])) for tensor in distinct]
    summaries: dict[Hashable, Summary] = {}
    for index, part in map_spans(_summarize, rows, resources, "summing up"):
        tensor = distinct[index]
        if (total := summaries.setdefault(tensor.memory, part)) is not part:
            total.add(part)
        if total.count == tensor.numel:
            total.finish(tensor.shape)
    return {tensor: summaries[tensor.memory] for tensor in tensors}


def _summarize(span: Span) -> Summary:
    (tensor,), total = span.row.tensors, Summary()
    positions, sizes = sample_positions(tensor.numel), long_axes(tensor.shape)
    for start, (raw,) in span.chunks(_ELEMENTS_AT_ONCE):
        values = real_values(raw, tensor.dtype)
        low, high, mean = int(values.argmin()), int(values.argmax()), float(values.mean())
        centred = np.frombuffer(scratch("summary centred", values.nbytes), np.float32)
        np.subtract(values, np.float32(mean), out=centred)
        first, last = np.searchsorted(positions, (start, start + len(values)))
        part = Summary(
            {checksum_type(each): _checksum(raw, tensor.dtype, each) for each in (tensor.dtype, *span.row.context)},
            len(values),
            mean,
            float(centred @ centred),
            (float(values[low]), start + low),
            (float(values[high]), start + high),
            values[positions[first:last] - start],
        )
        _fold_slices(part.folded[0], centred, mean, start, (tensor.numel, _FLAT_COLUMNS), 1)
        if len(sizes) > 1:
            _fold_slices(part.folded[1], centred, mean, start, (sizes[0], tensor.numel // sizes[0]), 0)
            _fold_slices(part.folded[2], centred, mean, start, (tensor.numel // sizes[-1], sizes[-1]), 1)
        total.add(part)
    return total


def _checksum(raw: memoryview, dtype: DType, target: DType) -> int:
    count = len(raw) // dtype.itemsize
    if dtype.category in ("int", "bool"):
        words = decode(raw, dtype).astype(np.int64).view(np.uint64)
    else:
        if target is not dtype:
            cast_into(raw, dtype, target, cast := scratch("summary cast", count * target.itemsize))
            raw = cast
        stored = np.frombuffer(raw, f"<u{word_size(target)}")
        words = np.frombuffer(scratch("summary words", 8 * len(stored)), np.uint64)
        words[:] = stored
    return (int(words.sum()) * _GOLDEN + int(words @ words)) % (1 << 64)


def _fold_slices(into: Array, centred: Array, mean: float, start: int, shape: tuple[int, int], axis: int) -> None:
    """Taking the tensor as a matrix, add each row's sum (or column's) to a slot that its number picks, with a sign."""
    done = 0
    for corner, extent in boxes(shape, start, start + len(centred)):
        block = centred[done : done + math.prod(extent)].reshape(extent)
        done += block.size
        length = extent[1 - axis]
        ones = np.ones(length, np.float32)  # A product with these is several times as fast as numpy's sum.
        slots, signs, counts = (_slots if extent[axis] > _MOST_KEPT else _kept_slots)(corner[axis], extent[axis])
        into[0] += np.bincount(slots, signs * (ones @ block if axis else block @ ones), SKETCH_SIZE)
        into[0] += mean * length * counts
        into[1] += length * counts


def _slots(first: int, count: int) -> tuple[Array, Array, Array]:
    """For slices with these numbers: the slot and the sign of each, and the sum of the signs in each slot."""
    numbers = np.arange(first, first + count, dtype=np.uint64)
    slots = (numbers % SKETCH_SIZE).astype(np.intp)
    signs = 1.0 - 2.0 * ((numbers * numbers * np.uint64(_GOLDEN)) >> np.uint64(63))
    return slots, signs, np.bincount(slots, signs, SKETCH_SIZE)


_kept_slots = lru_cache(maxsize=32)(_slots)
