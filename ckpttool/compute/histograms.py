"""Counting finite values in equal bins."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ckpttool.sources.decoded import buffer

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

BINS = 10
_WORTH_EDGES = 1 << 16  # Values. Finding the edges takes as long as placing this many one by one.


def bins_of(values: Array, low: Any, high: Any) -> Array:
    """Each value's bin. `low` and `high` are numbers, or arrays that broadcast with the values."""
    import numpy as np

    places = np.multiply(values, 0.5, dtype=np.float64)  # The full range may overflow.
    places -= low / 2
    width = high / 2 - low / 2
    places /= np.where(width == 0, 1, width)
    places *= BINS
    bins = places.astype(np.intp)
    return np.clip(bins, 0, BINS - 1, out=bins)


def count_in_bins(values: Array, weights: Array | None, low: float, high: float) -> Array:
    """Of values that all lie from `low` to `high`."""
    import numpy as np

    if weights is not None or values.dtype != np.float32 or len(values) < _WORTH_EDGES:
        return np.bincount(bins_of(values, low, high), weights, BINS).astype(np.int64)
    mask = buffer("beyond an edge", values.shape, "<b1")
    beyond = [np.count_nonzero(np.greater_equal(values, edge, out=mask)) for edge in _edges(low, high)]
    return -np.diff([len(values), *beyond, 0])


def count_rows_in_bins(rows: Array, lows: Array, highs: Array) -> Array:
    """A row of counts for each row of a matrix, which has its own range. NaN and Inf are left out."""
    import numpy as np

    is_finite = np.isfinite(rows)
    with np.errstate(all="ignore"):
        bins = bins_of(rows, lows[:, None], highs[:, None])
    bins += np.arange(0, len(rows) * BINS, BINS)[:, None]
    return np.bincount(bins.ravel() if is_finite.all() else bins[is_finite], minlength=len(rows) * BINS).reshape(
        -1, BINS
    )


@lru_cache(maxsize=16)
def _edges(low: float, high: float) -> Array:
    """For each bin but the first, the least float32 that `bins_of` puts in it or beyond, or else infinity.

    It is found by halving, among the floats numbered in order, so comparing with it agrees to the last bit.
    """
    import numpy as np

    def floats(numbers: Array) -> Array:
        return np.where(numbers < 0, 0x80000000 - numbers, numbers).astype("<u4").view("<f4")

    infinity, wanted = 0x7F800000, np.arange(1, BINS)
    below, reaching = np.full(BINS - 1, -infinity), np.full(BINS - 1, infinity)
    while (reaching - below > 1).any():
        middle = (below + reaching) // 2
        reaches = bins_of(np.clip(floats(middle).astype(np.float64), low, high), low, high) >= wanted
        below, reaching = np.where(reaches, below, middle), np.where(reaches, middle, reaching)
    return floats(reaching)
