"""One process at a time in a folder or on a file."""

from __future__ import annotations

import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.storage.files import is_remote, os_errors

LOCK_NAME = ".ckpttool-lock"
_PATIENCE_SECONDS = 600.0
_RETRY_SECONDS = 0.05


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for the folder's lock. It is the kernel's where possible, which leaves nothing behind after a kill."""
    if is_remote(folder):  # A store has no lock that a kill releases. Prune checks what stays before each deletion.
        yield
        return
    with ExitStack() as held:
        with os_errors(folder):
            descriptor = None if sys.platform == "win32" else os.open(folder, os.O_RDONLY)
        if descriptor is not None:
            held.callback(unlock_and_close, descriptor)
        if descriptor is None or not take_lock(descriptor, wait=True):
            held.enter_context(_lock_file(folder / LOCK_NAME))
        yield


def take_lock(descriptor: int, *, wait: bool) -> bool | None:
    """Whether the kernel's lock was taken. None where there is none: on Windows, and on some network file systems."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


def unlock_and_close(descriptor: int) -> None:
    """Closing alone would leave the lock with any process forked meanwhile, such as a data loader's worker."""
    try:
        with suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with os_errors(path):
        while True:
            with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
                file.write(f"{platform.node()} {os.getpid()}")
                break
            if _holder_is_dead(path):
                path.unlink(missing_ok=True)
            elif time.monotonic() > deadline:
                remedy = "Wait for the other prune; if none is running, delete this file"
                raise RefusedError(path, "locked", "another process holds the folder's lock", remedy)
            time.sleep(_RETRY_SECONDS)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _holder_is_dead(path: Path) -> bool:
    try:
        host, _, process = path.read_text(encoding="utf-8").partition(" ")
        if host == platform.node() and os.name == "posix":  # On Windows, signal 0 is not a mere test.
            os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    except (OSError, ValueError):
        pass
    return False
