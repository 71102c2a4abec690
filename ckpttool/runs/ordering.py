"""Oldest first: by recorded step or epoch, else by the number in the name, and never as text."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.model.run import Entry

_Axis = tuple[str, ...]
_AXES: tuple[_Axis, ...] = (("epoch", "step"), ("step",), ("epoch",), ("number",))
# A save this much later than the one with the highest step means that another training used the folder.
REUSE_SECONDS = 600
CLOCK_JITTER_SECONDS = 2


def _along(entry: Entry, axis: _Axis) -> tuple[Any, ...]:
    return tuple(getattr(entry, name) for name in axis)


def _sorted(entries: Sequence[Entry], axis: _Axis) -> list[Entry]:
    return sorted(entries, key=lambda e: (*_along(e, axis), e.number or 0, e.resumable, e.modified, e.name))


def _axis_for(entries: Sequence[Entry]) -> _Axis | None:
    axis = next((axis for axis in _AXES if all(None not in _along(entry, axis) for entry in entries)), None)
    if axis == ("epoch", "step"):
        # A step may restart with each epoch, or an epoch when training resumes. The clock tells which, or the names.
        by_step = _sorted(entries, ("step",))
        if all(a.modified < b.modified and a.step != b.step for a, b in pairwise(by_step)):
            return ("step",)
        if any(map(_epoch_restarts, _by_series(entries))):
            return ("step",)
    return axis


def _epoch_restarts(series: Sequence[Entry]) -> bool:
    """Whether the epoch falls among saves that are named by step alone, and the clock does not side with it."""
    by_epoch = list(pairwise(_sorted(series, ("epoch", "step"))))
    if all((a.step or 0) <= (b.step or 0) for a, b in by_epoch) or all(a.modified < b.modified for a, b in by_epoch):
        return False
    names_epoch = "{epoch" in series[0].series or parse_name(series[0].name).epoch is not None
    return not names_epoch and len({entry.step for entry in series if entry.step == entry.number}) == len(series)


def _by_series(entries: Sequence[Entry]) -> list[list[Entry]]:
    series: dict[str, list[Entry]] = {}
    for entry in entries:
        series.setdefault(entry.series, []).append(entry)
    return list(series.values())


def in_order(entries: Sequence[Entry]) -> list[Entry]:
    """The whole numbered checkpoints set the order, and the others, of which less is known, are fitted in."""
    backbone = [entry for entry in entries if entry.kind == "numbered" and entry.status == "complete"]
    others = [entry for entry in entries if entry.kind != "numbered" or entry.status != "complete"]
    axis = _axis_for(backbone)
    if axis is not None:
        ordered = _sorted(backbone, axis)
    else:  # Series that count different things.
        lines = [_sorted(members, _axis_for(members) or ()) for members in _by_series(backbone)]
        ordered = list(heapq.merge(*lines, key=lambda entry: entry.modified))
    return _with_others_fitted_in(ordered, others, (axis, *_AXES) if backbone and axis else _AXES)


def _with_others_fitted_in(backbone: Sequence[Entry], others: Sequence[Entry], axes: Sequence[_Axis]) -> list[Entry]:
    """Each goes just after the last save that it follows."""
    line = _Backbone(backbone, axes)
    placed: list[tuple[int, Entry]] = []  # In order, each with the number of the backbone's saves before it.
    for entry in sorted(
        others, key=lambda e: (e.kind == "last", e.kind == "final", e.position or 0, e.modified, e.name)
    ):
        count, index = line.count_before(entry), len(placed)
        while index and placed[index - 1][0] >= count:
            if _follows(entry, placed[index - 1][1], axes):
                count = placed[index - 1][0]
                break
            index -= 1
        placed.insert(index, (count, entry))
    return [entry for _, entry in heapq.merge(placed, enumerate(backbone), key=lambda pair: pair[0])]


class _Backbone:
    """Finds a place among the numbered saves by halving, as thousands of best files may each need one."""

    def __init__(self, saves: Sequence[Entry], axes: Sequence[_Axis]) -> None:
        self._saves, self._axes = saves, axes
        self._places = {save.path: index for index, save in enumerate(saves)}
        self._count_alike = len({(e.step is None, e.epoch is None, e.number is None) for e in saves}) == 1
        self._least: dict[_Axis, list[tuple[Any, ...]]] = {}  # By axis: the least value from each save on.

    def count_before(self, entry: Entry) -> int:
        count = self._most_before(entry) if self._count_alike and entry.kind != "final" else len(self._saves)
        while count and not _follows(entry, self._saves[count - 1], self._axes):
            count -= 1
        return count

    def _most_before(self, entry: Entry) -> int:
        axis = _shared_axis(entry, self._saves[0], self._axes) or ("modified",)
        if axis not in self._least:
            self._least[axis] = list(accumulate((_along(e, axis) for e in reversed(self._saves)), min))[::-1]
        original = self._places.get(entry.copy_of or entry.path, -1)
        return max(bisect_right(self._least[axis], _along(entry, axis)), original + 1)


def _shared_axis(entry: Entry, other: Entry, axes: Sequence[_Axis]) -> _Axis | None:
    return next((axis for axis in axes if None not in _along(entry, axis) + _along(other, axis)), None)


def _follows(entry: Entry, other: Entry, axes: Sequence[_Axis]) -> bool:
    if entry.kind == "final":
        return True
    if other.kind == "final" or (other.position is None and entry.position is not None):
        return False
    if other.path == entry.copy_of:
        return True
    shared = _shared_axis(entry, other, axes)
    if shared == ("epoch",) and entry.kind == "best" and other.epoch == entry.epoch and entry.copy_of is None:
        shared = None  # It may be from any point of that epoch.
    if shared is not None:
        return _along(other, shared) <= _along(entry, shared)
    is_last_after_best = (entry.kind, other.kind) == ("last", "best")  # Whichever was written later.
    return is_last_after_best or (entry.copy_of is None and other.modified <= entry.modified)


def written_later(entries: Sequence[Entry]) -> list[Entry]:
    """Of whole checkpoints in order, those that were written after the last: well after it, or as a restart writes.

    A restart writes over the first saves, one after another, and has not yet reached the later ones.
    """
    end = entries[-1].modified
    later = [entry for entry in entries if entry.modified > end + CLOCK_JITTER_SECONDS]
    is_restart = later == list(entries[: len(later)]) and all(a.modified < b.modified for a, b in pairwise(later))
    return later if is_restart else [entry for entry in later if entry.modified > end + REUSE_SECONDS]
