"""A progress bar on a terminal, for work that turns out to be long."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.5
_QUIET_SECONDS_OF_A_TASK = 0.1  # A bar for each of many short ones would only flicker.


class ProgressBar:
    """A `Resources.progress` callback that draws on stderr, and leaves nothing behind."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        self._bar: Progress | None = None
        self._label: str | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        if done >= total or label != self._label:
            self.close()
            self._label = label if done < total else None
            self._due = max(self._due, time.monotonic() + _QUIET_SECONDS_OF_A_TASK)
            return
        if time.monotonic() < self._due:
            return
        if self._bar is None:
            self._bar = _new_bar()
            self._bar.add_task(label, total=total, completed=done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _new_bar() -> Progress:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
