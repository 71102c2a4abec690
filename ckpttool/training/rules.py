"""Which steps are saved, and which checkpoints stay."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ckpttool.model.errors import usage
from ckpttool.model.history import Mode
from ckpttool.ops.prune.policy import Policy
from ckpttool.runs.ranking import Objective

OnFinish = Literal["keep", "best", "none"]
_MAX_COUNT = 10**18 - 1  # The digits that a folder's name is read with.


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and least <= operator.index(value) <= _MAX_COUNT:
            return operator.index(value)
    except TypeError:
        pass
    raise usage(f"{name} cannot be {value!r}", f"Give a whole number, {least} or more")


@dataclass(frozen=True, kw_only=True)
class Rules:
    keep: int | None
    best: Mapping[str, Mode]
    keep_best: int
    keep_every: int | None
    keep_optimizer: int | None
    drop_unscored: bool
    every: int
    min_step: int
    best_only: bool
    on_finish: OnFinish

    def __post_init__(self) -> None:
        if not isinstance(self.best, Mapping) or not all(
            isinstance(name, str) and mode in ("min", "max") for name, mode in self.best.items()
        ):
            raise usage(f"best cannot be {self.best!r}", 'Give each metric a direction, as in {"val_loss": "min"}')
        object.__setattr__(self, "best", {str(name): str(mode) for name, mode in self.best.items()})
        for name, least in (("keep_best", 1), ("every", 1), ("min_step", 0)):
            whole_number(name, getattr(self, name), least)
        for name in ("keep_every", "keep_optimizer"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if self.keep is not None:  # With no other rule, 0 would delete each checkpoint as it is saved.
            whole_number("keep", self.keep, 0 if self.best or self.keep_every else 1)
        if self.on_finish not in ("keep", "best", "none"):
            raise usage(f"on_finish cannot be {self.on_finish!r}", 'Choose "keep", "best" or "none"')
        by_metric = {
            "best_only": self.best_only,
            'on_finish="best"': self.on_finish == "best",
            "keep_best": self.keep_best != 1,
            "drop_unscored": self.drop_unscored,
        }
        for name, is_asked in by_metric.items():
            if is_asked and not self.best:
                raise usage(f"{name} needs a metric to rank by", 'Add best=, as in best={"val_loss": "min"}')

    @property
    def objectives(self) -> list[Objective]:
        return [Objective(metric, mode) for metric, mode in self.best.items()]

    @property
    def policy(self) -> Policy | None:
        """None if everything stays."""
        if self.keep is None and self.keep_every is None and self.keep_optimizer is None and not self.best:
            return None
        return Policy(
            keep=self.keep,
            keep_best=self.keep_best if self.best else 0,
            keep_every=self.keep_every,
            keep_optimizer=self.keep_optimizer,
            drop_unscored=self.drop_unscored,
        )

    @property
    def final_policy(self) -> Policy:
        if self.on_finish == "none":
            return Policy(delete_all=True)
        return Policy(keep=0, keep_best=self.keep_best, drop_unscored=True)

    def is_due(self, step: int) -> bool:
        return step >= self.min_step and step % self.every == 0

    def improvements(self, metrics: Mapping[str, float], records: Mapping[str, float]) -> dict[str, float]:
        """The watched metrics that beat their records. A tie does not, and NaN never does."""
        values = {name: metrics[name] for name in self.best if not math.isnan(metrics.get(name, math.nan))}
        beats = {"min": operator.lt, "max": operator.gt}
        return {n: value for n, value in values.items() if n not in records or beats[self.best[n]](value, records[n])}
