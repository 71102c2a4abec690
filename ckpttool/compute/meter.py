"""Counting the bytes that a unit of work has read, on a thread of the pool or on a worker of a cluster."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

Unit = TypeVar("Unit")
Result = TypeVar("Result")

_local = threading.local()


class Meter:
    def __init__(self) -> None:
        self.done, self.stopped, self.lock = 0, False, threading.Lock()

    def count_this_thread(self) -> None:
        _local.meter = self


def advance(size: int) -> None:
    """Called from within a unit after each chunk: counts the bytes, and ends the unit if the job has been stopped."""
    meter: Meter | None = getattr(_local, "meter", None)
    if meter is not None:
        if meter.stopped:
            raise CancelledError
        with meter.lock:
            meter.done += size


def run_counted(work: Callable[[Unit], Result], unit: Unit) -> tuple[Result, int]:
    """Run one unit on this thread, outside any pool. Gives its result and the bytes that it counted."""
    meter = _local.meter = Meter()
    try:
        return work(unit), meter.done
    finally:
        _local.meter = None
