"""One job at a time on another thread, whose failure is never lost."""

from __future__ import annotations

import atexit
import importlib
import os
import threading
import traceback
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Job(Generic[Result]):
    _result: Result

    def __init__(self, work: Callable[[], Result]) -> None:
        _watch_for_exit()
        self._done = threading.Event()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=(work,), name="ckpttool-save").start()
        _uncollected[self] = os.getpid()

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._result = work()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def join(self) -> None:
        self._done.wait()

    def result(self) -> Result:
        self.join()
        _uncollected.pop(self, None)
        if self._error is not None:
            raise self._error
        return self._result


_uncollected: dict[object, int] = {}  # Each job, with the process that its thread is in.


@cache
def _watch_for_exit() -> None:
    # The writers use thread pools, which take no more work once their own exit hook has run. That is before any of
    # atexit's, so ours goes on the same list, after theirs, which puts it first.
    importlib.import_module("concurrent.futures.thread")
    getattr(threading, "_register_atexit", atexit.register)(_finish_jobs)


def _finish_jobs() -> None:
    """For a script that ends without closing its checkpointer."""
    for job, process in list(_uncollected.items()):
        if isinstance(job, Job) and process == os.getpid():
            try:
                job.result()
            except Exception:
                traceback.print_exc()
