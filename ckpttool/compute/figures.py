"""The range, mean, spread and special values of an array, and of several arrays taken together."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpttool.model.dtypes import DType
from ckpttool.model.numbers import decode
from ckpttool.sources.decoded import buffer

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

Figures = tuple[Any, ...]  # The fields of `Statistics` before its histogram.


@dataclass(frozen=True, slots=True)
class Statistics:
    """All but the counts are over the finite values, and None if there are none. A complex value counts by its size."""

    finite: int = 0
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    std: float | None = None  # Of the population: the divisor is n.
    histogram: tuple[int, ...] = ()  # Counts in equal bins from min to max.


def figures_in(part: Statistics) -> Figures:
    return part.finite, part.zeros, part.nan, part.inf, part.min, part.max, part.mean, part.std


def merge(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of two sets of values together, without a histogram."""
    finite = a.finite + b.finite
    counts = finite, a.zeros + b.zeros, a.nan + b.nan, a.inf + b.inf
    if a.min is None or a.max is None or a.mean is None or a.std is None:
        return Statistics(*counts, b.min, b.max, b.mean, b.std)
    if b.min is None or b.max is None or b.mean is None or b.std is None:
        return Statistics(*counts, a.min, a.max, a.mean, a.std)
    share_a, share_b = a.finite / finite, b.finite / finite
    between = math.sqrt(share_a * share_b)
    # Nothing is squared, so values near the limits of float64 neither overflow nor vanish.
    std = math.hypot(a.std * math.sqrt(share_a), b.std * math.sqrt(share_b), a.mean * between - b.mean * between)
    mean = a.mean if a.mean == b.mean else a.mean * share_a + b.mean * share_b
    return Statistics(*counts, min(a.min, b.min), max(a.max, b.max), mean, std)


def real_numbers(raw: memoryview, dtype: DType) -> Array:
    import numpy as np

    values = decode(raw, dtype)
    with np.errstate(all="ignore"):
        if dtype.category == "complex":
            return np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
        if dtype.category == "bool":
            return values.astype(np.uint8)
        return values.astype(np.float32) if values.dtype == np.float16 else values


def _how_many(mask: Array, weights: Array | None) -> int:
    import numpy as np

    return int(np.count_nonzero(mask) if weights is None else weights[mask].sum())


def only_finite(values: Array, weights: Array | None) -> tuple[Array, Array | None]:
    import numpy as np

    mask = np.isfinite(values)
    return (values, weights) if mask.all() else (values[mask], None if weights is None else weights[mask])


def statistics_of(values: Array, weights: Array | None = None) -> Statistics:
    """`weights` says how often each occurs, if not once."""
    import numpy as np

    part = Statistics(values.size if weights is None else int(weights.sum()), _how_many(values == 0, weights))
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        nan, inf = _how_many(np.isnan(values), weights), _how_many(np.isinf(values), weights)
        part = Statistics(part.finite - nan - inf, part.zeros, nan, inf)
        values, weights = only_finite(values, weights)
        if not values.size:
            return part
        low, high = values.min().item(), values.max().item()
    scale = math.ldexp(0.5, math.frexp(max(-low, high))[1])  # A power of two, so dividing is exact.
    scaled = np.divide(values, scale, dtype=np.float64)
    mean = float(np.average(scaled, weights=weights))
    scaled -= mean
    std = math.sqrt(float(np.average(np.square(scaled, out=scaled), weights=weights)))
    return replace(part, min=low, max=high, mean=mean * scale, std=std * scale)


def figures_of_rows(rows: Array) -> list[Figures]:
    """What `statistics_of` gives for each row of a matrix, in one pass. Only float64 is wide enough to need scaling."""
    import numpy as np

    if rows.dtype == np.float64:
        return [figures_in(statistics_of(row)) for row in rows]
    size, lows, highs = rows.shape[1], rows.min(axis=1).tolist(), rows.max(axis=1).tolist()
    is_zero = np.equal(rows, 0, out=buffer("statistics zeros", rows.shape, "<b1"))
    zeros = [int(np.count_nonzero(row)) for row in is_zero] if is_zero.any() else [0] * len(rows)
    wide = buffer("statistics values", rows.shape, "<f8")
    with np.errstate(all="ignore"):
        wide[:] = rows
        means = wide.sum(axis=1) / size
        wide -= means[:, None]
        stds = np.sqrt(np.square(wide, out=wide).sum(axis=1) / size)
    figures = enumerate(zip(zeros, lows, highs, means.tolist(), stds.tolist(), strict=True))
    return [
        (size, count, 0, 0, low, high, mean, std) if math.isfinite(mean) else figures_in(statistics_of(rows[index]))
        for index, (count, low, high, mean, std) in figures
    ]
