"""From two checkpoints to a verdict."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import get_args

from ckpttool.compute.compare.pairs import comparable, compare, takes_tolerance
from ckpttool.compute.compare.records import Comparison, Distance, Tolerance
from ckpttool.compute.renaming import NO_RENAMING, Renaming
from ckpttool.compute.selection import DEFAULT_SELECTION, Selection
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, UnreadableError, usage
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.tensor import Tensor, untied
from ckpttool.ops.diff import wording
from ckpttool.ops.diff.fields import changed_fields, is_saved, same_layout
from ckpttool.ops.diff.pairing import Pair, pair_tensors
from ckpttool.ops.diff.records import Allowance, Diff, Status, TensorDiff, Verdict
from ckpttool.ops.diff.sides import choose_sides
from ckpttool.ops.opening import load_checkpoint
from ckpttool.sources.quantized import Quantized
from ckpttool.storage.files import PathLike

_DIFFERENT: tuple[Status, ...] = ("changed", "added", "removed", "reshaped")
_EQUAL = Distance()


def diff(
    a: PathLike | Checkpoint,
    b: PathLike | Checkpoint,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    allow: Collection[str] = (),
    quick: bool = False,
    selection: Selection = DEFAULT_SELECTION,
    renaming: Renaming = NO_RENAMING,
    resources: Resources = DEFAULT_RESOURCES,
) -> Diff:
    """Compare two checkpoints by value, whatever their formats. `Diff.ok` says whether they pass as the same.

    Floats are close if |a - b| <= atol + rtol * |b|. `allow` takes "rename" and "cast". `quick` stops at the first
    difference. `selection` and `renaming` apply to both sides. Raises `CheckpointError` where it cannot tell.
    """
    tolerance, allowed = _tolerance(atol, rtol), _allowed(allow)
    first, second = (each if isinstance(each, Checkpoint) else load_checkpoint(each, resources) for each in (a, b))
    sides = choose_sides(first, second, selection, renaming)
    pairs = pair_tensors(*sides, resources)
    if not pairs:
        detail = f"no tensor is selected here or in {second.path}, so there is nothing to compare"
        raise RefusedError(first.path, "no_tensors", detail, "See what they hold with `ckpttool inspect`")

    notes = [*sides[0].notes, *sides[1].notes]
    everything = selection.include == "all"
    with_state = everything and same_layout(first, second)
    fields, saw_all = changed_fields(first, second, state=with_state)
    deciding = [field for field in fields if everything and is_saved(field, first, second)]
    if everything and not with_state:
        notes.append("the layouts differ, so of the state besides tensors only step, metrics and config are compared")
    elif not everything and {"optimizer", "scheduler", "rng", "other"}.intersection(selection.roles(())):
        notes.append("only tensors are compared; --include all compares learning rates and the other values too")

    settled = quick and (bool(deciding) or any(_judge(pair, None, None).status in _DIFFERENT for pair in pairs))
    results = [None] * len(pairs) if settled else _compare(pairs, tolerance, quick, resources)
    judged = [_judge(pair, result, tolerance) for pair, result in zip(pairs, results, strict=True)]
    complete = not any(_skipped(pair, result) for pair, result in zip(pairs, results, strict=True))
    entries = [
        (entry, result.distance if result else None)
        for entry, result in zip(judged, results, strict=True)
        if complete or entry.status != "unchecked"
    ]
    casts_to_a = {
        entry for entry, each in zip(judged, results, strict=True) if each and each.cast_to_a and not each.cast_to_b
    }
    del pairs, results  # With very many tensors, the words below need their room.
    tensors = [entry for entry, _ in entries]

    differs = not complete or bool(deciding) or any(entry.status in _DIFFERENT for entry in tensors)
    needs = () if differs else _needs(tensors)
    verdict: Verdict = "close" if any(entry.status == "close" for entry in tensors) else "identical"
    if differs or ("rename" not in allowed and any(entry.matched_by == "value" for entry in tensors)):
        verdict = "different"
    elif needs:
        verdict = "equivalent"
    if verdict != "different":
        _require_checked(tensors, first, second)
        if not saw_all:
            detail = f"its state or that of {second.path} is too large or too deep to compare whole"
            raise UnreadableError(first.path, "limit_exceeded", detail, "Name the roles to compare with --include")
    return Diff(
        first,
        second,
        verdict,
        verdict != "different" and allowed.issuperset(needs),
        wording.summary(
            entries, deciding, casts_to_a, complete=complete, whole=not (selection.select or selection.exclude)
        ),
        tuple(tensors),
        tuple(fields),
        needs,
        (_covered([(e.a, e.compared) for e in tensors]), _covered([(e.b, e.compared) for e in tensors])),
        (sum(t.numel for t in untied(sides[0].tensors)), sum(t.numel for t in untied(sides[1].tensors))),
        complete,
        (*notes, *wording.notes(entries, *sides)),
    )


def _tolerance(atol: float, rtol: float) -> Tolerance | None:
    for name, value in (("atol", atol), ("rtol", rtol)):
        if not 0 <= value < math.inf:
            raise usage(f"--{name} {value} is not a tolerance", "Give a finite number, 0 or more")
    return Tolerance(atol, rtol) if atol or rtol else None


def _allowed(allow: Collection[str]) -> frozenset[str]:
    words = (allow,) if isinstance(allow, str) else allow
    for word in words:
        if word not in get_args(Allowance):
            raise usage(f"--allow does not take {word!r}", "Choose from rename and cast")
    return frozenset(words)


def _readable(pair: Pair) -> tuple[Tensor, Tensor] | None:
    """The tensors, if their values line up: in the same shape, or in the rows that a grown one began with."""
    a, b = pair.a, pair.b
    if a is None or b is None or not comparable(a, b):
        return None
    return (a, b) if len(a.shape) == len(b.shape) and a.shape[1:] == b.shape[1:] else None


def _skipped(pair: Pair, result: Comparison | None) -> bool:
    return _readable(pair) is not None and (result is None or not result.complete)


def _compare(
    pairs: Sequence[Pair], tolerance: Tolerance | None, quick: bool, resources: Resources
) -> list[Comparison | None]:
    readable = {index: both for index, pair in enumerate(pairs) if (both := _readable(pair))}
    compared = compare(list(readable.values()), resources, tolerance=tolerance, quick=quick)
    results = dict(zip(readable, compared, strict=True))
    # The values of qint32 pass through float32, which can hide a change in its integers.
    doubtful = {
        index: (replace(a, source=a.source.integers), replace(b, source=b.source.integers))
        for index, (a, b) in readable.items()
        if isinstance(a.source, Quantized)
        and isinstance(b.source, Quantized)
        and a.dtype is b.dtype
        and (result := results[index])
        and result.distance is None
    }
    for index, integers in zip(doubtful, compare(list(doubtful.values()), resources), strict=True):
        if integers and integers.distance:
            results[index] = Comparison(Distance(integers.distance.changed, beyond=tolerance is None))
    return [results.get(index) for index in range(len(pairs))]


def _judge(pair: Pair, result: Comparison | None, tolerance: Tolerance | None) -> TensorDiff:
    a, b = pair.a, pair.b
    tensor = a or b
    assert tensor is not None
    known = tensor.role, pair.name, pair.name_b
    if a is None or b is None:
        return TensorDiff(*known, "added" if a is None else "removed", a, b)
    status = _status(a, b, pair, result, tolerance)
    if result is None or not result.complete:
        return TensorDiff(*known, status, a, b, pair.matched_by)
    found = result.distance or _EQUAL
    counts = min(a.numel, b.numel), found.changed
    if found.changed and a.dtype.category == "bits":
        return TensorDiff(*known, status, a, b, pair.matched_by, *counts)
    return TensorDiff(*known, status, a, b, pair.matched_by, *counts, *found.statistics(), found.new_nan, found.new_inf)


def _status(a: Tensor, b: Tensor, pair: Pair, result: Comparison | None, tolerance: Tolerance | None) -> Status:
    if a.shape != b.shape:
        return "reshaped"
    if result is None and (a.numel or comparable(a, b)):
        return "changed" if _cannot_be_equal(a, b) else "unchecked"
    found = (result and result.distance) or _EQUAL
    if result is not None and result.differs:
        return "changed"
    if a.dtype is not b.dtype:
        return "close" if tolerance and takes_tolerance(a.dtype, b.dtype) and not found.beyond else "cast"
    if found.changed:
        return "close"
    return "renamed" if pair.matched_by in ("prefix", "value") else "same"


def _cannot_be_equal(a: Tensor, b: Tensor) -> bool:
    """Values beside none, or raw bits beside another dtype."""
    if a.has_data and b.has_data:
        return not comparable(a, b)
    return (a.has_data or b.has_data) and "meta" in (a.layout, b.layout)


def _needs(tensors: Sequence[TensorDiff]) -> tuple[Allowance, ...]:
    needs: list[Allowance] = []
    if any(entry.matched_by in ("prefix", "value") for entry in tensors):
        needs.append("rename")
    if any(entry.status == "cast" for entry in tensors):
        needs.append("cast")
    return tuple(needs)


def _require_checked(tensors: Sequence[TensorDiff], a: Checkpoint, b: Checkpoint) -> None:
    if unchecked := [entry for entry in tensors if entry.status == "unchecked"]:
        first = unchecked[0]
        side = b if first.a and first.a.has_data else a
        names = first.name + (f" and {len(unchecked) - 1:,} more have" if len(unchecked) > 1 else " has")
        detail = f"{names} no values that can be read, so the two cannot be called the same"
        raise UnreadableError(side.path, "no_data", detail, "Compare the rest with --exclude")


def _covered(counts: Sequence[tuple[Tensor | None, int]]) -> int:
    covered: dict[Hashable, int] = {}
    for tensor, count in counts:
        if tensor is not None and count:
            key = tensor.memory
            covered[key] = max(covered.get(key, 0), count)
    return sum(covered.values())
