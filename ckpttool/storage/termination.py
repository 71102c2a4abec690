"""Letting a command clear its stages and uploads when it is told to end, as it does on Ctrl-C."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Terminated(BaseException):
    """No `Exception`, so that nothing takes it for a failure and goes on."""


@contextmanager
def cleaning_up_when_terminated() -> Iterator[None]:
    """The process still dies of the signal, once all is unwound. Only for the main thread of a program."""
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` and job schedulers send it twice, which must not cut the cleaning short.
            raise _Terminated

    ours = [number for number in _ENDING if signal.getsignal(number) == signal.SIG_DFL]  # `nohup` ignores SIGHUP.
    try:
        for number in ours:
            signal.signal(number, unwind)
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
            raise SystemExit(128 + received[0])  # The first process of a container is not ended by it.
