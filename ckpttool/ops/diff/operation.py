"""From two checkpoints to a verdict."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import get_args

from ckpttool.compute.compare.records import Tolerance
from ckpttool.compute.renaming import NO_RENAMING, Renaming, unused_rules
from ckpttool.compute.selection import DEFAULT_SELECTION, Selection
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, UnreadableError, usage
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import tied_groups, untied
from ckpttool.ops.diff import found, wording
from ckpttool.ops.diff.brevity import fitted
from ckpttool.ops.diff.fields import changed_fields, is_saved, same_layout
from ckpttool.ops.diff.judging import RENAMED, Judged, Limits, judge_all
from ckpttool.ops.diff.outline import outline
from ckpttool.ops.diff.pairing import Pair, pair_tensors
from ckpttool.ops.diff.records import (
    Allowance,
    Diff,
    FieldDiff,
    Matching,
    Status,
    TensorDiff,
    Verdict,
)
from ckpttool.ops.diff.remarks import notes_on
from ckpttool.ops.diff.sides import Side, choose_sides
from ckpttool.ops.logical import Base, is_adapter, is_lone_tensor, merged_or_itself
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike, as_path
from ckpttool.storage.outages import stops_at_outage

# An export may add tensors of its own, such as masks, and has kept the weights all the same.
_DIFFERENT: dict[Matching, tuple[Status, ...]] = {
    "names": ("changed", "added", "removed", "reshaped"),
    "values": ("changed", "removed", "reshaped"),
}


@dataclass(frozen=True)
class _Fields:
    changed: list[FieldDiff]
    deciding: list[FieldDiff]  # Those that count against the verdict.
    saw_all: bool
    notes: list[Note]


@stops_at_outage
def diff(
    a: PathLike | Checkpoint,
    b: PathLike | Checkpoint,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    allow: Collection[str] = (),
    max_rel_l2: float | None = None,
    quick: bool = False,
    match: Matching = "names",
    save_mapping: PathLike | None = None,
    force: bool = False,
    base: Base = None,
    merge_lora: bool = False,
    selection: Selection = DEFAULT_SELECTION,
    renaming: Renaming = NO_RENAMING,
    resources: Resources = DEFAULT_RESOURCES,
) -> Diff:
    """Compare two checkpoints by value, whatever their formats. The result is true if they pass as the same.

    Floats are close if |a - b| <= atol + rtol * |b|, and a tensor also if |A - B| / |A| <= `max_rel_l2`. `allow` takes
    "rename" and "cast". `quick` stops at the first difference. `selection` and `renaming` apply to both sides.
    Quantized weights count as the values that they stand for. A side that is a LoRA adapter is merged into `base`, or
    with `merge_lora` into the base that it names. Raises `CheckpointError` where it cannot tell.

    `match="values"` also pairs tensors by their values, through a transpose, a permutation, a reshape or a cast, and
    asks whether all of A's are in B. `save_mapping` writes the pairs for `convert`, and `force` replaces that file.
    """
    limits, allowed = _limits(atol, rtol, max_rel_l2), _allowed(allow)
    _require_matching(match, save_mapping, force)
    first, second = map(selection.view_of, _opened(a, b, base, merge_lora, resources))
    if selection.include is None and all(is_lone_tensor(each) for each in (first, second)):
        selection = replace(selection, include=("model", "other"))
    sides = choose_sides(first, second, selection, renaming)
    fields = _changed_fields(first, second, sides, selection)
    mapping = None if save_mapping is None else as_path(save_mapping)
    if mapping is not None:
        from ckpttool.ops.diff import saving

        saving.require_can_save(mapping, sides, force)
    pairs = _paired(sides, match, limits, resources)
    to_save = list(pairs) if mapping is not None else []
    judged = judge_all(pairs, _DIFFERENT[match], limits, quick, bool(fields.deciding), resources)
    tensors = judged.entries

    differs = bool(fields.deciding) or _tensors_differ(judged, match)
    needs = () if differs else _needs(tensors)
    verdict: Verdict = "different" if differs else _verdict(tensors, needs, allowed, match)
    if verdict != "different":
        _require_checked(tensors, fields, first, second)
    if mapping is not None:
        saving.save_pairs(mapping, to_save, sides, force, resources)
    idle = unused_rules(renaming, [name for side in sides for name in side.former_names.values()])
    return Diff(
        first,
        second,
        verdict,
        verdict != "different" and allowed.issuperset(needs),
        _summary(verdict, judged, fields.deciding, selection, match),
        tuple(tensors),
        tuple(fields.changed),
        needs,
        _covered(tensors),
        (_elements(sides[0]), _elements(sides[1])),
        judged.complete,
        (*sides[0].notes, *sides[1].notes, *fields.notes, *idle, *notes_on(judged.entries, *sides, match)),
        mapping,
    )


def _tensors_differ(judged: Judged, match: Matching) -> bool:
    statuses = {entry.status for entry in judged.entries}
    return not judged.complete or statuses == {"added"} or not statuses.isdisjoint(_DIFFERENT[match])


def _summary(
    verdict: Verdict, judged: Judged, fields: Sequence[FieldDiff], selection: Selection, match: Matching
) -> str:
    once = cache(outline)  # The words are tried at several lengths.
    if match == "values" and judged.complete:
        return fitted(verdict, partial(found.clauses, judged.entries, fields, outline=once))
    whole = not (selection.select or selection.exclude)
    clauses = partial(wording.clauses, judged.entries, fields, judged.casts_to_a, outline=once)
    return fitted(verdict, partial(clauses, complete=judged.complete, whole=whole))


def _opened(
    a: PathLike | Checkpoint, b: PathLike | Checkpoint, base: Base, merge_lora: bool, resources: Resources
) -> list[Checkpoint]:
    both = [each if isinstance(each, Checkpoint) else load_checkpoint(each, resources) for each in (a, b)]
    if base is None and not merge_lora:
        return both
    if not any(map(is_adapter, both)):
        raise usage("neither checkpoint is a LoRA adapter", "Leave out --base and --merge-lora", both[0].path)
    return [merged_or_itself(each, base, merge_lora, resources) if is_adapter(each) else each for each in both]


def _changed_fields(a: Checkpoint, b: Checkpoint, sides: Sequence[Side], selection: Selection) -> _Fields:
    everything, notes = selection.include == "all", []
    with_state = everything and same_layout(a, b)
    if any(side.aliases for side in sides):  # Their configs have no key in common.
        a, b = replace(a, config=None), replace(b, config=None)
        notes.append(
            Note(
                "configs_not_compared",
                "the two formats name their settings differently, so the configs are not compared",
            )
        )
    fields, saw_all = changed_fields(a, b, state=with_state)
    if everything and not with_state:
        text = "the two are laid out differently, so only their tensors, step, metrics and config are compared"
        notes.append(Note("layouts_differ", text))
    elif (
        not everything
        and not is_lone_tensor(a)
        and {"optimizer", "scheduler", "rng", "other"}.intersection(selection.roles(()))
    ):
        text = "only tensors are compared; --include all compares learning rates and the other values too"
        notes.append(Note("only_tensors", text))
    return _Fields(list(fields), [field for field in fields if everything and is_saved(field, a, b)], saw_all, notes)


def _paired(sides: tuple[Side, Side], match: Matching, limits: Limits, resources: Resources) -> list[Pair]:
    pairs = pair_tensors(*sides, resources, match, limits.elements)
    if not pairs:
        detail = f"no tensor is selected here or in {sides[1].checkpoint.path}, so there is nothing to compare"
        raise RefusedError(sides[0].checkpoint.path, "no_tensors", detail, "See what they hold with `ckpttool inspect`")
    return pairs


def _verdict(
    tensors: Sequence[TensorDiff], needs: Collection[str], allowed: Collection[str], match: Matching
) -> Verdict:
    by_chance = match == "names" and any(entry.matched_by == "value" for entry in tensors)
    if "rename" not in allowed and (by_chance or any(entry.status == "added" for entry in tensors)):
        return "different"
    return "equivalent" if needs else "close" if any(entry.status == "close" for entry in tensors) else "identical"


def _elements(side: Side) -> int:
    return sum(tensor.numel for tensor in untied(side.tensors))


def _limits(atol: float, rtol: float, max_rel_l2: float | None) -> Limits:
    for name, value in (("atol", atol), ("rtol", rtol), ("max-rel-l2", max_rel_l2 or 0)):
        if not 0 <= value < math.inf:
            raise usage(f"--{name} {value} is not a tolerance", "Give a finite number, 0 or more")
    return Limits(Tolerance(atol, rtol) if atol or rtol else None, max_rel_l2)


def _allowed(allow: Collection[str]) -> frozenset[str]:
    words = (allow,) if isinstance(allow, str) else allow
    for word in words:
        if word not in get_args(Allowance):
            raise usage(f"--allow does not take {word!r}", "Choose from rename and cast")
    return frozenset(words)


def _require_matching(match: str, save_mapping: PathLike | None, force: bool) -> None:
    if match not in get_args(Matching):
        raise usage(f"--match does not take {match!r}", "Choose names or values")
    if save_mapping is not None and match != "values":
        raise usage("--save-mapping needs --match values", "Add --match values")
    if force and save_mapping is None:
        raise usage("--force does nothing without --save-mapping", "Leave it out")


def _needs(tensors: Sequence[TensorDiff]) -> tuple[Allowance, ...]:
    needs: list[Allowance] = []
    if any(entry.matched_by in RENAMED or entry.status == "added" for entry in tensors):
        needs.append("rename")
    if any(entry.status == "cast" for entry in tensors):
        needs.append("cast")
    return tuple(needs)


def _require_checked(tensors: Sequence[TensorDiff], fields: _Fields, a: Checkpoint, b: Checkpoint) -> None:
    if unchecked := [entry for entry in tensors if entry.status == "unchecked"]:
        first = unchecked[0]
        side = b if first.a and first.a.has_data and first.a.dtype.block == 1 else a
        names = first.name + (f" and {len(unchecked) - 1:,} more have" if len(unchecked) > 1 else " has")
        detail = f"{names} no values that can be read, so the two cannot be called the same"
        raise UnreadableError(side.path, "no_data", detail, "Compare the rest with --exclude")
    if not fields.saw_all:
        detail = f"its state or that of {b.path} is too large or too deep to compare whole"
        raise UnreadableError(a.path, "limit_exceeded", detail, "Name the roles to compare with --include")


def _covered(entries: Sequence[TensorDiff]) -> tuple[int, int]:
    """The elements of A and of B that were compared, tied ones counted once."""
    counts = [entry.compared for entry in entries]
    return _counted_once([e.a for e in entries], counts), _counted_once([e.b for e in entries], counts)


def _counted_once(tensors: Sequence[Tensor | None], counts: Sequence[int]) -> int:
    tied = {tensor for group in tied_groups(filter(None, tensors)) for tensor in group}
    total, most = 0, dict[Hashable, int]()
    for tensor, count in zip(tensors, counts, strict=True):
        if tensor is not None and tensor in tied:
            most[tensor.memory] = max(most.get(tensor.memory, 0), count)
        else:
            total += count
    return total + sum(most.values())
