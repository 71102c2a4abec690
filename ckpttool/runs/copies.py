"""Telling which checkpoint a link, a best or last file, or a final model repeats."""

from __future__ import annotations

from collections.abc import Sequence

from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.limits import MIB
from ckpttool.model.tensor import Tensor
from ckpttool.runs.examine import Candidate
from ckpttool.storage.files import real_path

# Listing must stay quick, so a larger model is compared at the start, middle and end of every tensor.
_COMPARED_WHOLE_BYTES = 32 * MIB
_SAMPLE_ELEMENTS = 1024


def mark_copies(candidates: Sequence[Candidate], max_memory: int) -> None:
    by_path = {real_path(each.entry.path): each for each in candidates if not each.entry.path.is_symlink()}
    originals = [each for each in candidates if each.entry.kind == "numbered" and each.entry.status == "complete"]
    originals = [each for each in originals if not each.entry.path.is_symlink()]
    originals.sort(key=lambda each: (each.entry.resumable, each.entry.position or 0), reverse=True)
    # A best file that repeats only the last one is its copy, and not the other way round.
    for candidate in sorted(candidates, key=lambda each: each.entry.kind != "last"):
        entry = candidate.entry
        original = by_path.get(real_path(entry.path)) if entry.path.is_symlink() else None
        if original is None and entry.kind in ("best", "last", "final") and entry.status == "complete":
            original = _original_of(candidate, originals, max_memory)
            if original is None and entry.kind != "final":
                _join_series(candidate, originals)
                if entry.kind == "last":
                    originals.append(candidate)
        if original is not None:
            source = original.entry
            step, epoch = (
                source.step if entry.step is None else entry.step,
                source.epoch if entry.epoch is None else entry.epoch,
            )
            candidate.update(copy_of=source.path, step=step, epoch=epoch, number=source.number, series=source.series)


def _join_series(candidate: Candidate, originals: Sequence[Candidate]) -> None:
    """A best or last file of its own takes its place among the saves that it could stand in for."""
    entry = candidate.entry
    kin = {
        other.entry.series
        for other in originals
        if (other.structure, other.entry.resumable, other.entry.format)
        == (candidate.structure, entry.resumable, entry.format)
        and any(
            candidate.recorded(name) is not None and getattr(other.entry, name) is not None
            for name in ("step", "epoch")
        )
    }
    # One in a subfolder fills no slot of the series, lest it be another training's.
    is_apart = entry.path.parent != entry.run
    candidate.update(series=kin.pop() if len(kin) == 1 and not is_apart else entry.name)


def _original_of(candidate: Candidate, originals: Sequence[Candidate], max_memory: int) -> Candidate | None:
    def agrees(other: Candidate) -> bool:
        pairs = [(candidate.recorded(name), other.recorded(name)) for name in ("step", "epoch")]
        return other.structure == candidate.structure and all(a is None or b is None or a == b for a, b in pairs)

    possible = list(filter(agrees, originals))
    if candidate.entry.resumable:  # Else the only resumable copy of these weights would not count.
        possible = [other for other in possible if other.entry.resumable]
    try:
        weights = _weights(candidate, max_memory) if possible else {}
        return next((other for other in possible if _same(weights, _weights(other, max_memory))), None)
    except CheckpointError:  # Rotated away or rewritten by a live job.
        return None


def _weights(candidate: Candidate, max_memory: int) -> dict[str, Tensor]:
    return read_checkpoint(Probe(candidate.entry.path, max_memory)).by_role("model")


def _same(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> bool:
    whole = sum(tensor.nbytes for tensor in ours.values()) <= _COMPARED_WHOLE_BYTES
    for name in reversed(ours):  # The last layers are the likeliest to have been trained.
        a, b = ours[name], theirs.get(name)
        if b is None or (a.dtype, a.shape) != (b.dtype, b.shape) or not a.has_data or not b.has_data:
            return False
        count = a.numel if whole else min(a.numel, _SAMPLE_ELEMENTS)
        if any(a.read(at, at + count) != b.read(at, at + count) for at in {0, (a.numel - count) // 2, a.numel - count}):
            return False
    return bool(ours)
