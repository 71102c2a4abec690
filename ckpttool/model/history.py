"""What a run wrote down beside its checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

Mode = Literal["min", "max"]
Axis = Literal["step", "epoch"]
Row = Mapping[str, float]
# aligned: it counts as the checkpoints do. unchecked: it may be one off.
# unlabelled: it does not even say whether it counts steps or epochs, as in an event file.
Numbering = Literal["aligned", "unchecked", "unlabelled"]
# How sure it is that a log is this run's. certain: its framework says so. likely: it has a usual name and place.
# possible: it was found by what it holds. doubtful: another run or log has as good a claim.
# next_door: it lies in a folder that is named after another experiment, so nothing is said of it unless it is used.
Standing = Literal["certain", "likely", "possible", "doubtful", "next_door"]
STANDINGS: tuple[Standing, ...] = ("certain", "likely", "possible", "doubtful", "next_door")


class EarlierRow(NamedTuple):
    """A row that a restart logged again. It is still the row of a checkpoint saved between these times."""

    since: float
    until: float
    row: Row


@dataclass(frozen=True)
class Log:
    """Scores by step or epoch. Unless it says otherwise, it is the run's own and counts as the checkpoints do."""

    path: Path
    axis: Axis
    rows: Mapping[float, Row]
    numbering: Numbering = "aligned"
    standing: Standing = "certain"
    by_name: Mapping[str, Row] = field(default_factory=dict, repr=False)  # Rows that name their checkpoint.
    period: tuple[float, float] | None = field(default=None, repr=False)  # The times of its first and last rows.
    earlier: Mapping[float, tuple[EarlierRow, ...]] = field(default_factory=dict, repr=False)
    other_files: tuple[Path, ...] = field(default=(), repr=False)  # Those of earlier starts.

    @property
    def metrics(self) -> set[str]:
        return set(chain.from_iterable(chain(self.rows.values(), self.by_name.values())))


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
    # How far the framework's checkpoints count ahead of its logs. It is applied to logs that are not yet aligned.
    offsets: Mapping[Axis, int] = field(default_factory=dict)
