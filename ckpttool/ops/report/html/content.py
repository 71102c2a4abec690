"""What a page shows. Every string is plain text: the page escapes it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

Tone = Literal["plain", "good", "warn", "bad"]
# What a heat map's cell shows.
Mark = Literal["nonfinite", "structure", "unchecked", "moved", "from_zero", "differs", "same"]
Point = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Number:
    text: str
    value: float  # What it sorts by.


@dataclass(frozen=True, slots=True)
class TableRow:
    cells: Sequence[str | Number | None]
    status: str = ""  # What the table's menu filters by.
    tone: Tone = "plain"
    group: int | None = None  # The heat map cell that it is counted in.


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"
    header: Sequence[str]
    rows: Sequence[TableRow]


@dataclass(frozen=True, slots=True)
class Heat:
    mark: Mark
    text: str  # Shown on pointing at it.
    share: float = 0.0  # The relative change, if it has moved.
    group: int | None = None
    word: str = ""  # Takes the place of the mark's sign where there is room.


@dataclass(frozen=True)
class Grid:
    title: str
    columns: Sequence[str]
    rows: Mapping[str, Sequence[Heat | None]]


@dataclass(frozen=True)
class HeatMap:
    """Grids that share one colour scale."""

    kind: ClassVar[str] = "heat_map"
    grids: Sequence[Grid]


@dataclass(frozen=True)
class Curve:
    title: str
    caption: str
    axis: Literal["step", "epoch", "checkpoint"]
    line: Sequence[Point]
    # Each kind of checkpoint, with NaN for the height of one that has no score.
    saved: Sequence[Point]
    best: Sequence[Point]
    broken: Sequence[Point]


@dataclass(frozen=True)
class Curves:
    kind: ClassVar[str] = "curves"
    figures: Sequence[Curve]

    @property
    def marks(self) -> set[str]:
        """The kinds of mark that any curve has, for the legend."""
        marks = set()
        for curve in self.figures:
            marks |= {"saved" if math.isfinite(y) else "unscored" for _, y in curve.saved}
            marks |= {"nonfinite" for _, y in curve.line if not math.isfinite(y)}
            marks |= {name for name, points in (("best", curve.best), ("broken", curve.broken)) if points}
        return marks


@dataclass(frozen=True)
class Histogram:
    title: str
    caption: str
    low: float
    high: float
    before: Sequence[int]  # Counts in equal bins from low to high.
    after: Sequence[int]
    reach: float
    gaps: Sequence[int]  # Counts of after - before, in equal bins from -reach to reach. Empty if it has no bound.


@dataclass(frozen=True)
class Histograms:
    kind: ClassVar[str] = "histograms"
    figures: Sequence[Histogram]


@dataclass(frozen=True)
class DiskUse:
    kind: ClassVar[str] = "disk_use"
    bytes: Mapping[str, int]


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    body: Table | HeatMap | Curves | Histograms | DiskUse | None = None


@dataclass(frozen=True)
class Chapter:
    """An answer, and the evidence for it."""

    subject: str
    verdict: str
    tone: Tone
    summary: str
    facts: Sequence[tuple[str, str]]
    sections: Sequence[Section]
