"""The checkpoints under a folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from ckpttool.model.errors import CheckpointError, UnreadableError
from ckpttool.model.history import Goal, Log
from ckpttool.model.notes import Note
from ckpttool.model.stripped import Stripped

Status = Literal["complete", "incomplete", "damaged"]
# numbered: one of a series, which retention rules apply to. best, last: so named. final: the model at a run's top.
# unnumbered: a checkpoint whose name does not say where it stands, such as fold_3.pt.
Kind = Literal["numbered", "best", "last", "final", "unnumbered"]
# state: an optimizer's or the like. network: a second model, such as a discriminator. piece: another rank's share.
Part = Literal["state", "ema", "network", "piece"]


@dataclass(frozen=True, slots=True)
class Stamp:
    """A file as it was when it was listed. Of a link, it is the link itself."""

    path: Path
    size: int
    modified_ns: int
    inode: tuple[int, int] = (0, 0)  # With its device.
    links: int = 1


@dataclass(frozen=True, slots=True)
class Naming:
    """What a save's name says of its place in its series."""

    # Who says that the name counts saves: the user's pattern, a framework's layout, a word such as "epoch", a word
    # such as "checkpoint" or a framework's custom, or nobody.
    basis: Literal["pattern", "layout", "unit", "hint", "none"] = "none"
    step: int | float | None = None
    epoch: int | float | None = None
    count: int | float | None = None  # In a unit that is not said.
    pattern: str = ""  # The --pattern that would declare its series.


@dataclass(frozen=True, slots=True)
class Contents:
    """What a save's headers show of the training that wrote it."""

    structure: int | None = None  # The same where the models have the same names and shapes.
    weight_count: int = 0
    is_model: bool = False  # As opposed to tensors that may be data.
    step: int | float | None = None  # As recorded inside, and never from the name.
    epoch: int | float | None = None
    updates: float | None = None  # The optimizer's own count, where neither a step nor the name says more.
    settings: Mapping[str, object] = field(default_factory=dict)  # Those that define a training, such as its seed.
    weight_files: tuple[Path, ...] = ()
    other_files: tuple[Path, ...] = ()  # In its folders, and not its framework's.


@dataclass(frozen=True, slots=True)
class Companion:
    """A file or folder that was saved with a leading one."""

    path: Path
    part: Part


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One save of a run: what is known of it without reading its values."""

    path: Path
    run: Path
    kind: Kind = "numbered"
    series: str = ""  # The name with its numbers left out, such as "epoch_N.pt".
    status: Status = "complete"
    format: str | None = None
    step: int | float | None = None
    epoch: int | float | None = None
    number: int | float | None = None  # From the name, in whatever unit it counts.
    log_step: int | float | None = field(default=None, repr=False)  # As in `Checkpoint`.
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
    stamps: tuple[Stamp, ...] = field(default=(), repr=False)  # One for each file.
    folders: tuple[Path, ...] = field(default=(), repr=False)  # Those that go with it, whatever they hold.
    companions: tuple[Companion, ...] = field(default=(), repr=False)
    # The first whole save of its series and the one just before it, which show what is new in this one.
    earlier: tuple[Entry, ...] = field(default=(), repr=False, compare=False)
    # Its scores if the log's epochs are one off the names', where that cannot be ruled out.
    shifted_metrics: Mapping[str, float] = field(default_factory=dict, repr=False)
    naming: Naming = field(default_factory=Naming, repr=False)
    contents: Contents = field(default_factory=Contents, repr=False)
    stripped: Stripped | None = field(default=None, repr=False)

    @cached_property
    def name(self) -> str:
        return self.path.relative_to(self.run).as_posix()

    @property
    def position(self) -> int | float | None:
        """Its step, or failing that whatever else counts it."""
        if self.step is None and self.epoch is not None and self.number is not None and self.number > self.epoch + 1:
            return self.number  # `checkpoint_1000.pt`, saved in epoch 2, counts something finer.
        return next((value for value in (self.step, self.epoch, self.number) if value is not None), None)

    @property
    def was_resumable(self) -> bool:
        """As it was saved. This is what shows its place in a run, which stripping does not change."""
        return self.resumable or self.stripped is not None

    @property
    def is_closed(self) -> bool:
        """Whether a permission or a limit keeps us from reading it. Then it is neither damaged nor absent."""
        causes = ("permission_denied", "archived", "limit_exceeded", "memory_limit")
        return self.error is not None and self.error.cause in causes

    @property
    def condition(self) -> str:
        """Its status in words. What merely cannot be read here is not called damaged."""
        return "unreadable" if self.status == "damaged" and isinstance(self.error, UnreadableError) else self.status

    @property
    def is_own(self) -> bool:
        """Whether it counts as a checkpoint of the run: it is no copy, final model or stray."""
        return self.kind in ("numbered", "best", "last") and self.copy_of is None


@dataclass(frozen=True)
class Doubt:
    """Files that are named like a series, and that nothing shows to be the saves of one training."""

    path: Path  # The folder that they are in.
    series: str
    entries: tuple[Entry, ...]
    cause: str  # A stable code.
    reason: str
    pattern: str = ""  # The --pattern that would settle it, if one would.

    @property
    def why(self) -> str:
        return self.reason + (
            f"; if they are checkpoints of one training, give --pattern '{self.pattern}'" if self.pattern else ""
        )

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(file for entry in self.entries for file in entry.files))

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.entries)


@dataclass(frozen=True)
class Run:
    path: Path
    entries: tuple[Entry, ...]  # Oldest first.
    logs: tuple[Log, ...] = ()
    goals: tuple[Goal, ...] = ()
    recorded_best: Mapping[Path, str] = field(default_factory=dict)  # To the metric that it is best by, or "".
    notes: tuple[Note, ...] = ()
    pointed: Mapping[Path, str] = field(default_factory=dict, repr=False)  # To the pointer file that names it.

    def series(self) -> dict[str, list[Entry]]:
        """The run's own checkpoints, whole or not, by series and oldest first."""
        grouped: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if entry.is_own:
                grouped.setdefault(entry.series, []).append(entry)
        return grouped
