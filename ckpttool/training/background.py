"""One write at a time, on a thread that the process waits for and whose failure is never lost."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ckpttool.model.notes import Note
from ckpttool.training.warn import warn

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


class Writes:
    """Runs each write, and gives its notes and its failure to the loop's thread."""

    def __init__(self, *, in_background: bool) -> None:
        self.is_in_background = in_background
        self._job: Job[list[Note]] | None = None

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.is_done

    def start(self, work: Callable[[], list[Note]] | None) -> None:
        """The write before it must have been waited for. None is the work of a rank that writes nothing."""
        if work is not None and self.is_in_background:
            self._job = Job(work)
        elif work is not None:
            warn(work())

    def poll(self) -> None:
        """Raise the failure of a write that has ended."""
        if not self.is_busy:
            self.wait()

    def wait(self) -> None:
        if self._job is not None:
            self._job.join()  # Interrupted here, the job is still there to be waited for.
            job, self._job = self._job, None
            warn(job.result())
