"""A diff's answer in words."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from ckpttool.compute.renaming import unwrapped
from ckpttool.model.phrases import plural
from ckpttool.model.tensor import Role
from ckpttool.ops.diff.brevity import Brevity
from ckpttool.ops.diff.outline import Outline
from ckpttool.ops.diff.records import FieldDiff, TensorDiff, joint_rel_l2
from ckpttool.ops.logical import schemes_in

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


def clauses(
    entries: Sequence[TensorDiff],
    fields: Sequence[FieldDiff],
    to_a: Collection[TensorDiff],
    brevity: Brevity,
    *,
    complete: bool,
    whole: bool,
    outline: Outline,
) -> list[str]:
    """The parts of the answer, the most important first.

    `fields` are those that count against the verdict. `to_a` are the casts that go from B's dtype to A's. `complete` is
    false after a quick stop, and `whole` where globs leave tensors out.
    """
    kinds = list(map(_kind, entries))
    in_fields = changed_sections(fields)
    if not complete:
        differing = ((t.name, kind) for t, kind in zip(entries, kinds, strict=True) if kind not in _SAME_VALUES)
        first = next((f"{brevity.some([name])} is {kind}" for name, kind in differing), "".join(in_fields))
        return [f"stopped at the first difference: {first}"]
    if of_quantization := list(_quantization(entries, kinds, brevity)):
        return [*alarms(entries, brevity), *of_quantization, *in_fields]
    if all(kind in _SAME_VALUES for kind in kinds):
        text = "; ".join((_sameness(entries, to_a, whole, brevity), *alarms(entries, brevity)))  # A cast can overflow.
        return [", but ".join((text, *in_fields))]
    found = [*alarms(entries, brevity), *_changes(entries, brevity, outline)]
    if prefixes := _prefixes(entries, brevity):
        found.append(f"matched after removing {prefixes}")
    return [*found, *in_fields]


def changed_sections(fields: Sequence[FieldDiff]) -> list[str]:
    """One clause, or none."""
    sections = ", ".join(dict.fromkeys(f.key if f.section == "progress" else f.section for f in fields))
    return [f"changes in {sections}"] if fields else []


def _quantization(entries: Sequence[TensorDiff], kinds: Sequence[str], brevity: Brevity) -> Iterator[str]:
    """The scheme, its error and its worst weight. Nothing unless the sides differ in weights of two schemes."""
    recoded = list(filter(_is_recoded, entries))
    moved = [entry for entry in recoded if entry.status in ("changed", "close") and entry.rel_l2 is not None]
    if not moved:
        return
    sides = {"A": schemes_in(e.a for e in recoded if e.a), "B": schemes_in(e.b for e in recoded if e.b)}
    schemes = " and ".join(f"{label} is {brevity.some(names, 3)}" for label, names in sides.items() if names)
    worst = max(moved, key=lambda entry: math.inf if math.isnan(entry.rel_l2 or 0) else entry.rel_l2 or 0)
    yield (
        f"{schemes}: {percent(_overall(recoded))} error over {plural(len(recoded), 'quantized weight')},"
        f" at worst {percent(worst.rel_l2 or 0)} in {brevity.some([worst.name])}"
    )
    yield from _besides_quantization(entries, kinds, brevity)


def _besides_quantization(entries: Sequence[TensorDiff], kinds: Sequence[str], brevity: Brevity) -> Iterator[str]:
    if "close" in kinds and all(kind in _SAME_VALUES for kind in kinds):
        yield "within the tolerances"
    others = [(entry, kind) for entry, kind in zip(entries, kinds, strict=True) if not _is_recoded(entry)]
    for kind in _KINDS:
        if kind not in _SAME_VALUES and (names := [entry.name for entry, each in others if each == kind]):
            yield f"{'also ' * (kind == 'changed')}{kind}: {brevity.some(names, 2)}"


def _is_recoded(entry: TensorDiff) -> bool:
    a, b = entry.a, entry.b
    return bool(a and b and a.scheme != b.scheme and entry.measured and entry.status != "reshaped")


def _kind(entry: TensorDiff) -> str:
    if entry.status == "same" or (entry.status == "renamed" and entry.matched_by != "value"):
        return "unchanged"
    return "not compared" if entry.status == "unchecked" else entry.status


def _tensors(count: int) -> str:
    return plural(count, "tensor")


def _sameness(tensors: Sequence[TensorDiff], to_a: Collection[TensorDiff], whole: bool, brevity: Brevity) -> str:
    steps = list(_steps(tensors, to_a, brevity))
    text = "same weights" if all(entry.role == "model" for entry in tensors) else "same tensors"
    if not whole:
        text = f"same values in the {_tensors(len(tensors))} selected"
    if steps:
        text += f" after {' and '.join(steps)}"
    if close := [entry for entry in tensors if entry.status == "close"]:
        largest = max(entry.max_abs or 0 for entry in close)
        text += f"{',' if steps else ''} within the tolerances ({_tensors(len(close))} off by at most {largest:.2g})"
    return text


def _steps(tensors: Sequence[TensorDiff], to_a: Collection[TensorDiff], brevity: Brevity) -> Iterator[str]:
    if prefixes := _prefixes(tensors, brevity):
        yield f"removing {prefixes}"
    if renamed := sum(entry.matched_by == "value" for entry in tensors):
        yield f"renaming {_tensors(renamed)}"
    if any(entry.matched_by == "convention" for entry in tensors):
        yield "undoing the converter's names and row order"
    if casts := [(entry.a if entry in to_a else entry.b) for entry in tensors if entry.status == "cast"]:
        yield f"casting to {' and '.join(sorted({str(tensor.dtype) for tensor in casts if tensor}))}"


def _prefixes(tensors: Sequence[TensorDiff], brevity: Brevity) -> str:
    found: Counter[str] = Counter()
    for entry in tensors:
        if entry.matched_by == "prefix" and entry.name_b is not None:
            found.update(_extra_parts(entry.name, entry.name_b))
    return " and ".join(f"`{brevity.some([prefix])}`" for prefix, _ in found.most_common(brevity.most_names))


def _extra_parts(name: str, other: str) -> list[str]:
    short, long = sorted((name, other), key=len)
    if long.endswith(short):
        return [long[: len(long) - len(short)]]
    ours, theirs = Counter(name.split(".")), Counter(other.split("."))
    if unwrapped(name) == unwrapped(other) and ours == theirs:  # The same wrapper, in another place.
        theirs = Counter(unwrapped(other).split("."))
    return [f"{part}." for part in (ours - theirs) + (theirs - ours)]


def alarms(tensors: Sequence[TensorDiff], brevity: Brevity) -> Iterator[str]:
    for label, hit in (("NaN", [t for t in tensors if t.new_nan]), ("Inf", [t for t in tensors if t.new_inf])):
        if hit:
            yield f"new {label} in {brevity.some([entry.name for entry in hit], 2)}"


def _changes(entries: Sequence[TensorDiff], brevity: Brevity, outline: Outline) -> Iterator[str]:
    """The main role by its modules, the others by a count."""
    roles: dict[Role, list[TensorDiff]] = {}
    for entry in entries:
        roles.setdefault(entry.role, []).append(entry)
    main = "model" if "model" in roles else next(iter(roles))
    members = roles.pop(main)
    yield from _by_modules(members, f"{main} " if roles or main != "model" else "", brevity, outline)
    for role, members in roles.items():
        counts = Counter(map(_kind, members))
        yield f"{role}: {', '.join(f'{counts[kind]:,} {kind}' for kind in _KINDS if counts[kind])}"


def _by_modules(members: Sequence[TensorDiff], role: str, brevity: Brevity, outline: Outline) -> Iterator[str]:
    kinds = list(map(_kind, members))
    present = set(kinds)
    labels = {} if len(present) == 1 else outline(tuple(map(_bare, members)), tuple(kinds))
    for kind in filter(present.__contains__, _KINDS):
        found = [entry for entry, each in zip(members, kinds, strict=True) if each == kind]
        if len(members) == 1:
            names = brevity.some([found[0].name])
        elif len(present) == 1:
            names = f"all {len(found):,} {role}tensors"
        else:
            names = brevity.some(labels.get(kind) or [entry.name for entry in found])
        yield f"{kind}: {names}{extent(found) if kind == 'changed' else ''}"


def _bare(entry: TensorDiff) -> str:
    return unwrapped(entry.name)


def extent(entries: Sequence[TensorDiff]) -> str:
    share = _overall(entries)
    return f" ({percent(share)})" if 0 < share < math.inf else ""


def _overall(entries: Sequence[TensorDiff]) -> float:
    """The relative L2 distance of the float tensors together. A step counter would swamp the weights."""
    return joint_rel_l2(
        e for e in entries if e.a and e.a.dtype.category not in ("int", "bool") and e.matched_by != "tie"
    )
