"""Acting as one across the ranks of a process group, or alone where there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ckpttool.model.errors import CheckpointError, RefusedError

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
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            detail = f"rank {self.rank} failed with {type(error).__name__}: {error}"
            told = RefusedError(None, "rank_failed", detail, "See that rank's traceback")
            group.all_gather_object(outcomes, (None, error if isinstance(error, CheckpointError) else told))
            raise
        group.all_gather_object(outcomes, (result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [each for each, _ in outcomes]

    def on_first(self, work: Callable[[], Result]) -> Result | None:
        """The result of work that only rank 0 does, on every rank."""
        return self.together(lambda: work() if self.rank == 0 else None)[0]
