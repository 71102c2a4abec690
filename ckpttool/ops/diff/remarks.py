"""What a diff says besides its answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural
from ckpttool.model.tensor import ROLES, Tensor
from ckpttool.ops.diff.brevity import FULL
from ckpttool.ops.diff.records import SAME_BYTES, Matching, TensorDiff
from ckpttool.ops.diff.sides import Side


def notes_on(tensors: Sequence[TensorDiff], a: Side, b: Side, match: Matching) -> Iterator[Note]:
    yield from _other_roles(a, b)
    yield from _lacking("A", tensors, attrgetter("a"))
    yield from _lacking("B", tensors, attrgetter("b"))
    yield from _stored_otherwise(tensors)
    yield from _of_matching(tensors, match)
    for label, side, other in (("A", a, b), ("B", b, a)):
        parts = side.checkpoint.parts
        if len(parts) > len(other.checkpoint.parts) and _holds_several(side):
            yield Note("several_models", f"{label} holds several models ({FULL.some(parts)}); --part KEY compares one")


def _other_roles(a: Side, b: Side) -> Iterator[Note]:
    """Without this, "identical" would seem to cover the whole of both files."""
    parts = []
    for role in ROLES:
        in_a, in_b = ([tensor.name for tensor in side.other_roles if tensor.role == role] for side in (a, b))
        if names := max(in_a, in_b, key=len):
            where = "" if in_a and in_b else " in A" if in_a else " in B"
            which = f" ({FULL.some(names, 2)})" if role == "other" else ""
            parts.append(f"{plural(len(names), f'{role} tensor')}{where}{which}")
    if parts:
        yield Note("roles_left_out", f"not compared: {', '.join(parts)}; --include all compares every role")


def _of_matching(tensors: Sequence[TensorDiff], match: Matching) -> Iterator[Note]:
    if names := [entry.name for entry in tensors if entry.ambiguous]:
        text = (
            f"the values of {plural(len(names), 'tensor')} match in more than one way, so their pairing is"
            f" a guess: {FULL.some(names, 2)}"
        )
        yield Note("ambiguous_pairs", text)
    removed, added = ([entry for entry in tensors if entry.status == status] for status in ("removed", "added"))
    if match == "values" and added and any(entry.name.endswith("running_var") for entry in removed):
        text = "B may have each batch norm folded into the layer before it; to check the weights, export without that"
        yield Note("maybe_folded", text)
    if match == "names" and _share_sizes(removed, added) > len(tensors) / 5:
        yield Note(
            "try_match_values", "many tensor names are on one side only; --match values pairs tensors by their values"
        )


def _share_sizes(removed: Sequence[TensorDiff], added: Sequence[TensorDiff]) -> int:
    """How many could be paired, going by their sizes alone."""
    return (Counter(e.a.numel for e in removed if e.a) & Counter(e.b.numel for e in added if e.b)).total()


def _lacking(label: str, entries: Sequence[TensorDiff], side: Callable[[TensorDiff], Tensor | None]) -> Iterator[Note]:
    own = [(e, t) for e in entries if (t := side(e)) and (e.matched_by == "tie" or not t.has_data)]
    if ties := [f"{e.name} (tied to {t.name})" for e, t in own if e.matched_by == "tie" and t.name != e.name]:
        yield Note("tie_left_out", f"{label} leaves out {FULL.some(ties, 2)}, which does not count as a difference")
    if empty := [entry.name for entry, tensor in own if not tensor.has_data]:
        yield Note("no_data", f"{label} has no values for {FULL.some(empty, 2)}")


def _stored_otherwise(entries: Sequence[TensorDiff]) -> Iterator[Note]:
    equal = (entry for entry in entries if entry.status in ("same", "renamed"))
    if bits := [entry.name for entry in equal if entry.measured is not SAME_BYTES and entry.changed == 0]:
        text = f"{FULL.some(bits, 2)}: equal values, but different bits (the sign of a zero, or a NaN's payload)"
        yield Note("other_bits", text)
    if layouts := [e.name for e in entries if e.a and e.b and e.a.layout != e.b.layout and e.compared]:
        yield Note("other_layout", f"{FULL.some(layouts, 2)}: stored in another layout, and compared by value")


def _holds_several(side: Side) -> bool:
    return all(any(t.name.startswith(f"{part}.") for t in side.tensors) for part in side.checkpoint.parts[:2])
