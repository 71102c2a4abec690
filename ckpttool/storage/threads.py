"""A thread pool for work that may outlast the main thread, as a save in the background does."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class LastingPool(ThreadPoolExecutor):
    """Python closes every pool when the main thread ends. Once closed, this one works on the caller's thread."""

    def submit(self, work: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as refusal:
            if not str(refusal).startswith("cannot schedule"):  # Otherwise the work may be in the queue already.
                raise
        done: Future[Result] = Future()
        try:
            done.set_result(work(*args, **kwargs))
        except Exception as error:
            done.set_exception(error)
        return done
