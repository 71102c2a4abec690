"""Finding out what a file system cannot do. A mounted bucket looks like a disk, so each thing is tried."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckpttool.model.limits import MIB
from ckpttool.storage.failures import DISK_FULL
from ckpttool.storage.local.steps import ANYTHING, erase, opened_to_write, write_at

# gcsfuse says "too many open files" of a folder that holds more than it is allowed to rename.
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMFILE, errno.EXDEV)


def lacks_rename(error: OSError, trial: Path) -> bool:
    """Whether a rename failed because the file system has none. `trial` is a name that may be used to find out."""
    if error.errno != errno.EPERM:
        return error.errno in _NO_RENAME
    # That is said of a protected file too, but only a mount says it of a folder that we have just made.
    try:
        (trial / "a").mkdir(parents=True)
        (trial / "a/file").write_bytes(ANYTHING)
        return not can_rename(trial / "a")
    except OSError:
        return False
    finally:
        with suppress(OSError):
            erase(trial)


def is_fuse(folder: Path) -> bool:
    """Whether Linux lists it as mounted through FUSE, as a bucket is."""
    with suppress(OSError):
        device = os.stat(folder).st_dev
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if line.split()[2] == b"%d:%d" % (os.major(device), os.minor(device)):
                return line.partition(b" - ")[2].startswith(b"fuse")
    return False


def can_rename(ours: Path) -> bool:
    try:
        os.rename(ours, renamed(ours))
    except OSError as error:
        if error.errno not in (*_NO_RENAME, errno.EPERM):
            raise
        return False
    return True


def renamed(ours: Path) -> Path:
    """Where `can_rename` leaves it."""
    return ours.with_name(f"{ours.name}-renamed")


def can_set_times(ours: Path) -> bool:
    try:
        os.utime(ours, ns=(10**18, 10**18))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM):
            raise
        return False
    return True


def can_write_anywhere(trial: Path) -> bool:
    """Whether a file can be given its size and then be filled in any order, as our writers do."""
    try:
        with opened_to_write(trial) as descriptor:
            os.ftruncate(descriptor, 2)
        with opened_to_write(trial, create=False) as descriptor:
            write_at(descriptor, 1, b"1")
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        return False
    return True


def copy_in_sequence(source: Path, target: Path, report: Callable[[int], None] | None = None) -> None:
    """Make a new file with one open, writes in order and one sync, which is all that some mounts allow."""
    with source.open("rb") as reader, target.open("xb") as writer:
        try:
            while data := reader.read(8 * MIB):
                writer.write(data)
                if report is not None:
                    report(reader.tell())
            writer.flush()
            os.fsync(writer.fileno())
        except BaseException:
            with suppress(OSError):
                writer.close()
            with suppress(OSError):
                os.unlink(target)
            raise
