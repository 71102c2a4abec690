"""Paths and files: opening, ranged reads and listing, with operating system errors turned into ours.

A URL becomes a `RemotePath`, which has the methods of `Path` that read and which `os.path` refuses. The functions here
take both kinds.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, RefusedError, UnreadableError, not_a_checkpoint, usage

if TYPE_CHECKING:
    from ckpttool.storage.remote.path import RemotePath

PathLike = str | os.PathLike[str]
O_BINARY: int = getattr(os, "O_BINARY", 0)


def is_remote(path: object) -> TypeGuard[RemotePath]:
    return hasattr(path, "is_remote")


def as_path(path: PathLike) -> Path:
    """Only text that starts with a scheme and two slashes is a URL."""
    if is_remote(path):
        return path.afresh()
    text = os.fspath(path)
    if ":/" in text:
        if re.match(r"[A-Za-z][A-Za-z0-9+]+://", text):
            from ckpttool.storage.remote.path import parse

            return parse(text)
        if (match := re.match(r"(s3|gs|hf|https?):(?=/)", text)) and not os.path.lexists(match[0]):
            remedy = f"Write {match[0]}// for a URL (as a str: Path drops a slash), or ./{match[0]} for a local folder"
            raise usage(f"the path starts with {match[0]} and one slash", remedy)
    if not text:  # Path("") is the current folder, and an unset shell variable must not mean that.
        raise usage("the path is an empty string", "Check that the variable is set, or give . for the current folder")
    return Path(path)


def lexists(path: Path) -> bool:
    return path.exists() if is_remote(path) else os.path.lexists(path)


def exists(path: Path) -> bool:
    return path.exists() if is_remote(path) else os.path.exists(path)


def is_dir(path: Path) -> bool:
    """False also where there is nothing, unlike `is_folder`."""
    return path.is_dir() if is_remote(path) else os.path.isdir(path)


def is_link(path: Path) -> bool:
    return not is_remote(path) and os.path.islink(path)


def real_path(path: Path) -> Path:
    return path if is_remote(path) else Path(os.path.realpath(path))


def forget(path: Path) -> None:
    """Make the next question about this path, or one derived from the same URL, go to its store."""
    if is_remote(path):
        path.forget()


def require_answered(path: Path) -> None:
    """Raise a store's failure that a reader has passed over: it says nothing of the file, and may hide the newest."""
    if is_remote(path) and path.view.failure is not None:
        raise path.view.failure


def require_writable(path: Path) -> None:
    if is_remote(path) and path.origin.scheme != "s3":
        detail = f"{path.origin.scheme}:// paths can only be read"
        raise RefusedError(path, "read_only_store", detail, "Give a local or s3:// path to write to or delete from")


def from_os_error(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, (FileNotFoundError, NotADirectoryError)):
        if is_link(path):
            detail = f"it is a link to {os.readlink(path)}, which does not exist"
            return UnreadableError(path, "not_found", detail, "Restore the target, or give its new path")
        return UnreadableError(path, "not_found", "no such file or folder", "Check the path")
    if isinstance(error, PermissionError):
        return UnreadableError(path, "permission_denied", "permission denied", "Check its owner and mode (ls -l)")
    if error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC)):
        return RefusedError(path, "no_space", "the disk is full", "Free some space, or write somewhere else")
    return UnreadableError(path, "io_error", error.strerror or str(error), "Check the path and the disk, and try again")


@contextmanager
def os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(path, error) from error


def is_folder(path: Path) -> bool:
    """Whether an existing path is a folder. Raises if there is nothing there."""
    with os_errors(path):
        return stat.S_ISDIR(path.stat().st_mode)


def file_size(path: Path) -> int:
    with os_errors(path):
        return path.stat().st_size


@dataclass(frozen=True)
class Listing:
    """The names in a folder, sorted. A link counts as what it points to, and a broken one as a file."""

    files: tuple[str, ...]
    folders: tuple[str, ...]


def list_folder(folder: Path) -> Listing:
    files: list[str] = []
    folders: list[str] = []
    with os_errors(folder):
        if is_remote(folder):
            for name, info in folder.children().items():
                (folders if info is not None and info.is_folder else files).append(name)
        else:
            with os.scandir(folder) as entries:
                for entry in entries:
                    (folders if os.path.isdir(entry) else files).append(entry.name)
    return Listing(tuple(sorted(files)), tuple(sorted(folders)))


def files_under(folder: Path) -> list[Path]:
    """Every file in a folder, at any depth. A link to a folder is listed and not followed."""
    listing = list_folder(folder)
    found = [folder / name for name in listing.files]
    for name in listing.folders:
        inner = folder / name
        found += [inner] if inner.is_symlink() else files_under(inner)
    return found


@dataclass(frozen=True, slots=True)
class FileBlob(Blob):
    """A file as it was when opened: reading it after it has changed is an error, never a mix of two versions."""

    path: Path
    size: int
    modified_ns: int
    location: str  # Absolute, so that it survives a change of folder or of process.

    def read_into(self, offset: int, out: memoryview) -> None:
        self.gather((offset,), len(out), out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        try:
            descriptor = os.open(self.location, os.O_RDONLY | O_BINARY)
            try:
                position = 0
                for offset in offsets:
                    end = position + size
                    while position < end:
                        count = _read_at(descriptor, out[position:end], offset)
                        if not count:
                            raise self._changed()
                        position += count
                        offset += count
                now = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise from_os_error(self.path, error) from error
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise self._changed()

    def _changed(self) -> CheckpointError:
        remedy = "Wait until it has been saved, and try again"
        return UnreadableError(self.path, "file_changed", "the file changed while it was being read", remedy)


def _read_at(descriptor: int, out: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [out], offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    data = os.read(descriptor, len(out))
    out[: len(data)] = data
    return len(data)


def open_file(path: Path) -> Blob:
    if is_remote(path):
        from ckpttool.storage.remote.blob import open_remote

        return open_remote(path)
    with os_errors(path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise not_a_checkpoint(path, "it is not a regular file, and a pipe or device cannot be read by range")
    return FileBlob(path, status.st_size, status.st_mtime_ns, os.path.abspath(path))
