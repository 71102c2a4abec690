"""A tensor's range, mean, spread, special values and histogram, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING

from ckpttool.compute.checksums import Ledger
from ckpttool.compute.histograms import BINS, count_in_bins
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.compute.tallies import Tally, tally_of
from ckpttool.model.dtypes import DType
from ckpttool.model.numbers import decode
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.sources.decoded import buffer
from ckpttool.sources.dense import in_stored_order

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_BLOCK = 1 << 16  # The values that are summed together. The figures of blocks are then merged.
_ELEMENTS_AT_ONCE = 4 * _BLOCK
_WORTH_A_TALLY = 1 << 18  # Elements.
_MOST_TALLIES = 32  # Groups that hold one at a time. There are several only where reading follows the order of a file.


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


def _numbers(raw: memoryview, dtype: DType) -> Array:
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


def _finite(values: Array, weights: Array | None) -> tuple[Array, Array | None]:
    import numpy as np

    mask = np.isfinite(values)
    return (values, weights) if mask.all() else (values[mask], None if weights is None else weights[mask])


def _of_values(values: Array, weights: Array | None = None) -> Statistics:
    """`weights` says how often each occurs, if not once."""
    import numpy as np

    part = Statistics(values.size if weights is None else int(weights.sum()), _how_many(values == 0, weights))
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        nan, inf = _how_many(np.isnan(values), weights), _how_many(np.isinf(values), weights)
        part = Statistics(part.finite - nan - inf, part.zeros, nan, inf)
        values, weights = _finite(values, weights)
        if not values.size:
            return part
        low, high = values.min().item(), values.max().item()
    scale = math.ldexp(0.5, math.frexp(max(-low, high))[1])  # A power of two, so dividing is exact.
    scaled = np.divide(values, scale, dtype=np.float64)
    mean = float(np.average(scaled, weights=weights))
    scaled -= mean
    std = math.sqrt(float(np.average(np.square(scaled, out=scaled), weights=weights)))
    return replace(part, min=low, max=high, mean=mean * scale, std=std * scale)


def _of_rows(rows: Array) -> list[Statistics]:
    """What `_of_values` gives for each row of a matrix, in one pass. Only float64 is wide enough to need scaling."""
    import numpy as np

    if rows.dtype == np.float64:
        return [_of_values(row) for row in rows]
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
        Statistics(size, count, 0, 0, low, high, mean, std) if math.isfinite(mean) else _of_values(rows[index])
        for index, (count, low, high, mean, std) in figures
    ]


def _of_blocks(span: Span) -> Iterator[Statistics]:
    for _, (chunk,) in span.chunks(_ELEMENTS_AT_ONCE):
        values = _numbers(chunk, span.row.tensors[0].dtype)
        whole = len(values) // _BLOCK * _BLOCK
        for rows in (values[:whole].reshape(-1, _BLOCK), values[None, whole:]):
            yield from _of_rows(rows) if rows.size else ()


def _summarise(span: Span) -> tuple[Statistics, Tally | None]:
    """Every span of a large tensor of a narrow type has a tally, from which its histogram can be made later."""
    if span.row.width > 2 or span.row.numel < _WORTH_A_TALLY:
        return reduce(merge, _of_blocks(span), Statistics()), None
    tally = tally_of(span)
    if span.stop - span.start < _WORTH_A_TALLY:
        return reduce(merge, _of_blocks(span), Statistics()), tally
    return _of_values(_numbers(tally.patterns.data.cast("B"), span.row.tensors[0].dtype), tally.counts), tally


def _count_bins(span: Span) -> list[int]:
    import numpy as np

    counts = np.zeros(BINS, np.int64)
    if span.row.width <= 2 and span.stop - span.start >= _WORTH_A_TALLY:
        return _bins_of_tally(tally_of(span), span.row.tensors[0].dtype, *span.row.context)
    for _, (chunk,) in span.chunks(_ELEMENTS_AT_ONCE):
        counts += count_in_bins(*_finite(_numbers(chunk, span.row.tensors[0].dtype), None), *span.row.context)
    return [int(count) for count in counts]


def _bins_of_tally(tally: Tally, dtype: DType, low: float, high: float) -> list[int]:
    values = _numbers(tally.patterns.data.cast("B"), dtype)
    return [int(count) for count in count_in_bins(*_finite(values, tally.counts), low, high)]


def _with_bins(total: Statistics, counts: Iterable[int]) -> Statistics:
    so_far = total.histogram or (0,) * BINS
    return replace(total, histogram=tuple(map(sum, zip(so_far, counts, strict=True))))


@dataclass
class _FirstPass:
    """Gathers each group's figures. Once its range is known, its tallies go into its histogram and are dropped."""

    groups: Sequence[Sequence[Tensor]]
    totals: list[Statistics]
    tallies: dict[int, dict[DType, Tally]] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)

    def keep(self, group: int, dtype: DType, tally: Tally) -> bool:
        """False if there is no room for it."""
        if group not in self.tallies:
            if len(self.tallies) == _MOST_TALLIES:
                return False
            self.tallies[group], self.sizes[group] = {}, sum(tensor.numel for tensor in self.groups[group])
        kept = self.tallies[group]
        kept[dtype] = kept[dtype].joined(tally) if dtype in kept else tally
        return True

    def add(self, group: int, part: Statistics) -> None:
        if not part.finite + part.nan + part.inf:
            return
        total = merge(self.totals[group], part)
        if total.finite + total.nan + total.inf == self.sizes.get(group):
            for dtype, tally in self.tallies.pop(group).items():
                if total.min is not None and total.max is not None:
                    total = _with_bins(total, _bins_of_tally(tally, dtype, total.min, total.max))
        self.totals[group] = total


def describe(groups: Sequence[Sequence[Tensor]], resources: Resources) -> list[Statistics | None]:
    """The statistics of each group of tensors taken together. None where there are no values, or only raw bits."""
    groups = [[tensor.dequantized() for tensor in group] for group in groups]
    readable = [all(t.has_data and t.dtype.category != "bits" for t in group) for group in groups]
    members = [(index, t) for index, group in enumerate(groups) if readable[index] for t in group]
    totals = [Statistics()] * len(groups)
    first, untallied = _FirstPass(groups, totals), set[int]()
    rows = [Row(in_stored_order(tensor)) for _, tensor in members]
    for row, (part, tally) in map_spans(_summarise, rows, resources, "measuring"):
        index, tensor = members[row]
        if tally is None or row in untallied or not first.keep(index, tensor.dtype, tally):
            untallied.add(row)
        first.add(index, part)
    members = [members[row] for row in sorted(untallied) if totals[members[row][0]].finite]
    rows = [Row(in_stored_order(tensor), (totals[index].min, totals[index].max)) for index, tensor in members]
    # The first pass has checked the CRCs, so this ledger is thrown away.
    for row, counts in map_spans(_count_bins, rows, resources, "counting", ledger=Ledger()):
        totals[members[row][0]] = _with_bins(totals[members[row][0]], counts)
    return [total if known else None for total, known in zip(totals, readable, strict=True)]
