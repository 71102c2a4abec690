"""Buffers that each thread reuses, so that moving a terabyte allocates a few megabytes once."""

from __future__ import annotations

import mmap
import sys
import threading

from ckpttool.model.limits import MIB

_LARGE_BYTES = 4 * MIB


class _Kept(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[str, memoryview] = {}
        self.allowance = 64 * MIB


_kept = _Kept()


def keep_at_most(size: int) -> None:
    """Bound the large buffers that this thread keeps for later, beside those that are in use."""
    _kept.allowance = size


def scratch(purpose: str, size: int) -> memoryview:
    """This thread's buffer for `purpose`. Its contents last until the thread next asks for that purpose."""
    buffer = _kept.buffers.get(purpose)
    if buffer is None or len(buffer) < size:
        buffer = _kept.buffers[purpose] = _large(size) if size > _LARGE_BYTES else memoryview(bytearray(size))
    return buffer[:size]


def give_back_free_memory() -> None:
    """glibc keeps what was freed in the middle of its heap, and it counts as the process's."""
    if sys.platform == "linux":
        import ctypes

        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


def _large(size: int) -> memoryview:
    """A mapping takes no memory until it is filled, and gives it all back, which the allocator may not."""
    others = {purpose: len(buffer) for purpose, buffer in _kept.buffers.items() if len(buffer) > _LARGE_BYTES}
    if size + sum(others.values()) > _kept.allowance:
        for purpose in others:
            del _kept.buffers[purpose]  # One that is in use lives on in its user's view.
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
