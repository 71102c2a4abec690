"""Finding how one tensor was rearranged into another, from a few dozen of its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ckpttool.compute.matching.summaries import Array, Summary, long_axes, real_values
from ckpttool.compute.rearranging import Arrangement, Shape
from ckpttool.model.tensor import Tensor

# Two unrelated tensors are 1.4 of their own spread apart. Two bits a weight leave a tensor within about 0.35.
NEAR = 0.4
_MOST_PERMUTATIONS = 720
_GAP_READ_THROUGH = 2048  # Elements.
_LONGEST_READ = 1 << 18
_GLANCE = 256


class Guess(NamedTuple):
    arrangement: Arrangement
    residual: float  # The distance at the landmarks, over the spread of the values there.


def guesses(ours: Tensor, theirs: Tensor, summary: Summary) -> list[Guess]:
    """The arrangements of `ours` that come nearest to `theirs`, which `summary` is of. The best is first."""
    positions, wanted = summary.landmarks()
    spread = float(np.linalg.norm(wanted - summary.mean)) or 1.0
    found: list[Guess] = []
    for family in _families(ours.shape, theirs.shape):
        if summary.is_constant:
            return [Guess(each, 0.0) for each in family]
        places = np.stack([_origins(each, positions) for each in family])
        residuals = np.linalg.norm(_read_at(ours.dequantized(), places) - wanted, axis=1) / spread
        found += map(Guess, family, residuals.tolist())
        if residuals.min() <= NEAR:
            break
    return sorted(found, key=lambda guess: guess.residual)


def look_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two tensors begin with much the same values, as they lie."""
    if ours.shape != theirs.shape:
        return False
    a, b = (_read_at(each.dequantized(), np.arange(min(each.numel, _GLANCE))) for each in (ours, theirs))
    return bool(np.linalg.norm(a - b) <= NEAR * np.linalg.norm(a))


def _origins(arrangement: Arrangement, positions: Array) -> Array:
    """Where these elements of the result lie before it is rearranged."""
    origins = np.zeros_like(positions)
    for size, stride in reversed(arrangement.walk):
        positions, index = np.divmod(positions, size)
        origins += index * stride
    return origins


def _read_at(tensor: Tensor, places: Array) -> Array:
    """In one sweep forwards, with neighbours taken in one read."""
    wanted, back = np.unique(places, return_inverse=True)
    breaks = np.flatnonzero((np.diff(wanted) > _GAP_READ_THROUGH) | (np.diff(wanted // _LONGEST_READ) > 0)) + 1
    runs = []
    for run in np.split(wanted, breaks):
        first = int(run[0])
        runs.append(real_values(tensor.read(first, int(run[-1]) + 1), tensor.dtype)[run - first])
    values: Array = np.concatenate(runs).astype(np.float64)[back].reshape(places.shape)
    return values


def _families(ours: Shape, theirs: Shape) -> Iterator[Sequence[Arrangement]]:
    """The commonest first. No order of elements comes twice."""
    seen: set[object] = set()
    for make in (_plain, _merged, _interleaved):
        family = [each for walk, each in _distinct(make, ours, theirs) if walk not in seen]
        seen.update(each.walk for each in family)
        if family:
            yield family


@lru_cache(maxsize=64)
def _distinct(
    make: Callable[[Shape, Shape], Iterator[Arrangement]], ours: Shape, theirs: Shape
) -> list[tuple[object, Arrangement]]:
    found: dict[object, Arrangement] = {}
    for each in make(ours, theirs):
        found.setdefault(each.walk, each)
    return list(found.items())


def _permutations(shape: Shape) -> Iterator[Arrangement]:
    sizes = long_axes(shape)
    orders = itertools.islice(itertools.permutations(range(len(sizes))), _MOST_PERMUTATIONS)
    return (Arrangement.permutation(sizes, axes) for axes in orders)


def _plain(ours: Shape, theirs: Shape) -> Iterator[Arrangement]:
    """A transpose, a convolution's kernel in another framework, or a reshape."""
    for each in _permutations(ours):
        if each.shape != long_axes(theirs):
            continue
        if len(ours) != len(theirs):
            yield Arrangement(each.split, each.axes, theirs)
            continue
        long, short = ([axis for axis, size in enumerate(ours) if (size == 1) == is_one] for is_one in (False, True))
        turned, spare = (long[axis] for axis in each.axes), iter(short)
        yield Arrangement.permutation(ours, tuple(next(spare if size == 1 else turned) for size in theirs))
    yield Arrangement.reshaping(ours, theirs)


def _merged(ours: Shape, theirs: Shape) -> Iterator[Arrangement]:
    """One side has an axis for the heads of an attention layer, and the other has it merged with the next."""
    yield from (Arrangement(each.split, each.axes, theirs) for each in _permutations(ours))
    yield from (each.inverse(theirs) for each in _permutations(theirs))


def _interleaved(ours: Shape, theirs: Shape) -> Iterator[Arrangement]:
    """One axis of a matrix in another order.

    After a flattened image, the channels come first or last. Rotary attention pairs neighbours or halves of a head.
    """
    sizes = long_axes(ours)
    if not 1 <= len(sizes) <= 2 or sorted(sizes) != sorted(long_axes(theirs)):
        return
    for axis, size in enumerate(sizes):
        for parts, order in _splits(size):
            split = (*sizes[:axis], *parts, *sizes[axis + 1 :])
            inner = tuple(axis + each for each in order)
            other = tuple(each for each in range(len(split)) if each not in inner)
            for axes, first in (((*inner, *other), size), ((*other, *inner), sizes[axis - 1])):
                if first == long_axes(theirs)[0]:
                    yield Arrangement(split, axes, theirs)


def _splits(size: int) -> Iterator[tuple[Shape, tuple[int, ...]]]:
    small = [each for each in range(2, math.isqrt(size) + 1) if size % each == 0]
    for part in sorted({*small, *(size // each for each in small)}):
        yield (part, size // part), (1, 0)
        if (rest := size // part) % 2 == 0 and rest > 2:
            yield (part, 2, rest // 2), (0, 2, 1)
            yield (part, rest // 2, 2), (0, 2, 1)
