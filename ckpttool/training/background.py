"""A job on another thread, which the process waits for and whose failure is never lost."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")
_POLL_SECONDS = 0.1


class Job(Generic[Result]):
    _result: Result

    def __init__(self, work: Callable[[], Result]) -> None:
        self._done, self._collected = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=(work,), name="ckpttool-save", daemon=False).start()

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._result = work()
        except BaseException as error:
            self._error = error
        self._done.set()
        # If the script ends without asking, the thread prints the failure. A forked process runs no atexit hook.
        while self._error is not None and not self._collected.wait(_POLL_SECONDS):
            if not threading.main_thread().is_alive():
                raise self._error

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def join(self) -> None:
        self._done.wait()

    def result(self) -> Result:
        self.join()
        self._collected.set()
        if self._error is not None:
            raise self._error
        return self._result
