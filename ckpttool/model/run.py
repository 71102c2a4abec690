"""The checkpoints under a folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, Log

Status = Literal["complete", "incomplete", "damaged"]
# numbered: one of a series, which retention rules apply to. best, last: so named. final: the model at a run's top.
# unnumbered: a checkpoint whose name does not say where it stands, such as fold_3.pt.
Kind = Literal["numbered", "best", "last", "final", "unnumbered"]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One checkpoint of a run: what is known of it without reading its values."""

    path: Path
    run: Path
    kind: Kind = "numbered"
    series: str = ""  # The name with its numbers left out, such as "epoch_N.pt".
    status: Status = "complete"
    format: str | None = None
    step: int | float | None = None
    epoch: int | float | None = None
    number: int | float | None = None  # From the name, in whatever unit it counts.
    metrics: Mapping[str, float] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # In the order in which they are deleted.
    bytes: int = 0
    modified: float = 0.0  # When its newest file was written, in seconds since 1970.
    is_folder: bool = False
    resumable: bool = False
    has_weights: bool = True  # The model's files are whole, whatever else is wrong.
    why: str | None = None  # What is wrong, unless it is complete.
    error: CheckpointError | None = None
    copy_of: Path | None = None  # For a best or last file, a link or a final model: the checkpoint that it repeats.


@dataclass(frozen=True)
class Run:
    path: Path
    entries: tuple[Entry, ...]  # Oldest first.
    logs: tuple[Log, ...] = ()
    goals: tuple[Goal, ...] = ()
    recorded_best: Mapping[Path, str] = field(default_factory=dict)  # To the metric that it is best by, or "".
    notes: tuple[str, ...] = ()
