"""What a log counts, and how far its counts are from the checkpoints', as far as the counts themselves show it.

A shift is what is added to a checkpoint's count to find its row. None means that it cannot be settled.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs.reader import renamed
from ckpttool.adapters.common.vocabulary import words
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import Log
from ckpttool.model.run import Entry

Counts = Mapping[Path, float]


@dataclass(frozen=True)
class Counters:
    """Where each checkpoint of one training stands."""

    steps: Counts
    logged_steps: Counts  # As the framework's own logs count them.
    epochs: Counts  # Only of those saved at an epoch's end.
    bare: frozenset[Path]  # `checkpoint_7.pt` does not say what it counts, so its number is among both.
    records_epochs: bool
    step_in_name: int  # How far the names are ahead of the recorded steps: 1, -1 or 0.
    epoch_in_name: int

    @classmethod
    def of(cls, entries: Sequence[Entry], summaries: Mapping[Path, Checkpoint | None]) -> Counters:
        recorded = {
            axis: [e for e in entries if (s := summaries.get(e.path)) and _records(s, axis)]
            for axis in ("step", "epoch")
        }
        with_steps = {entry.path for entry in recorded["step"]}
        bare = {e.path: e.number or 0 for e in entries if e.path not in with_steps and _has_bare_count(e)}
        steps = {entry.path: entry.step for entry in entries if entry.step is not None}
        ahead = _ahead_in_name(recorded["epoch"], "epoch")
        return cls(
            steps,
            steps | {entry.path: entry.log_step for entry in entries if entry.log_step is not None},
            bare | _epochs(entries, {entry.path for entry in recorded["epoch"]}, ahead),
            frozenset(bare),
            bool(recorded["epoch"]),
            _ahead_in_name(recorded["step"], "step"),
            ahead,
        )


def _records(summary: Checkpoint, axis: str) -> bool:
    return getattr(summary, axis) is not None and axis not in summary.named_counters


def _has_bare_count(entry: Entry) -> bool:
    is_only_count = entry.epoch is None and entry.number is not None and entry.step in (None, entry.number)
    return is_only_count and parse_name(entry.name).count is not None


def _ahead_in_name(entries: Sequence[Entry], axis: str) -> int:
    """Scripts save `epoch_{e + 1}.pt` holding `e`, or the reverse."""
    pairs = ((getattr(parse_name(entry.name), axis), getattr(entry, axis)) for entry in entries)
    gaps = {named - recorded for named, recorded in pairs if None not in (named, recorded)}
    return int(gaps.pop()) if gaps in ({1}, {-1}) else 0


def _epochs(entries: Sequence[Entry], recorded: Collection[Path], ahead: int) -> dict[Path, float]:
    saves_in_epoch = Counter((entry.series, entry.epoch) for entry in entries if entry.is_own)
    return {
        entry.path: entry.epoch - (0 if entry.path in recorded else ahead)
        for entry in entries
        if entry.epoch is not None and saves_in_epoch[entry.series, entry.epoch] <= 1
        # `recovery-9-100.pth.tar` records the epoch that it broke into.
        if {"recovery", "interrupt", "interrupted"}.isdisjoint(words(entry.path.name))
    }


def by_axis(log: Log, counters: Counters) -> list[Log]:
    """An event file may have the training loss by step and the validation loss by epoch, and says neither."""
    if log.numbering != "unlabelled":
        return [log]
    counts: dict[str, set[float]] = {}
    for count, row in log.rows.items():
        for metric in row:
            counts.setdefault(metric, set()).add(count)
    steps, epochs = set(counters.steps.values()), set(counters.epochs.values())
    axes = {metric: _axis_of(own, steps, epochs) for metric, own in counts.items()}
    parts = [
        replace(renamed(log, {m: m for m in axes if axes[m] == axis}.get), axis=axis, numbering="unchecked")
        for axis in ("step", "epoch")
    ]
    return [part for part in parts if part.rows]


def _axis_of(counts: set[float], steps: set[float], epochs: set[float]) -> str | None:
    last, is_consecutive = max(counts), len(counts) > 2 and max(counts) - min(counts) == len(counts) - 1
    if epochs and max(epochs) - 1 <= last <= max(max(epochs) + 1, 2 * max(epochs) - 1):
        by_epoch = max(sum(epoch + shift in counts for epoch in epochs) for shift in (-1, 0, 1))
        if by_epoch > len(counts & steps):
            return "epoch"
    # 0, 1, 2, ... up to far below the last step: it counts something slower, such as evaluations.
    return None if steps and is_consecutive and min(counts) <= 1 and 2 * last < max(steps) else "step"


def counts_saves(log: Log, counters: Counters) -> bool:
    """Whether `checkpoint_1`, `checkpoint_2`, ... lie beside a log of many more steps, and so are not steps."""
    numbers = sorted(counters.steps[path] for path in counters.bare if path in counters.steps)
    is_close = len(numbers) == 1 or any(after - before == 1 for before, after in pairwise(numbers))
    return bool(numbers) and is_close and max(log.rows, default=0) > 2 * numbers[-1] + 2


def cells(log: Log, counts: Counts, shift: int) -> int:
    return sum(len(log.rows.get(count + shift, ())) for count in counts.values())


def missed_by_one(log: Log, counts: Counts, shift: int) -> list[str]:
    """The metrics that no checkpoint gets, though each has them one step away."""
    steps = set(counts.values())
    got = {metric for step in steps for metric in log.rows.get(step + shift, ())}
    beside = [Counter(m for step in steps for m in log.rows.get(step + shift + gap, ())) for gap in (-1, 1)]
    return sorted({metric for found in beside for metric, hits in found.items() if hits == len(steps)} - got)


def epoch_shift(log: Log, counters: Counters, offset: int | None) -> int | None:
    """Logs and checkpoints each count from 0 or from 1. `offset` is how far the framework's checkpoints are ahead."""
    epochs = sorted(set(counters.epochs.values()))
    if not log.rows or not epochs or not all(float(each).is_integer() for each in (*epochs, *log.rows)):
        return 0
    first, last = max(min(log.rows), 0), max(log.rows)
    if ahead := counters.epoch_in_name:
        return min(0, ahead) if first == 0 else max(0, ahead) if first == 1 else None
    if offset is not None and (first == 0 or epochs[-1] == last + offset):
        return -offset
    if first > 1:
        return 0
    return _from_zero(epochs, last, counters) if first == 0 else _from_one(epochs, last, counters)


def other_epoch_shift(log: Log, counters: Counters, offset: int | None) -> int | None:
    """Once the first saves are pruned, ends that agree show little: a job may be between a save and its row."""
    epochs, first = sorted(set(counters.epochs.values())), min(log.rows, default=None)
    if not epochs or first not in (0, 1) or offset is not None or counters.epoch_in_name or _are_multiples(epochs):
        return None
    if epoch_shift(log, counters, offset) != 0 or epochs[0] == 0 or (first == 1 and epochs[-1] == len(epochs)):
        return None
    return 1 if first == 1 else -1


def _from_zero(epochs: Sequence[float], last: float, counters: Counters) -> int | None:
    if epochs[-1] == last + 1:  # They count from 1, or the last epoch is saved and not yet logged.
        if epochs[0] == 0:
            return 0 if counters.records_epochs else None
        return -1 if len(epochs) == epochs[-1] or _are_multiples(epochs) else None
    return 0 if epochs[0] == 0 or epochs[-1] == last or counters.records_epochs else None


def _from_one(epochs: Sequence[float], last: float, counters: Counters) -> int | None:
    if epochs[0] == 0:  # They count from 0, or that one is the untrained model.
        steps = (counters.steps.get(p) for p, epoch in counters.epochs.items() if epoch == 0 and p not in counters.bare)
        if (step := next(steps, None)) is not None:
            return 1 if step else 0
        return 1 if len(epochs) == epochs[-1] + 1 == last else None
    if _are_multiples(epochs) and len(epochs) > 2:
        return 0
    # A prune takes epoch 0 first. What is left of a count from 0 ends one early, or lies just before round numbers.
    is_even = len(epochs) > 2 and len({after - before for before, after in pairwise(epochs)}) == 1
    return None if epochs[-1] == last - 1 or (is_even and _are_multiples([each + 1 for each in epochs])) else 0


def _are_multiples(epochs: Sequence[float]) -> bool:
    """As of a save every five epochs."""
    period = math.gcd(*map(int, epochs))
    return len(epochs) > 1 and period > 1 and epochs[-1] - epochs[0] == period * (len(epochs) - 1)
