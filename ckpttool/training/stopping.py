"""Turning SIGTERM and SIGINT into a request to stop."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from ckpttool.model.errors import usage


class StopSignals:
    """The handlers are in place from its making until `restore`."""

    def __init__(self, request_stop: Callable[[str], None]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise usage("only the main thread can handle signals", "Leave out handle_signals, and call request_stop")
        self._request_stop, self._process = request_stop, os.getpid()
        self.interrupted = False
        self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGTERM, signal.SIGINT)}

    def restore(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked worker must outlive Ctrl-C, which the whole group gets, but still end when its parent says so.
            if number == signal.SIGTERM:
                self.restore()
                signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self.interrupted:  # A loop that is stuck can still be left.
                raise KeyboardInterrupt
            self.interrupted = True
        self._request_stop(signal.Signals(number).name)
