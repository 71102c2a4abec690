"""The single steps of writing and deleting on a local file system."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.storage.failures import already_exists, folder_in_the_way, os_errors
from ckpttool.storage.local.blob import O_BINARY

ANYTHING = b"\n"  # For a file that need only exist. Mountpoint is late in storing an empty one.


def nearest_existing(folder: Path) -> Path:
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each)), folder)


def is_real_folder(path: Path) -> bool:
    return os.path.lexists(path) and stat.S_ISDIR(path.lstat().st_mode)


def require_vacant(path: Path, overwrite: bool) -> None:
    if os.path.isdir(path):
        raise folder_in_the_way(path)
    if os.path.lexists(path) and not overwrite:
        raise already_exists(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise RefusedError(path, "exists", "it is a device or a pipe, not a file", "Write to a regular file")


def require_space(folder: Path, size: int, remedy: str = "Free some space, or write somewhere else") -> None:
    with os_errors(folder):
        usage = shutil.disk_usage(nearest_existing(folder))
    if usage.total and usage.free < size:  # Some network file systems report no sizes at all.
        detail = f"the output needs {size:,} bytes and the disk has {usage.free:,} free"
        raise RefusedError(folder, "no_space", detail, remedy)


def require_temporary_space(size: int) -> None:
    import tempfile

    remedy = "Each file is built here before it is sent: set TMPDIR, or lower --max-shard-size"
    require_space(Path(tempfile.gettempdir()), size, remedy)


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
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Not every file system can.
            raise
    finally:
        os.close(descriptor)


def sync_tree(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync_folder(Path(folder))


def try_to_sync(folder: Path) -> None:
    with suppress(OSError):  # A removal must work on a full disk, and one that is undone loses nothing.
        sync_folder(folder)


def bottom_up(path: Path) -> list[Path]:
    """All that is in a folder and then the folder, each after what it holds. Links are not followed."""
    if not is_real_folder(path):
        return [path] if os.path.lexists(path) else []
    return [*(each for name in sorted(os.listdir(path)) for each in bottom_up(path / name)), path]


def erase_one(path: Path) -> None:
    """A file, a link or an empty folder. On some mounts a folder cannot be removed, and goes by itself."""
    with suppress(FileNotFoundError):
        if not is_real_folder(path):
            os.unlink(path)
            return
        try:
            os.rmdir(path)
        except PermissionError as error:
            if error.errno != errno.EPERM or os.listdir(path):
                raise


def erase(path: Path) -> None:
    for each in bottom_up(path):
        erase_one(each)


def remove_empty_folders(top: Path, name: str) -> None:
    """Those between `top` and `top / name`."""
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):
            os.rmdir(top / parent)
