"""One process at a time in a folder."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    with os_errors(folder):
        descriptor = _flock(folder)
    if descriptor is None:
        with _lock_file(folder / LOCK_NAME):
            yield
        return
    try:
        yield
    finally:
        os.close(descriptor)


def _flock(folder: Path) -> int | None:
    try:
        import fcntl
    except ImportError:
        return None
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, OSError):  # Some network file systems lock no folders.
            return None
        raise
    return descriptor


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with os_errors(path):
        while True:
            with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
                file.write(f"{socket.gethostname()} {os.getpid()}")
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
        if host == socket.gethostname() and os.name == "posix":  # On Windows, signal 0 is not a mere test.
            os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    except (OSError, ValueError):
        pass
    return False
