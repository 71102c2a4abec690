"""A tensor's range, mean, spread, special values and histogram, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpttool.compute.checksums import Ledger
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.numbers import decode
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import in_stored_order

if TYPE_CHECKING:
    from numpy.typing import NDArray

BINS = 10
_ELEMENTS_AT_ONCE = 1 << 16
_WORTH_A_TALLY = 1 << 18  # Elements.


@dataclass(frozen=True)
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


def merge(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of two sets of values together, without a histogram."""
    finite = a.finite + b.finite
    counts = Statistics(finite, a.zeros + b.zeros, a.nan + b.nan, a.inf + b.inf)
    if a.min is None or a.max is None or a.mean is None or a.std is None:
        return replace(counts, min=b.min, max=b.max, mean=b.mean, std=b.std)
    if b.min is None or b.max is None or b.mean is None or b.std is None:
        return replace(counts, min=a.min, max=a.max, mean=a.mean, std=a.std)
    share_a, share_b = a.finite / finite, b.finite / finite
    between = math.sqrt(share_a * share_b)
    # Nothing is squared, so values near the limits of float64 neither overflow nor vanish.
    std = math.hypot(a.std * math.sqrt(share_a), b.std * math.sqrt(share_b), a.mean * between - b.mean * between)
    mean = a.mean if a.mean == b.mean else a.mean * share_a + b.mean * share_b
    return replace(counts, min=min(a.min, b.min), max=max(a.max, b.max), mean=mean, std=std)


def _tallied(span: Span) -> Iterator[tuple[memoryview, NDArray[Any] | None]]:
    """Elements, and how often each occurs if not once. A narrow type has few patterns, and counting them is quick."""
    import numpy as np

    size = span.row.width
    if size > 2 or span.stop - span.start < _WORTH_A_TALLY:
        yield from ((chunk, None) for _, (chunk,) in span.chunks(_ELEMENTS_AT_ONCE))
        return
    counts = np.zeros(1 << 8 * size, np.int64)
    for _, (chunk,) in span.chunks(2 * _WORTH_A_TALLY):
        counts += np.bincount(np.frombuffer(chunk, f"<u{size}"), minlength=len(counts))
    patterns = np.flatnonzero(counts)
    yield patterns.astype(f"<u{size}").data.cast("B"), counts[patterns]


def _values(span: Span) -> Iterator[tuple[NDArray[Any], NDArray[Any] | None]]:
    import numpy as np

    dtype = span.row.tensors[0].dtype
    for chunk, weights in _tallied(span):
        values = decode(chunk, dtype)
        with np.errstate(all="ignore"):
            if dtype.category == "complex":
                values = np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
            elif dtype.category == "bool":
                values = values.astype(np.uint8)
            elif values.dtype == np.float16:
                values = values.astype(np.float32)
        yield values, weights


def _how_many(mask: NDArray[Any], weights: NDArray[Any] | None) -> int:
    import numpy as np

    return int(np.count_nonzero(mask) if weights is None else weights[mask].sum())


def _finite(values: NDArray[Any], weights: NDArray[Any] | None) -> tuple[NDArray[Any], NDArray[Any] | None]:
    import numpy as np

    mask = np.isfinite(values)
    return values[mask], None if weights is None else weights[mask]


def _summarise(span: Span) -> Statistics:
    import numpy as np

    total = Statistics()
    for values, weights in _values(span):
        part = Statistics(values.size if weights is None else int(weights.sum()), _how_many(values == 0, weights))
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            nan, inf = _how_many(np.isnan(values), weights), _how_many(np.isinf(values), weights)
            part = Statistics(part.finite - nan - inf, part.zeros, nan, inf)
            values, weights = _finite(values, weights)
            low, high = (values.min().item(), values.max().item()) if values.size else (None, None)
        if values.size:
            scale = math.ldexp(0.5, math.frexp(max(-low, high))[1])  # A power of two, so dividing is exact.
            scaled = np.divide(values, scale, dtype=np.float64)
            mean = float(np.average(scaled, weights=weights))
            scaled -= mean
            std = math.sqrt(float(np.average(np.square(scaled, out=scaled), weights=weights)))
            part = replace(part, min=low, max=high, mean=mean * scale, std=std * scale)
        total = merge(total, part)
    return total


def _count_bins(span: Span) -> list[int]:
    import numpy as np

    low, high = span.row.context
    counts = np.zeros(BINS, np.int64)
    for each in _values(span):
        values, weights = _finite(*each)
        halves = np.multiply(values, 0.5, dtype=np.float64)  # The full range may overflow.
        bins = (halves - low / 2) / ((high / 2 - low / 2) or 1) * BINS
        counts += np.bincount(np.clip(bins.astype(np.intp), 0, BINS - 1), weights, BINS).astype(np.int64)
    return [int(count) for count in counts]


def describe(groups: Sequence[Sequence[Tensor]], resources: Resources) -> list[Statistics | None]:
    """The statistics of each group of tensors taken together. None where there are no values, or only raw bits."""
    groups = [[tensor.dequantized() for tensor in group] for group in groups]
    readable = [all(t.has_data and t.dtype.category != "bits" for t in group) for group in groups]
    members = [(index, t) for index, group in enumerate(groups) if readable[index] for t in group]
    totals = [Statistics() for _ in groups]
    for row, part in map_spans(
        _summarise, [Row(in_stored_order(tensor)) for _, tensor in members], resources, "measuring"
    ):
        totals[members[row][0]] = merge(totals[members[row][0]], part)
    members = [(index, tensor) for index, tensor in members if totals[index].finite]
    rows = [Row(in_stored_order(tensor), (totals[index].min, totals[index].max)) for index, tensor in members]
    # The first pass has checked the CRCs, so this ledger is thrown away.
    for row, counts in map_spans(_count_bins, rows, resources, "counting", ledger=Ledger()):
        index = members[row][0]
        so_far = totals[index].histogram or (0,) * BINS
        totals[index] = replace(totals[index], histogram=tuple(map(sum, zip(so_far, counts, strict=True))))
    return [total if known else None for total, known in zip(totals, readable, strict=True)]
