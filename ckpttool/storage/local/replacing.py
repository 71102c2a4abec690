"""Putting new contents in a file's place in one rename, so that a kill leaves the old file or the new one."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpttool.model.blob import Blob
from ckpttool.model.limits import MIB
from ckpttool.storage.failures import os_errors
from ckpttool.storage.local import mounts
from ckpttool.storage.local import trash as trashing
from ckpttool.storage.local.blob import O_BINARY
from ckpttool.storage.local.removal import ASIDE_PREFIX
from ckpttool.storage.local.steps import ANYTHING, require_space, sync_folder, write_at

_CHUNK = 8 * MIB


@contextmanager
def drafted(run: Path, contents: Blob, on_progress: Callable[[int], None] = lambda done: None) -> Iterator[Path]:
    """A hidden file in a run that is locked, safely on the disk. If we are killed, the next prune erases it."""
    require_space(run, contents.size, "Free that much first, for example by deleting one save with --keep")
    draft = run / f"{ASIDE_PREFIX}{os.urandom(6).hex()}"
    try:
        with os_errors(run):
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | O_BINARY, 0o600)
            try:
                buffer = memoryview(bytearray(min(_CHUNK, contents.size)))
                for offset in range(0, contents.size, _CHUNK):
                    chunk = buffer[: contents.size - offset]
                    contents.read_into(offset, chunk)
                    write_at(descriptor, offset, chunk)
                    on_progress(offset + len(chunk))
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        yield draft
    finally:
        with suppress(OSError):
            os.unlink(draft)


def make_like(draft: Path, model: Path, modified_ns: int | None = None) -> None:
    """Give it the other's owner, mode, times and extended attributes."""
    with os_errors(model):
        status = model.stat()
        for owner in (-1, status.st_uid) if hasattr(os, "chown") else ():  # Anyone in a group may give it a file.
            with suppress(OSError):
                os.chown(draft, owner, status.st_gid)
        shutil.copystat(model, draft)
        if modified_ns is not None:
            os.utime(draft, ns=(status.st_atime_ns, modified_ns))
    with suppress(OSError), open(draft, "rb") as file:  # So that a crash does not undo them.
        os.fsync(file.fileno())


def put_in_place(draft: Path, path: Path) -> None:
    with os_errors(path):
        os.replace(draft, path)
        sync_folder(path.parent)


def mount_obstacle(run: Path) -> str | None:
    """What replacing a file takes and this file system lacks, found by trying it on a hidden file of our own.

    Only a FUSE mount is tried, since a plan is to write nothing. None also where the trial cannot be made, as on a
    full disk: replacing then gives its own error.
    """
    if not mounts.is_fuse(run):
        return None
    trial = run / f"{ASIDE_PREFIX}{os.urandom(6).hex()}"
    try:
        with suppress(OSError):
            trial.write_bytes(ANYTHING)
            if not mounts.can_set_times(trial):
                return "set a file's time"
            if not mounts.can_rename(trial):
                return "rename a file"
        return None
    finally:
        for path in (trial, mounts.renamed(trial)):
            with suppress(OSError):
                os.unlink(path)


def keep_in_trash(path: Path, trash: Path, name: str) -> None:
    """The file stays where it is as well. In a trash on the same disk it takes no more room."""
    if os.path.exists(trash / name) and os.path.samefile(path, trash / name):  # An interrupted prune got this far.
        return
    destination = trashing.with_room_for(trash, [name]) / name
    existing = trashing.make_parents(destination)
    try:
        os.link(path, destination)
        sync_folder(destination.parent)
    except OSError:
        trashing.copy_durably(path, destination, existing)


@contextmanager
def keeping_times(folders: list[Path]) -> Iterator[None]:
    """Some trainers find their oldest and newest saves by the times of the folders."""
    with os_errors(folders[0] if folders else Path()):
        times = {folder: folder.stat() for folder in folders}
    try:
        yield
    finally:
        for folder, status in times.items():
            with suppress(OSError):
                os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
