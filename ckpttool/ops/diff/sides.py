"""The tensors of each checkpoint that take part in a diff."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.compute.renaming import Renaming, rename_tensors
from ckpttool.compute.selection import Selection, matches, select_tensors, with_packed_weights
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.tensor import MODEL, Role, Tensor
from ckpttool.ops.diff.conventions import View, comparable_views

_EMA: tuple[Role] = ("ema",)
_WEIGHTS = ("model", "ema")


@dataclass(frozen=True)
class Side:
    """Tensors that the globs leave out are kept for pairing, since a glob may fit only one side's names."""

    checkpoint: Checkpoint
    tensors: tuple[Tensor, ...]  # Renamed.
    unselected: frozenset[Tensor] = frozenset()
    excluded: frozenset[Tensor] = frozenset()
    unmatched: frozenset[str] = frozenset()  # The --select globs that match nothing here.
    notes: tuple[Note, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)  # What the other side's convention calls its tensors.
    other_roles: tuple[Tensor, ...] = ()  # What --include or --ema leaves out.
    former_names: Mapping[str, str] = field(default_factory=dict)  # Of its weights, before the renaming.


def choose_sides(a: Checkpoint, b: Checkpoint, selection: Selection, renaming: Renaming) -> tuple[Side, Side]:
    for each in (a, b):
        if each.quantization.errors:  # A lost shard is the cause, where the scales in it would only be missed.
            each.require_whole(MODEL)
    view_a, view_b = comparable_views(a, b)
    first, second = _side("A", view_a, b, selection, renaming), _side("B", view_b, a, selection, renaming)
    for glob in selection.select:
        if glob in first.unmatched and glob in second.unmatched:
            detail = f"--select {glob} matches no tensor here or in {b.path}"
            raise RefusedError(a.path, "no_match", detail, "See the names with `ckpttool inspect --all`")
    return first, second


def _side(label: str, view: View, other: Checkpoint, selection: Selection, renaming: Renaming) -> Side:
    checkpoint = view.checkpoint
    selection, notes = _applicable(label, checkpoint, other, selection)
    listed = checkpoint if "other" in selection.roles(()) else with_packed_weights(checkpoint)
    selected = select_tensors(listed, replace(selection, select=(), exclude=()))
    checkpoint.require_whole(selected.roles)
    if checkpoint.unfinished:
        notes.append(Note("unfinished_save", f"{label} is an unfinished save: {checkpoint.unfinished}"))
    if selection.select or selection.exclude:
        side = _with_globs(checkpoint, selected.tensors, selection, renaming)
    else:
        side = Side(checkpoint, rename_tensors(selected.tensors, renaming, checkpoint.path))
    aliases = {renaming.apply(name): renaming.apply(alias) for name, alias in view.aliases.items()}
    return replace(
        side,
        notes=(*view.notes, *notes),
        aliases=aliases,
        other_roles=tuple(tensor for tensor, reason in selected.omitted if reason in ("include", "ema")),
        former_names={renaming.apply(t.name): t.name for t in selected.tensors if renaming and t.role in _WEIGHTS},
    )


def _applicable(
    label: str, checkpoint: Checkpoint, other: Checkpoint, selection: Selection
) -> tuple[Selection, list[Note]]:
    """A training checkpoint is often compared with an export of its EMA weights, or of one of its models."""
    notes = []
    if selection.ema and _has(other, ema=True) and not _has(checkpoint, ema=True):
        checkpoint.require_whole(_EMA)
        selection = replace(selection, ema=False)
        notes.append(Note("no_ema", f"{label} has no EMA weights, so its model is compared"))
    prefix = f"{(selection.part or '').removesuffix('.')}."
    if selection.part and not checkpoint.parts and _has(other, prefix=prefix) and not _has(checkpoint, prefix=prefix):
        text = f"{label} has no part called {selection.part}, so its whole model is compared"
        notes.append(Note("no_such_part", text))
        selection = replace(selection, part=None)
    return selection, notes


def _with_globs(checkpoint: Checkpoint, tensors: Sequence[Tensor], selection: Selection, renaming: Renaming) -> Side:
    unmatched = frozenset(glob for glob in selection.select if not any(matches(t.name, glob) for t in tensors))
    unselected = {t for t in tensors if selection.select and not any(matches(t.name, g) for g in selection.select)}
    excluded = {t for t in tensors if any(matches(t.name, glob) for glob in selection.exclude)}
    if not renaming:
        return Side(checkpoint, tuple(tensors), frozenset(unselected), frozenset(excluded), unmatched)
    renamed = _renamed(tensors, unselected | excluded, renaming, checkpoint.path)
    return Side(
        checkpoint,
        tuple(renamed[t] for t in tensors if t in renamed),
        frozenset(renamed[t] for t in unselected if t in renamed),
        frozenset(renamed[t] for t in excluded if t in renamed),
        unmatched,
    )


def _renamed(tensors: Sequence[Tensor], unwanted: set[Tensor], renaming: Renaming, path: Path) -> dict[Tensor, Tensor]:
    """An unwanted tensor whose new name is taken is dropped, where a wanted one would be an error."""
    wanted = [tensor for tensor in tensors if tensor not in unwanted]
    renamed = dict(zip(wanted, rename_tensors(wanted, renaming, path), strict=True))
    taken = {(t.role, t.name) for t in renamed.values()}
    for tensor in filter(unwanted.__contains__, tensors):
        (spare,) = rename_tensors((tensor,), renaming, path)
        if (spare.role, spare.name) not in taken:
            taken.add((spare.role, spare.name))
            renamed[tensor] = spare
    return renamed


def _has(checkpoint: Checkpoint, *, ema: bool = False, prefix: str = "") -> bool:
    roles = _EMA if ema else _WEIGHTS
    return any(tensor.role in roles and tensor.name.startswith(prefix) for tensor in checkpoint.tensors)
