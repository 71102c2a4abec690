"""Acting as one across the ranks of a process group, or alone where there is none."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.storage.outages import Outage

Result = TypeVar("Result")


class Ranks:
    def __init__(self) -> None:
        self._rank = 0

    def _group(self) -> Any:
        import torch.distributed as group

        return group if group.is_available() and group.is_initialized() and group.get_world_size() > 1 else None

    @property
    def size(self) -> int:
        return int(group.get_world_size()) if (group := self._group()) else 1

    @property
    def rank(self) -> int:
        """It is remembered, as a script may destroy its group before the checkpointer is closed."""
        if group := self._group():
            self._rank = group.get_rank()
        return self._rank

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If one fails they all raise, so that none is left waiting for it."""
        group = self._group()
        if group is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            with suppress(CheckpointError):  # This rank's own failure says more.
                self._exchange(group, (None, as_told_to_others(error, self.rank)))
            raise
        outcomes = self._exchange(group, (result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [each for each, _ in outcomes]

    def on_first(self, work: Callable[[], Result]) -> Result | None:
        """The result of work that only rank 0 does, on every rank."""
        return self.together(lambda: work() if self.rank == 0 else None)[0]

    def _exchange(self, group: Any, outcome: Any) -> list[Any]:
        outcomes: list[Any] = [None] * self.size
        try:
            group.all_gather_object(outcomes, outcome)
        except RuntimeError as error:
            remedy = "Start the training again: it resumes from the last whole save"
            raise RefusedError(None, "rank_failed", f"the ranks cannot reach each other ({error})", remedy) from error
        return outcomes


def as_told_to_others(error: Exception, rank: int) -> CheckpointError:
    if isinstance(error, Outage):
        return error.error
    if isinstance(error, CheckpointError):
        return error
    detail = f"rank {rank} failed with {type(error).__name__}: {error}"
    return RefusedError(None, "rank_failed", detail, "See that rank's output")
