"""Buffers that each thread reuses, so that moving a terabyte allocates a few megabytes once."""

from __future__ import annotations

import threading

_local = threading.local()


def scratch(purpose: str, size: int) -> memoryview:
    """This thread's buffer for `purpose`. Its contents last until the thread next asks for that purpose."""
    buffers = _local.__dict__
    buffer: memoryview | None = buffers.get(purpose)
    if buffer is None or len(buffer) < size:
        buffer = buffers[purpose] = memoryview(bytearray(size))
    return buffer[:size]
