"""The errors that every store raises, and ours for those of the operating system."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpttool.model.errors import CheckpointError, RefusedError, UnreadableError

DISK_FULL = (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC))


def from_os_error(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, (FileNotFoundError, NotADirectoryError)):
        if isinstance(path, Path) and os.path.islink(path):
            detail = f"it is a link to {os.readlink(path)}, which does not exist"
            return UnreadableError(path, "not_found", detail, "Restore the target, or give its new path")
        return UnreadableError(path, "not_found", "no such file or folder", "Check the path")
    if isinstance(error, PermissionError):
        return UnreadableError(
            path, "permission_denied", "permission denied", "Check its owner and permissions (ls -l)"
        )
    if error.errno in DISK_FULL:
        return RefusedError(path, "no_space", "the disk is full", "Free some space, or write somewhere else")
    return UnreadableError(path, "io_error", error.strerror or str(error), "Check the path and the disk, and try again")


@contextmanager
def os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(path, error) from error


def file_changed(path: Path) -> CheckpointError:
    remedy = "Wait until it has been saved, and try again"
    return UnreadableError(path, "file_changed", "the file changed while it was being read", remedy)


def already_exists(path: Path) -> RefusedError:
    return RefusedError(path, "exists", "it already exists", "Write somewhere else, or replace it with --force")


def folder_in_the_way(path: Path) -> RefusedError:
    return RefusedError(path, "exists", "it is a folder, but the output is a file", "Give a file name")


def outside_run(path: Path, run: Path) -> RefusedError:
    return RefusedError(path, "outside_run", f"it does not lie inside {run}", "Delete it yourself if you mean to")


def changed_since_plan(save: Path, name: str) -> RefusedError:
    detail = f"it was to be deleted, but {name} has changed since the plan was made"
    return RefusedError(save, "run_changed", detail, "Run prune again")


def partly_deleted(error: CheckpointError) -> RefusedError:
    detail = f"{error.detail}, so its checkpoint is only partly deleted, and what is left of it is not listed"
    return RefusedError(error.path, "delete_failed", detail, "Check the permissions; the next prune tries again")


def read_only(path: Path) -> RefusedError:
    detail = f"{str(path).partition(':')[0]}:// paths can only be read"
    return RefusedError(path, "read_only_store", detail, "Give a local or s3:// path to write to or delete from")
