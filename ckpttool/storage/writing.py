"""The single steps of writing: checking that there is room, putting bytes in a file, and syncing."""

from __future__ import annotations

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.storage.files import O_BINARY, is_dir, is_remote, lexists, os_errors, require_writable


def nearest_existing(folder: Path) -> Path:
    return next((each for each in (folder, *folder.parents) if lexists(each)), folder)


def already_exists(path: Path) -> RefusedError:
    return RefusedError(path, "exists", "it already exists", "Write somewhere else, or replace it with --force")


def require_vacant(path: Path, overwrite: bool) -> None:
    require_writable(path)
    if is_dir(path):
        raise RefusedError(path, "exists", "it is a folder, and a file is to be written", "Name a file in it")
    if lexists(path) and not overwrite:
        raise already_exists(path)
    if not is_remote(path) and os.path.exists(path) and not os.path.isfile(path):
        raise RefusedError(path, "exists", "it is a device or a pipe, not a file", "Write to a regular file")


def require_space(folder: Path, size: int) -> None:
    with os_errors(folder):
        usage = shutil.disk_usage(nearest_existing(folder))
    if usage.total and usage.free < size:  # Some network file systems report no sizes at all.
        detail = f"the output needs {size:,} bytes and the disk has {usage.free:,} free"
        raise RefusedError(folder, "no_space", detail, "Free some space, or write somewhere else")


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    left = memoryview(data)
    os.lseek(descriptor, offset, os.SEEK_SET)
    while left:
        left = left[os.write(descriptor, left) :]


@contextmanager
def opened_to_write(path: Path, *, create: bool = True) -> Iterator[int]:
    """A descriptor of its own for each caller, so that threads can fill different parts of one file."""
    descriptor = os.open(path, os.O_WRONLY | (os.O_CREAT if create else 0) | O_BINARY, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_file(path: Path, data: bytes) -> None:
    with opened_to_write(path) as descriptor:
        write_at(descriptor, 0, data)
        os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can sync a folder.
            raise
    finally:
        os.close(descriptor)


def sync_tree(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync_folder(Path(folder))
