"""Comparing pairs of tensors by value."""

from __future__ import annotations

from bisect import bisect, insort
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress

from ckpttool.compute.bands import in_bands
from ckpttool.compute.batches import Batch, in_batches, map_batches
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.compare.records import Comparison, Distance, Tolerance
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.resources import Resources
from ckpttool.model.table import Form
from ckpttool.model.tensor import Source, Tensor, forms_of
from ckpttool.sources.dense import in_stored_order

_ELEMENTS_AT_ONCE = 1 << 19
_GLANCE_BYTES = 1 << 14


def comparable(a: Tensor, b: Tensor) -> bool:
    """Raw bits mean nothing beside another dtype."""
    return a.has_data and b.has_data and (a.dtype is b.dtype or "bits" not in (a.dtype.category, b.dtype.category))


def takes_tolerance(a: DType, b: DType) -> bool:
    """Integers and raw bits compare exactly."""
    return all(dtype.category in ("float", "complex", "quantized") for dtype in (a, b))


def compare(
    pairs: Sequence[tuple[Tensor, Tensor]],
    resources: Resources,
    *,
    tolerance: Tolerance | None = None,
    quick: bool = False,
) -> list[Comparison | None]:
    """Compare `comparable` pairs, over the elements that both sides have. Tied pairs are read once.

    `quick` stops at the first pair that differs, and gives None for those not yet reached.
    """
    found: list[Comparison | None] = [None] * len(pairs)
    columns = [a for a, _ in pairs], [b for _, b in pairs]
    for index, comparison in compare_each(*columns, resources, tolerance=tolerance, quick=quick):
        found[index] = comparison
    return found


def compare_each(
    a: Sequence[Tensor], b: Sequence[Tensor], resources: Resources, *, tolerance: Tolerance | None, quick: bool
) -> Iterator[tuple[int, Comparison]]:
    """As `compare`, but the index and result of each pair in any order, none of which need be kept.

    The CRCs are checked after the last, so run this to its end.
    """
    columns = [side if all(form.table for form in forms_of(side)) else list(map(_values_of, side)) for side in (a, b)]
    batches, rest = in_batches(columns, resources, _same_kind)
    ledger, read = Ledger(), list[Batch]()

    def in_spans(indices: Sequence[int]) -> list[tuple[int, Comparison]]:
        found = _compare_in_spans([(a[index], b[index]) for index in indices], resources, tolerance, quick)
        return [(index, result) for index, result in zip(indices, found, strict=True) if result]

    with closing(_by_batches(batches, tolerance, resources, ledger, read)) as results:
        for index, result in results:
            if result is not None and not (quick and result.differs):
                yield index, result
                continue
            insort(rest, index)
            if quick:  # The first difference is this pair, or an earlier one that is in no batch.
                earlier = bisect(rest, index)
                found, rest = in_spans(rest[:earlier]), rest[earlier:]
                yield from found
                if any(each.differs for _, each in found):
                    rest = []
                    break
    ledger.require_sound((side[index] for batch in read for side in (a, b) for index in batch.indices), resources)
    yield from in_spans(rest)


def _by_batches(
    batches: Sequence[Batch], tolerance: Tolerance | None, resources: Resources, ledger: Ledger, read: list[Batch]
) -> Generator[tuple[int, Comparison | None], None, None]:
    """Each batch is added to `read` as its results begin."""
    if batches:
        from ckpttool.compute.compare.small import compare_batch

        with closing(map_batches(partial(compare_batch, tolerance), batches, resources, "comparing", ledger)) as done:
            for batch, results in done:
                read.append(batch)
                yield from zip(batch.indices, results, strict=True)


def _values_of(tensor: Tensor) -> Tensor:
    if tensor.form.table is not None:
        return tensor
    from ckpttool.sources.blocks import as_elements

    return as_elements(tensor.dequantized())


def _same_kind(a: Form, b: Form) -> bool:
    return a.dtype is b.dtype or a.dtype.category == b.dtype.category == "float"


def _compare_in_spans(
    pairs: Sequence[tuple[Tensor, Tensor]], resources: Resources, tolerance: Tolerance | None, quick: bool
) -> list[Comparison | None]:
    if not pairs:
        return []
    numbers: dict[Hashable, int] = {}
    places: list[int] = []
    rows: list[Row] = []  # The context of each is the number of its pair, among those that are not tied.
    for a, b in pairs:
        known = len(numbers)
        places.append(numbers.setdefault((a.memory or a, b.memory or b), known))
        if places[-1] == known:
            rows += [Row(parts, known) for _, parts in in_bands(*in_stored_order(_values_of(a), _values_of(b)))]
    found: list[Comparison | None] = [None] * len(numbers)
    numbers.clear()
    equal: list[tuple[Row, range]] = []
    ledger, is_read = Ledger(), [False] * len(rows)
    with closing(map_spans(partial(_compare, tolerance, quick), rows, resources, "comparing", ledger=ledger)) as spans:
        for index, (part, skipped) in spans:
            row, is_read[index] = rows[index], True
            total = found[row.context] = _joined(found[row.context], part)
            if skipped:
                equal.append((row, skipped))
            if quick and total.differs:
                total.complete = False
                break
    # Damage must not be reported as a difference, so even a quick comparison checks the records that it read.
    ledger.require_sound((tensor for row in compress(rows, is_read) for tensor in row.tensors), resources)
    _measure_equal_ranges(equal, found, resources)
    return [found[place] for place in places]


def _joined(total: Comparison | None, part: Comparison) -> Comparison:
    if total is None:
        return part
    total.add(part)
    return total


def _compare(tolerance: Tolerance | None, quick: bool, span: Span) -> tuple[Comparison, range]:
    """Also gives the elements at the start that are the same bytes, and which the distance leaves out."""
    type_a, type_b = (tensor.dtype for tensor in span.row.tensors)
    tolerance = tolerance if tolerance and takes_tolerance(type_a, type_b) else None
    found = Comparison(None, _rounds(type_a, type_b), _rounds(type_b, type_a))
    equal_until = span.stop
    for start, (a, b) in span.chunks(_ELEMENTS_AT_ONCE):
        if found.distance is None:
            if type_a is type_b and _same_bytes(a, b):
                continue
            found.distance, equal_until = Distance(), start
        from ckpttool.compute.compare.kernel import casts_to, distance

        found.distance.add(distance(a, type_a, b, type_b, None if found.distance.beyond else tolerance))
        found.cast_to_b = found.cast_to_b and casts_to(a, type_a, b, type_b)
        found.cast_to_a = found.cast_to_a and casts_to(b, type_b, a, type_a)
        if quick and found.differs:
            found.complete = False
            break
    return found, range(span.start, equal_until)


def _rounds(source: DType, target: DType) -> bool:
    """Whether this is a cast that keeps the meaning of a value. Cutting floats down to integers does not."""
    if source is target:
        return False
    if target.category == "float":
        return source.category in ("float", "int", "bool")
    return source.category == target.category == "complex"


def _same_bytes(a: memoryview, b: memoryview) -> bool:
    """A glance settles small tensors, and most that have changed."""
    if a[:_GLANCE_BYTES].tobytes() != b[:_GLANCE_BYTES].tobytes():
        return False
    if len(a) <= _GLANCE_BYTES:
        return True
    from ckpttool.compute.compare.kernel import same_bytes

    return same_bytes(a, b)


@dataclass(frozen=True, slots=True)
class _From(Source):
    """A tensor's elements from number `first` on."""

    whole: Source
    first: int

    def blobs(self) -> tuple[Blob, ...]:
        return self.whole.blobs()

    @property
    def chunk_bytes(self) -> int:
        return self.whole.chunk_bytes

    def read_into(self, start: int, out: memoryview) -> None:
        self.whole.read_into(self.first + start, out)


def _measure_equal_ranges(
    equal: Sequence[tuple[Row, range]], found: Sequence[Comparison | None], resources: Resources
) -> None:
    """Equal bytes are passed over unmeasured. If their tensor differs elsewhere, its length needs them after all."""
    ranges, totals = [], []
    for row, elements in equal:
        a, each = row.tensors[0], found[row.context]
        if each and each.complete and each.distance and each.distance.changed and a.source:
            ranges.append(Row((Tensor(a.dtype, (len(elements),), _From(a.source, elements.start), name=a.name),)))
            totals.append(each.distance)
    if not ranges:
        return
    # The first pass has checked the CRCs, so this ledger is thrown away.
    for index, part in map_spans(_measure, ranges, resources, "measuring", ledger=Ledger()):
        totals[index].add(part)


def _measure(span: Span) -> Distance:
    from ckpttool.compute.compare.kernel import distance

    dtype, total = span.row.tensors[0].dtype, Distance()
    for _, (chunk,) in span.chunks(_ELEMENTS_AT_ONCE):
        total.add(distance(chunk, dtype, chunk, dtype, None))
    return total
