"""Making one log of those that a training wrote each time it was started."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ckpttool.model.history import EarlierRow, Log


def merged(starts: Sequence[Log]) -> Log:
    """`starts` is oldest first. Where a restart trained the same steps again, its rows replace the earlier ones."""
    if len(starts) == 1:
        return starts[0]
    rows: dict[float, dict[str, float]] = {}
    earlier: dict[float, tuple[EarlierRow, ...]] = {}
    periods: list[tuple[float, float]] = []
    for start in starts:
        # Two writers at once, as for training and evaluation, are no restart.
        is_beside = start.period is not None and any(start.period[0] < end for _, end in periods)
        redone = [] if is_beside else _trained_again(rows, start)
        for count in redone:
            if periods and start.period:
                earlier[count] = (
                    *earlier.get(count, ()),
                    EarlierRow(periods[0][0], start.period[0], dict(rows[count])),
                )
            if count > redone[0]:  # The first may be the checkpoint that it resumed from.
                del rows[count]
        for count, row in start.rows.items():
            rows.setdefault(count, {}).update(row)
        periods += [start.period] if start.period else []
    for start in starts:
        earlier |= {count: (*earlier.get(count, ()), *own) for count, own in start.earlier.items()}
    files = dict.fromkeys(path for start in starts for path in (*start.other_files, start.path))
    return replace(
        starts[-1],
        rows=dict(sorted(rows.items())),
        earlier=earlier,
        period=(periods[0][0], periods[-1][1]) if periods else None,
        other_files=tuple(path for path in files if path != starts[-1].path),
    )


def _trained_again(rows: dict[float, dict[str, float]], start: Log) -> list[float]:
    """The counts from the first that a start logs anew to its last. Many scripts log at 0 whenever they start."""
    repeated = [count for count, row in start.rows.items() if count > 0 and row.keys() & rows.get(count, {}).keys()]
    if not repeated:
        return []
    first, last = min(repeated), max(start.rows)
    return sorted(count for count in rows if first <= count <= last)


def as_one_training(logs: Sequence[Log]) -> Log | None:
    """The logs merged, if each goes on from the one before it. Two that begin at the beginning may be two trainings."""
    is_timed = all(log.period for log in logs)
    ordered = sorted(logs, key=lambda log: log.period[0] if is_timed and log.period else _counts(log)[0])
    return merged(ordered) if logs and all(_resumes(*pair) for pair in pairwise(ordered)) else None


def _counts(log: Log) -> list[float]:
    return sorted(count for count in log.rows if count > 0) or [0]


def _resumes(before: Log, after: Log) -> bool:
    old, new = _counts(before), _counts(after)
    if before.metrics.isdisjoint(after.metrics):
        return False
    interval = new[1] - new[0] if len(new) > 1 else old[0]
    return new[0] > old[-1] or (new[0] > old[0] and new[0] > interval + 1)
