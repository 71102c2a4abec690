"""The rules that a user gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ckpttool.model.errors import usage
from ckpttool.model.history import Mode


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rules of `prune`. A checkpoint stays if any rule keeps it, and each applies to each training of a run."""

    keep: int | None = None  # The newest.
    keep_best: int = 0  # For each metric.
    metrics: Sequence[str] = ()  # NAME, NAME:min or NAME:max. Default: as `best` chooses.
    mode: Mode | None = None
    drop_unscored: bool = False
    keep_every: float | None = None  # The first at or after each multiple of this many steps.
    keep_within: float | None = None  # Seconds back from the newest.
    pin: Sequence[str] = ()  # Globs on names.
    order: Literal["step", "time"] | None = None  # What "newest" means in a folder that two trainings used.
    delete_broken: bool = False
    grace: float = 3600  # Seconds since its last change before a broken checkpoint may go.
    delete_all: bool = False
    keep_optimizer: int | None = None  # Of the saves that stay, only this many of the newest keep optimizer state.

    def __post_init__(self) -> None:
        for name in ("metrics", "pin"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        for name in ("keep", "keep_best", "keep_every", "keep_within", "grace", "keep_optimizer"):
            value = getattr(self, name)
            if value is not None and not (value > 0 or (value == 0 and name != "keep_every")):
                raise usage(f"--{name.replace('_', '-')} cannot be {value:g}", "Give a positive number")
        if self.order not in (None, "step", "time") or self.mode not in (None, "min", "max"):
            raise usage("the order is step or time, and the mode min or max", "Correct the argument")
        self._require_sensible_together()

    def _require_sensible_together(self) -> None:
        if self.delete_all and (self.has_counting_rule or self.keep_optimizer is not None):
            raise usage("--delete-all cannot be used with a --keep rule", "Give one or the other")
        if (self.metrics or self.drop_unscored or self.mode) and not self.keep_best:
            raise usage("--metric, --mode and --drop-unscored do nothing without --keep-best", "Add --keep-best N")
        if not (
            self.has_counting_rule
            or self.pin
            or self.delete_all
            or self.delete_broken
            or self.keep_optimizer is not None
        ):
            raise usage("no rule says what to keep", "Give one, such as --keep 3 or --keep-best 1")

    @property
    def has_counting_rule(self) -> bool:
        return bool(self.keep_best) or any(rule is not None for rule in (self.keep, self.keep_every, self.keep_within))
