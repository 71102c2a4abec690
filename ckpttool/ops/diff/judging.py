"""Comparing paired tensors, and giving each pair its status."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.compute.compare.pairs import comparable, compare, compare_each, takes_tolerance
from ckpttool.compute.compare.records import Comparison, Distance, Tolerance
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.ops.diff.pairing import Pair
from ckpttool.ops.diff.records import (
    SAME_BYTES,
    Status,
    TensorDiff,
    packed,
)
from ckpttool.sources.quantized import Quantized

RENAMED = ("prefix", "value", "convention")


@dataclass(frozen=True)
class Limits:
    """How far apart two tensors may be and still be close."""

    elements: Tolerance | None = None
    rel_l2: float | None = None


@dataclass(frozen=True)
class Judged:
    entries: list[TensorDiff]
    casts_to_a: set[TensorDiff]
    complete: bool


def judge_all(
    pairs: list[Pair],
    different: Collection[Status],
    limits: Limits,
    quick: bool,
    settled: bool,
    resources: Resources,
) -> Judged:
    """`different` are the statuses that count. `settled` says that something other than the tensors already differs.

    Each pair is replaced by its outcome as that arrives, so that a long list is held only once.
    """
    slots: list[Any] = pairs
    casts_to_a, complete = set(), True

    def settle(index: int, result: Comparison | None) -> None:
        nonlocal complete
        pair = slots[index]
        if (result is None or not result.complete) and _is_readable(pair):
            complete = False
        entry = slots[index] = _judge(pair, result, limits)
        if result and result.cast_to_a and not result.cast_to_b:
            casts_to_a.add(entry)

    known = (_judge(pair, pair.match and pair.match.result, limits).status for pair in pairs)
    if not (quick and (settled or any(status in different for status in known))):
        # A distance is known only at the end of its tensor.
        for index, result in _compare(pairs, limits.elements, quick and limits.rel_l2 is None, resources):
            settle(index, result)
    for index, pair in enumerate(slots):
        if isinstance(pair, Pair):
            settle(index, pair.match.result if pair.match else None)
    return Judged(slots if complete else [e for e in slots if e.status != "unchecked"], casts_to_a, complete)


def _is_readable(pair: Pair) -> bool:
    """Whether their values line up: in the same shape, or in the rows that a grown one began with."""
    a, b = pair.a, pair.b
    if a is None or b is None or pair.match or not comparable(a, b):
        return False
    ours, theirs = a.shape, b.shape
    return ours == theirs or (len(ours) == len(theirs) and ours[1:] == theirs[1:])


def _compare(
    pairs: Sequence[Any], tolerance: Tolerance | None, quick: bool, resources: Resources
) -> Iterator[tuple[int, Comparison]]:
    places = array("L", (index for index, pair in enumerate(pairs) if _is_readable(pair)))
    ours, theirs = [pairs[index].a for index in places], [pairs[index].b for index in places]
    doubtful: dict[int, tuple[Comparison, Tensor, Tensor]] = {}
    for index, result in compare_each(ours, theirs, resources, tolerance=tolerance, quick=quick):
        # The values of qint32 pass through float32, which can hide a change in its integers.
        a, b = ours[index], theirs[index]
        if (
            result.distance is None
            and isinstance(a.origin, Quantized)
            and isinstance(b.origin, Quantized)
            and a.dtype is b.dtype
        ):
            doubtful[places[index]] = result, replace(a, source=a.origin.integers), replace(b, source=b.origin.integers)
        else:
            yield places[index], result
    by_integers = compare([(a, b) for _, a, b in doubtful.values()], resources)
    for (place, (result, _, _)), integers in zip(doubtful.items(), by_integers, strict=True):
        gap = integers and integers.distance
        yield place, Comparison(Distance(gap.changed, beyond=tolerance is None)) if gap else result


def _judge(pair: Pair, result: Comparison | None, limits: Limits) -> TensorDiff:
    a, b, matched_by, name, match = pair
    if a is None or b is None:
        return TensorDiff(name, "added" if a is None else "removed", a, b)
    status = _status(a, b, pair, result, limits)
    if result is None or not result.complete:
        return TensorDiff(name, status, a, b, matched_by)
    paired = (matched_by, match) if matched_by and match else matched_by
    return TensorDiff(name, status, a, b, paired, packed(result.distance or SAME_BYTES))


def _status(a: Tensor, b: Tensor, pair: Pair, result: Comparison | None, limits: Limits) -> Status:
    if a.shape != b.shape and pair.match is None:
        return "reshaped"
    if result is None and (a.numel or comparable(a, b)):
        return "changed" if _cannot_be_equal(a, b) else "unchecked"
    gap = (result and result.distance) or SAME_BYTES
    if gap.changed and _is_near(a, b, result, limits.rel_l2):
        return "close"
    if result is not None and result.differs:
        return "changed"
    if a.dtype is not b.dtype:
        return "close" if limits.elements and takes_tolerance(a.dtype, b.dtype) and not gap.beyond else "cast"
    if gap.changed:
        return "close"
    return "renamed" if pair.matched_by in RENAMED else "same"


def _is_near(a: Tensor, b: Tensor, result: Comparison | None, max_rel_l2: float | None) -> bool:
    if max_rel_l2 is None or not (result and result.complete and result.distance and takes_tolerance(a.dtype, b.dtype)):
        return False
    return result.distance.statistics()[1] <= max_rel_l2


def _cannot_be_equal(a: Tensor, b: Tensor) -> bool:
    """Values beside none, or raw bits beside another dtype."""
    if a.has_data and b.has_data:
        return not comparable(a, b) and a.dtype.block == b.dtype.block == 1
    return (a.has_data or b.has_data) and "meta" in (a.layout, b.layout)
