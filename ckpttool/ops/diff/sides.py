"""The tensors of each checkpoint that take part in a diff."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckpttool.compute.renaming import Renaming, rename_tensors
from ckpttool.compute.selection import Selection, matches, select_tensors, with_packed_weights
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Role, Tensor

_EMA: tuple[Role] = ("ema",)


@dataclass(frozen=True)
class Side:
    """Tensors that the globs leave out are kept for pairing, since a glob may fit only one side's names."""

    checkpoint: Checkpoint
    tensors: tuple[Tensor, ...]  # Renamed.
    unselected: frozenset[Tensor]
    excluded: frozenset[Tensor]
    unmatched: frozenset[str]  # The --select globs that match nothing here.
    notes: tuple[str, ...]


def choose_sides(a: Checkpoint, b: Checkpoint, selection: Selection, renaming: Renaming) -> tuple[Side, Side]:
    first, second = _side("A", a, b, selection, renaming), _side("B", b, a, selection, renaming)
    for glob in selection.select:
        if glob in first.unmatched and glob in second.unmatched:
            detail = f"--select {glob} matches no tensor here or in {b.path}"
            raise RefusedError(a.path, "no_match", detail, "See the names with `ckpttool inspect --all`")
    return first, second


def _side(label: str, checkpoint: Checkpoint, other: Checkpoint, selection: Selection, renaming: Renaming) -> Side:
    # A training checkpoint is often compared with an export of its EMA weights, or of one of its models.
    notes = []
    if selection.ema and _has(other, ema=True) and not _has(checkpoint, ema=True):
        checkpoint.require_whole(_EMA)
        selection = replace(selection, ema=False)
        notes.append(f"{label} has no EMA weights, so its model is compared")
    prefix = f"{(selection.part or '').removesuffix('.')}."
    if selection.part and not checkpoint.parts and _has(other, prefix=prefix) and not _has(checkpoint, prefix=prefix):
        notes.append(f"{label} has no part called {selection.part}, so its whole model is compared")
        selection = replace(selection, part=None)
    listed = checkpoint if "other" in selection.roles(()) else with_packed_weights(checkpoint)
    selected = select_tensors(listed, replace(selection, select=(), exclude=()))
    checkpoint.require_whole(selected.roles)
    if checkpoint.unfinished:
        notes.append(f"{label} is an unfinished save: {checkpoint.unfinished}")
    if not (selection.select or selection.exclude):
        tensors = rename_tensors(selected.tensors, renaming, checkpoint.path)
        return Side(checkpoint, tensors, frozenset(), frozenset(), frozenset(), tuple(notes))

    hits = {t: [glob for glob in selection.select if matches(t.name, glob)] for t in selected.tensors}
    unselected = {t for t in selected.tensors if selection.select and not hits[t]}
    excluded = {t for t in selected.tensors if any(matches(t.name, glob) for glob in selection.exclude)}
    wanted = [t for t in selected.tensors if t not in unselected and t not in excluded]
    renamed = dict(zip(wanted, rename_tensors(wanted, renaming, checkpoint.path), strict=True))
    taken = {(t.role, t.name) for t in renamed.values()}
    for tensor in selected.tensors:
        if tensor not in renamed:
            (spare,) = rename_tensors((tensor,), renaming, checkpoint.path)
            if (spare.role, spare.name) not in taken:
                taken.add((spare.role, spare.name))
                renamed[tensor] = spare
    return Side(
        checkpoint,
        tuple(renamed[t] for t in selected.tensors if t in renamed),
        frozenset(renamed[t] for t in unselected if t in renamed),
        frozenset(renamed[t] for t in excluded if t in renamed),
        frozenset(selection.select).difference(*hits.values()),
        tuple(notes),
    )


def _has(checkpoint: Checkpoint, *, ema: bool = False, prefix: str = "") -> bool:
    roles = ("ema",) if ema else ("model", "ema")
    return any(tensor.role in roles and tensor.name.startswith(prefix) for tensor in checkpoint.tensors)
