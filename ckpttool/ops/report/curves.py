"""A run's metrics as curves, with its checkpoints placed on them."""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from ckpttool.model.history import Axis
from ckpttool.model.run import Entry, Run
from ckpttool.ops.report.html.content import Curve, Point
from ckpttool.runs import ranking

_AXES: tuple[Axis, ...] = ("step", "epoch")
_Counter = Literal["step", "epoch", "number"]


def metric_names(run: Run, first: str | None) -> list[str]:
    """Every metric that is scored or logged, the most telling first."""
    logged = (name for log in run.logs for row in log.rows.values() for name in row)
    return sorted(dict.fromkeys([*ranking.main_metrics([run]), *logged]), key=lambda name: name != first)


def curve_of(run: Run, metric: str, best: Entry | None, broken: Collection[Path]) -> Curve | None:
    """None if no score has a step or an epoch."""
    entries = [entry for entry in run.entries if entry.is_own or entry.path in broken or entry is best]
    logged = {axis: _logged(run, metric, axis) for axis in _AXES}

    def count(entry: Entry, axis: _Counter) -> float | None:
        value: float | None = getattr(entry, axis)
        return value if value is not None and abs(value) < 1e100 else None

    def scores(axis: _Counter) -> dict[float, float]:
        own = {x: e.metrics[metric] for e in entries if metric in e.metrics and (x := count(e, axis)) is not None}
        return own if axis == "number" else logged[axis] | own

    def merit(axis: _Counter) -> tuple[bool, int, int]:
        """The axis that tells the most checkpoints apart: a broken one may have only what its name says."""
        return bool(scores(axis)), len({count(entry, axis) for entry in entries} - {None}), len(scores(axis))

    counters: tuple[_Counter, ...] = (*_AXES, "number")
    axis = max(counters, key=merit)
    if not (line := sorted(scores(axis).items())):
        return None

    def points(some: list[Entry]) -> list[Point]:
        return [(x, each.metrics.get(metric, math.nan)) for each in some if (x := count(each, axis)) is not None]

    finite = [y for _, y in line if math.isfinite(y)]
    parts = [f"last {line[-1][1]:.4g}", *([f"min {min(finite):.4g}", f"max {max(finite):.4g}"] if finite else [])]
    if unplaced := sum(count(entry, axis) is None for entry in entries):
        parts.append(f"{unplaced:,} of {len(entries):,} checkpoints not marked, having no {axis}")
    return Curve(
        metric,
        ", ".join(parts),
        "checkpoint" if axis == "number" else axis,
        line,
        points([entry for entry in entries if entry.path not in broken]),
        points([best] if best else []),
        points([entry for entry in entries if entry.path in broken]),
    )


def _logged(run: Run, metric: str, axis: Axis) -> dict[float, float]:
    """Where logs overlap, the most trusted one wins."""
    logs = [log for log in reversed(run.logs) if log.axis == axis]
    return {x: row[metric] for log in logs for x, row in log.rows.items() if metric in row and abs(x) < 1e100}
