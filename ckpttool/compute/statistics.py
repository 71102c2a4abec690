"""A tensor's range, mean, spread, special values and histogram, a chunk at a time."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import chain, starmap
from operator import add, itemgetter
from typing import TYPE_CHECKING, Any

from ckpttool.compute.batches import Batch, in_batches, map_batches
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.figures import Figures, figures_in, figures_of_rows, only_finite, real_numbers, statistics_of
from ckpttool.compute.figures import Statistics as Statistics
from ckpttool.compute.figures import merge as merge
from ckpttool.compute.histograms import BINS, count_in_bins, count_rows_in_bins
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.compute.tallies import Tally, tally_of
from ckpttool.model.dtypes import DType
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import in_stored_order

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_BLOCK = 1 << 16  # The values that are summed together. The figures of blocks are then merged.
_ELEMENTS_AT_ONCE = 4 * _BLOCK
_WORTH_A_TALLY = 1 << 18  # Elements.
_MOST_TALLIES = 32  # Groups that hold one at a time. There are several only where reading follows the order of a file.
_NOTHING = Statistics()


def _of_blocks(span: Span) -> Iterator[Statistics]:
    for _, (chunk,) in span.chunks(_ELEMENTS_AT_ONCE):
        values = real_numbers(chunk, span.row.tensors[0].dtype)
        whole = len(values) // _BLOCK * _BLOCK
        for rows in (values[:whole].reshape(-1, _BLOCK), values[None, whole:]):
            yield from starmap(Statistics, figures_of_rows(rows) if rows.size else ())


def _summarise(span: Span) -> tuple[Statistics, Tally | None]:
    """Every span of a large tensor of a narrow type has a tally, from which its histogram can be made later."""
    if span.row.width > 2 or span.row.numel < _WORTH_A_TALLY:
        return reduce(merge, _of_blocks(span), Statistics()), None
    tally = tally_of(span)
    if span.stop - span.start < _WORTH_A_TALLY:
        return reduce(merge, _of_blocks(span), Statistics()), tally
    return statistics_of(real_numbers(tally.patterns.data.cast("B"), span.row.tensors[0].dtype), tally.counts), tally


def _count_bins(span: Span) -> list[int]:
    import numpy as np

    if span.row.width <= 2 and span.stop - span.start >= _WORTH_A_TALLY:
        return _bins_of_tally(tally_of(span), span.row.tensors[0].dtype, *span.row.context)
    counts = np.zeros(BINS, np.int64)
    for _, (chunk,) in span.chunks(_ELEMENTS_AT_ONCE):
        counts += count_in_bins(*only_finite(real_numbers(chunk, span.row.tensors[0].dtype), None), *span.row.context)
    return [int(count) for count in counts]


def _bins_of_tally(tally: Tally, dtype: DType, low: float, high: float) -> list[int]:
    values = real_numbers(tally.patterns.data.cast("B"), dtype)
    return [int(count) for count in count_in_bins(*only_finite(values, tally.counts), low, high)]


def _with_bins(total: Statistics, counts: Iterable[int]) -> Statistics:
    fields: tuple[Any, ...] = (
        *figures_in(total),
        tuple(map(add, total.histogram, counts) if total.histogram else counts),
    )
    return Statistics(*fields)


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
        total = part if self.totals[group] is _NOTHING else merge(self.totals[group], part)
        if total.finite + total.nan + total.inf == self.sizes.get(group):
            for dtype, tally in self.tallies.pop(group).items():
                if total.min is not None and total.max is not None:
                    total = _with_bins(total, _bins_of_tally(tally, dtype, total.min, total.max))
        self.totals[group] = total


def _rows_of(batch: Batch, data: memoryview) -> Iterator[tuple[slice, Array]]:
    """A batch's values with a row for each tensor, a few at a time, and their places in the batch."""
    (form,) = batch.forms
    step = max(2 * _BLOCK // form.numel, 1)
    for first in range(0, len(batch.indices), step):
        values = real_numbers(data[first * form.nbytes : (first + step) * form.nbytes], form.dtype)
        yield slice(first, first + step), values.reshape(-1, form.numel)


def _summarise_batch(batch: Batch, data: list[memoryview]) -> list[Figures]:
    return [figures for _, rows in _rows_of(batch, data[0]) for figures in figures_of_rows(rows)]


def _count_batch_bins(ranges: Array, batch: Batch, data: list[memoryview]) -> Array:
    """`ranges` has the low and the high end for every tensor, those of other batches too."""
    import numpy as np

    own = ranges[np.asarray(batch.indices)]
    return np.concatenate([count_rows_in_bins(rows, *own[places].T) for places, rows in _rows_of(batch, data[0])])


class _Measurement:
    """Two passes over the tensors of some groups: one for the range, and one for the histogram within it."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], resources: Resources) -> None:
        self.resources, self.first = resources, _FirstPass(groups, [_NOTHING] * len(groups))
        self.tensors = [in_stored_order(t)[0] if t.form.table is None else t for group in groups for t in group]
        self.owners = array("L", (index for index, group in enumerate(groups) for _ in group))
        self.batches, self.rest = in_batches([self.tensors], resources, lambda form: form.dtype.category == "float")
        self.untallied: set[int] = set()

    def run(self) -> list[Statistics]:
        # In the order of each group's tensors, on which the last bits of its mean depend.
        for index, part in heapq.merge(self._batched_parts(), self._other_parts(), key=itemgetter(0)):
            self.first.add(self.owners[index], part)
        totals = self.first.totals
        for group, counts in chain(self._batched_bins(), self._other_bins()):
            totals[group] = _with_bins(totals[group], counts)
        return totals

    def _batched_parts(self) -> Iterator[tuple[int, Statistics]]:
        if not self.batches:
            return
        import numpy as np

        table, ledger = np.empty((len(self.tensors), len(figures_in(_NOTHING)))), Ledger()
        for batch, figures in map_batches(_summarise_batch, self.batches, self.resources, "measuring", ledger):
            table[np.asarray(batch.indices)] = figures  # None becomes NaN.
        indices = sorted(chain.from_iterable(batch.indices for batch in self.batches))
        ledger.require_sound(map(self.tensors.__getitem__, indices), self.resources)
        for index in indices:
            finite, zeros, nan, inf, *others = table[index].tolist()
            yield index, Statistics(int(finite), int(zeros), int(nan), int(inf), *others if finite else ())

    def _other_parts(self) -> Iterator[tuple[int, Statistics]]:
        rows = [Row((self.tensors[index],)) for index in self.rest]
        for row, (part, tally) in map_spans(_summarise, rows, self.resources, "measuring"):
            index = self.rest[row]
            dtype = self.tensors[index].dtype
            if tally is None or index in self.untallied or not self.first.keep(self.owners[index], dtype, tally):
                self.untallied.add(index)
            yield index, part

    # The first pass has checked the CRCs, so the ledgers of the second are thrown away.
    def _batched_bins(self) -> Iterator[tuple[int, list[int]]]:
        if not self.batches:
            return
        import numpy as np

        totals, owners = self.first.totals, np.asarray(self.owners)
        ranges = np.fromiter(((total.min or 0, total.max or 0) for total in totals), (np.float64, 2))[owners]
        sums = np.zeros((len(totals), BINS), np.int64)
        work = partial(_count_batch_bins, ranges)
        for batch, counts in map_batches(work, self.batches, self.resources, "counting", Ledger()):
            np.add.at(sums, owners[np.asarray(batch.indices)], counts)
        yield from ((int(group), sums[group].tolist()) for group in np.flatnonzero(sums.any(axis=1)))

    def _other_bins(self) -> Iterator[tuple[int, list[int]]]:
        totals, owners = self.first.totals, self.owners
        indices = [index for index in sorted(self.untallied) if totals[owners[index]].finite]
        rows = [Row((self.tensors[i],), (totals[owners[i]].min, totals[owners[i]].max)) for i in indices]
        for row, counts in map_spans(_count_bins, rows, self.resources, "counting", ledger=Ledger()):
            yield owners[indices[row]], counts


def describe(groups: Sequence[Sequence[Tensor]], resources: Resources) -> list[Statistics | None]:
    """The statistics of each group of tensors taken together. None where there are no values, or only raw bits."""
    measured = [_with_values(group) for group in groups]
    totals = _Measurement([group or () for group in measured], resources).run()
    return [None if group is None else total for total, group in zip(totals, measured, strict=True)]


def _with_values(group: Sequence[Tensor]) -> Sequence[Tensor] | None:
    if any(tensor.form.table is None for tensor in group):
        group = [tensor.dequantized() for tensor in group]
    return group if all(tensor.has_data and tensor.dtype.category != "bits" for tensor in group) else None
