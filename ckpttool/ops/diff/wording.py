"""A diff's answer in words."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from ckpttool.compute.compare.records import Distance
from ckpttool.compute.renaming import unwrapped
from ckpttool.model.phrases import plural, some
from ckpttool.model.tensor import Role
from ckpttool.ops.diff.outline import outline
from ckpttool.ops.diff.records import FieldDiff, TensorDiff
from ckpttool.ops.diff.sides import Side

Entry = tuple[TensorDiff, Distance | None]

_MOST_NAMED = 4
_LONGEST_NAME = 60
_KINDS = ("unchanged", "close", "cast", "renamed", "changed", "reshaped", "removed", "added", "not compared")
_SAME_VALUES = ("unchanged", "close", "cast", "renamed")


def percent(share: float) -> str:
    """Two digits, never rounded to none or to all."""
    if not math.isfinite(share):
        return str(share)
    value = 100 * share
    if 99 < value < 100:
        return f"{min(value, 99.9):.1f}%"
    return f"{value:.0f}%" if 10 <= value < 1e6 else f"{value:.2g}%"


def summary(
    entries: Sequence[Entry], fields: Sequence[FieldDiff], to_a: Collection[TensorDiff], *, complete: bool, whole: bool
) -> str:
    """`fields` are those that count against the verdict. `to_a` are the casts that go from B's dtype to A's.

    `complete` is false after a quick stop, and `whole` where globs leave tensors out.
    """
    tensors = [entry for entry, _ in entries]
    kinds = [_kind(entry) for entry in tensors]
    sections = ", ".join(dict.fromkeys(f.key if f.section == "progress" else f.section for f in fields))
    if not complete:
        first = next((f"{t.name} is {k}" for t, k in zip(tensors, kinds, strict=True) if k not in _SAME_VALUES), None)
        return f"stopped at the first difference: {first or f'changes in {sections}'}"
    if all(kind in _SAME_VALUES for kind in kinds):
        text = "; ".join((_sameness(tensors, to_a, whole), *_alarms(tensors)))  # A cast can overflow.
        return f"{text}, but changes in {sections}" if fields else text
    clauses = list(_changes(entries, kinds))
    if prefixes := _prefixes(tensors):
        clauses.append(f"matched after removing {prefixes}")
    if fields:
        clauses.append(f"changes in {sections}")
    return "; ".join((*_alarms(tensors), *clauses))


def _kind(entry: TensorDiff) -> str:
    if entry.status == "same" or (entry.status == "renamed" and entry.matched_by == "prefix"):
        return "unchanged"
    return "not compared" if entry.status == "unchecked" else entry.status


def _some(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    return some([name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}" for name in names], most)


def _tensors(count: int) -> str:
    return plural(count, "tensor")


def _sameness(tensors: Sequence[TensorDiff], to_a: Collection[TensorDiff], whole: bool) -> str:
    steps = []
    if prefixes := _prefixes(tensors):
        steps.append(f"removing {prefixes}")
    if renamed := sum(entry.matched_by == "value" for entry in tensors):
        steps.append(f"renaming {_tensors(renamed)}")
    casts = [(entry.a if entry in to_a else entry.b) for entry in tensors if entry.status == "cast"]
    if casts:
        steps.append(f"casting to {' and '.join(sorted({str(tensor.dtype) for tensor in casts if tensor}))}")
    text = "same weights" if all(entry.role == "model" for entry in tensors) else "same tensors"
    if not whole:
        text = f"same values in the {_tensors(len(tensors))} selected"
    if steps:
        text += f" after {' and '.join(steps)}"
    if close := [entry for entry in tensors if entry.status == "close"]:
        largest = max(entry.max_abs or 0 for entry in close)
        text += f"{',' if steps else ''} within the tolerances ({_tensors(len(close))} off by at most {largest:.2g})"
    return text


def _prefixes(tensors: Sequence[TensorDiff]) -> str:
    found: Counter[str] = Counter()
    for entry in tensors:
        if entry.matched_by == "prefix" and entry.name_b is not None:
            found.update(_extra_parts(entry.name, entry.name_b))
    return " and ".join(f"`{prefix}`" for prefix, _ in found.most_common(_MOST_NAMED))


def _extra_parts(name: str, other: str) -> list[str]:
    short, long = sorted((name, other), key=len)
    if long.endswith(short):
        return [long[: len(long) - len(short)]]
    ours, theirs = Counter(name.split(".")), Counter(other.split("."))
    if unwrapped(name) == unwrapped(other) and ours == theirs:  # The same wrapper, in another place.
        theirs = Counter(unwrapped(other).split("."))
    return [f"{part}." for part in (ours - theirs) + (theirs - ours)]


def _alarms(tensors: Sequence[TensorDiff]) -> Iterator[str]:
    for label, hit in (("NaN", [t for t in tensors if t.new_nan]), ("Inf", [t for t in tensors if t.new_inf])):
        if hit:
            yield f"new {label} in {_some([entry.name for entry in hit], 2)}"


def _changes(entries: Sequence[Entry], kinds: Sequence[str]) -> Iterator[str]:
    """The main role by its modules, the others by a count."""
    roles: dict[Role, list[tuple[Entry, str]]] = {}
    for entry, kind in zip(entries, kinds, strict=True):
        roles.setdefault(entry[0].role, []).append((entry, kind))
    main = "model" if "model" in roles else next(iter(roles))
    members = roles.pop(main)
    present = {kind for _, kind in members}
    labels = {} if len(present) == 1 else outline((_bare(entry), kind) for (entry, _), kind in members)
    for kind in _KINDS:
        if kind in present:
            found = [entry for entry, each in members if each == kind]
            if len(members) == 1:
                names = _some([found[0][0].name])
            elif len(present) == 1:
                names = f"all {len(found):,} {f'{main} ' if roles or main != 'model' else ''}tensors"
            else:
                names = _some(labels.get(kind) or [entry.name for entry, _ in found])
            yield f"{kind}: {names}{_extent(found) if kind == 'changed' else ''}"
    for role, members in roles.items():
        counts = Counter(kind for _, kind in members)
        yield f"{role}: {', '.join(f'{counts[kind]:,} {kind}' for kind in _KINDS if counts[kind])}"


def _bare(entry: TensorDiff) -> str:
    return unwrapped(entry.name)


def _extent(entries: Sequence[Entry]) -> str:
    """The relative L2 distance of the float tensors together. A step counter would swamp the weights."""
    total = Distance()
    for entry, distance in entries:
        if distance and entry.a and entry.a.dtype.category not in ("int", "bool") and entry.matched_by != "tie":
            total.add(distance)
    share = total.statistics()[1]
    return f" ({percent(share)})" if 0 < share < math.inf else ""


def notes(entries: Sequence[Entry], a: Side, b: Side) -> Iterator[str]:
    tensors = [entry for entry, _ in entries]
    for label, attribute in (("A", "a"), ("B", "b")):
        stored = [(entry.name, getattr(entry, attribute)) for entry in tensors if entry.matched_by == "tie"]
        if ties := [f"{name} (tied to {tensor.name})" for name, tensor in stored if tensor.name != name]:
            yield f"{label} leaves out {_some(ties, 2)}, which is no difference"
        if empty := [entry.name for entry in tensors if (t := getattr(entry, attribute)) and not t.has_data]:
            yield f"{label} has no values for {_some(empty, 2)}"
    if bits := [
        e.name for e, distance in entries if distance and not distance.changed and e.status in ("same", "renamed")
    ]:
        yield f"{_some(bits, 2)}: equal values in other bits (the sign of a zero, or a NaN's payload)"
    if layouts := [e.name for e in tensors if e.a and e.b and e.compared and e.a.layout != e.b.layout]:
        yield f"{_some(layouts, 2)}: stored in another layout, and compared by value"
    for label, side in (("A", a), ("B", b)):
        parts = side.checkpoint.parts
        if parts and len(parts) > len((b if side is a else a).checkpoint.parts) and _holds_several(side):
            yield f"{label} holds several models ({_some(parts)}); --part KEY compares one"


def _holds_several(side: Side) -> bool:
    return all(any(t.name.startswith(f"{part}.") for t in side.tensors) for part in side.checkpoint.parts[:2])
