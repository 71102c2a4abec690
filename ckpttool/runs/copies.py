"""Telling which checkpoint a link, a best or last file, or a final model repeats."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.limits import MIB
from ckpttool.model.run import Entry
from ckpttool.model.tensor import Tensor
from ckpttool.runs.examine import Candidate
from ckpttool.storage.files import is_link, real_path

# Listing must stay quick, so a larger model is compared at the start, middle and end of every tensor.
_COMPARED_WHOLE_BYTES = 32 * MIB
_SAMPLE_ELEMENTS = 1024
_GLANCED_TENSORS = 4
_AXES = ("step", "epoch")


def with_copies_marked(candidates: Sequence[Candidate], max_memory: int) -> list[Candidate]:
    marked = {each.entry.path: each for each in candidates}
    plain = [each.entry for each in candidates if not is_link(each.entry.path)]
    by_path = {real_path(entry.path): entry for entry in plain}
    originals = _Originals([e for e in plain if e.kind == "numbered" and e.status == "complete"], max_memory)
    # A best file that repeats only the last one is its copy, and not the other way round.
    for candidate in sorted(candidates, key=lambda each: each.entry.kind != "last"):
        entry = candidate.entry
        original = by_path.get(real_path(entry.path)) if is_link(entry.path) else None
        is_special = entry.kind in ("best", "last", "final") and entry.status == "complete"
        if original is None and is_special:
            original = originals.repeated_by(entry)
        if original is not None:
            marked[entry.path] = _as_copy(candidate, marked[original.path].entry)
        elif is_special and entry.kind != "final":
            marked[entry.path] = candidate.having(series=originals.series_for(entry))
            if entry.kind == "last":
                originals.add(marked[entry.path].entry)
    return list(marked.values())


def _as_copy(candidate: Candidate, source: Entry) -> Candidate:
    entry = candidate.entry
    return candidate.having(
        copy_of=source.path,
        step=source.step if entry.step is None else entry.step,
        epoch=source.epoch if entry.epoch is None else entry.epoch,
        number=source.number,
        series=source.series,
    )


class _Originals:
    """The saves that another file may repeat. Each is glanced at once at most, however many files are asked about."""

    def __init__(self, entries: Sequence[Entry], max_memory: int) -> None:
        self._max_memory = max_memory
        self._ranks: dict[Path, int] = {}  # The likeliest first.
        self._by_count: dict[tuple[str, float | None], list[Entry]] = {}
        self._series: dict[tuple[object, ...], set[str]] = {}  # By what their saves are, and what they count.
        self._folders: set[Path] = set()
        self._glances: dict[Path, int] = {}
        self._searches: dict[tuple[object, ...], tuple[Iterator[Entry], dict[int, list[Entry]]]] = {}
        for entry in sorted(entries, key=lambda entry: (entry.resumable, entry.position or 0), reverse=True):
            self.add(entry)

    def add(self, entry: Entry) -> None:
        self._ranks[entry.path] = len(self._ranks)
        self._folders.add(entry.path.parent)
        self._searches.clear()
        for axis in _AXES:
            self._by_count.setdefault((axis, getattr(entry.contents, axis)), []).append(entry)
            if getattr(entry, axis) is not None:
                self._series.setdefault((*_kind(entry), axis), set()).add(entry.series)
        self._by_count.setdefault(("any", None), []).append(entry)

    def series_for(self, entry: Entry) -> str:
        """A best or last file of its own takes its place among the saves that it could stand in for."""
        axes = [axis for axis in _AXES if getattr(entry.contents, axis) is not None]
        kin = {series for axis in axes for series in self._series.get((*_kind(entry), axis), ())}
        # One in a subfolder fills no slot of the series, lest it be another training's.
        return kin.pop() if len(kin) == 1 and entry.path.parent in self._folders else entry.name

    def repeated_by(self, entry: Entry) -> Entry | None:
        with suppress(CheckpointError):  # Rotated away or rewritten by a live job.
            return next((e for e in self._alike(entry) if _same(self._weights(entry), self._weights(e))), None)
        return None

    def _alike(self, entry: Entry) -> Iterator[Entry]:
        """Those that look the same at a glance. Files that record the same counts go on with one search."""
        ours = entry.contents
        key = ours.structure, entry.resumable, ours.step, ours.epoch
        unseen, seen = self._searches.setdefault(key, (self._possible(entry), {}))
        yield from seen.get(self._glance(entry), ()) if seen else ()
        for other in unseen:
            seen.setdefault(self._glance(other), []).append(other)
            if self._glance(other) == self._glance(entry):
                yield other

    def _possible(self, entry: Entry) -> Iterator[Entry]:
        ours = entry.contents
        axis = next((axis for axis in _AXES if getattr(ours, axis) is not None), "any")
        pools = (self._by_count.get((axis, count), ()) for count in {getattr(ours, axis, None), None})
        for other in heapq.merge(*pools, key=lambda each: self._ranks[each.path]):
            theirs = other.contents
            # A copy that can be resumed from, of a save that cannot, must count by itself.
            if theirs.structure == ours.structure and (other.resumable or not entry.resumable):
                pairs = ((ours.step, theirs.step), (ours.epoch, theirs.epoch))
                if all(a is None or b is None or a == b for a, b in pairs):
                    yield other

    def _glance(self, entry: Entry) -> int:
        if entry.path not in self._glances:
            last = [tensor for tensor in self._weights(entry).values() if tensor.has_data][-_GLANCED_TENSORS:]
            self._glances[entry.path] = hash(frozenset(t.read(0, min(t.numel, _SAMPLE_ELEMENTS)) for t in last))
        return self._glances[entry.path]

    def _weights(self, entry: Entry) -> dict[str, Tensor]:
        """By sorted name, since two formats may store one model in different orders."""
        return dict(sorted(read_checkpoint(Probe(entry.path, self._max_memory)).by_role("model").items()))


def _kind(entry: Entry) -> tuple[object, ...]:
    return entry.contents.structure, entry.was_resumable, entry.format


def _same(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> bool:
    whole = sum(tensor.nbytes for tensor in ours.values()) <= _COMPARED_WHOLE_BYTES
    for name in reversed(ours):
        a, b = ours[name], theirs.get(name)
        if b is None or (a.dtype, a.shape) != (b.dtype, b.shape) or not a.has_data or not b.has_data:
            return False
        count = a.numel if whole else min(a.numel, _SAMPLE_ELEMENTS)
        if any(a.read(at, at + count) != b.read(at, at + count) for at in {0, (a.numel - count) // 2, a.numel - count}):
            return False
    return bool(ours)
