"""What a run wrote down beside its checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Mode = Literal["min", "max"]
Axis = Literal["step", "epoch"]


@dataclass(frozen=True)
class Log:
    """Scores by step or epoch, numbered as the checkpoints are: the adapter has applied its framework's offset."""

    path: Path
    axis: Axis
    rows: Mapping[float, Mapping[str, float]]


@dataclass(frozen=True)
class Goal:
    """A metric that the run watched, and the checkpoint that it recorded as best. Any part may be unknown."""

    metric: str | None = None
    mode: Mode | None = None
    best: str | None = None  # A path as it was at the time: it is matched by its last parts.


@dataclass(frozen=True)
class History:
    logs: tuple[Log, ...] = ()  # The most trusted first.
    goals: tuple[Goal, ...] = ()  # The main one first.
    notes: tuple[str, ...] = ()  # Such as why a log could not be read.
    spare: tuple[Log, ...] = ()  # Those that may be the run's. One is used only if the user names it.
