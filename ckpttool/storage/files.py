"""Paths and files on any store: opening, asking and listing, with operating system errors turned into ours.

A URL becomes a `RemotePath`, which has the methods of `Path` that read and which `os.path` refuses. The functions here
take both kinds.
"""

from __future__ import annotations

import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ckpttool.model.blob import Blob
from ckpttool.model.errors import UnreadableError, usage
from ckpttool.storage.failures import os_errors as os_errors
from ckpttool.storage.failures import read_only
from ckpttool.storage.store import store_of

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Only text that starts with a scheme and two slashes is a URL."""
    if hasattr(path, "store"):  # The path of a URL, from an earlier result.
        given = cast(Path, path)
        return store_of(given).afresh(given)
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


def splits_at(path: Path, mark: str) -> list[tuple[Path, str]]:
    """The path before each place where `mark` stands, and the text after it."""
    return list(store_of(path).splits_at(path, mark))


def lexists(path: Path) -> bool:
    """Unlike `exists`, true also of a broken link."""
    store = store_of(path)
    return store.exists(path) or store.is_link(path)


def is_seen(path: Path) -> bool:
    """Like `lexists`, and false also where we may not ask: a policy for `run/*` denies `run@latest`."""
    try:
        return lexists(path)
    except UnreadableError as error:
        if error.cause != "permission_denied":
            raise
        return False


def exists(path: Path) -> bool:
    return store_of(path).exists(path)


def is_dir(path: Path) -> bool:
    """False also where there is nothing, unlike `is_folder`."""
    return store_of(path).is_dir(path)


def is_link(path: Path) -> bool:
    return store_of(path).is_link(path)


def real_path(path: Path) -> Path:
    return store_of(path).real_path(path)


def is_same_file(first: Path, second: Path) -> bool:
    store = store_of(first)
    return type(store) is type(store_of(second)) and store.is_same_file(first, second)


def forget(path: Path) -> None:
    store_of(path).forget(path)


def require_writable(path: Path) -> None:
    if not store_of(path).can_write:
        raise read_only(path)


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
        for name, is_subfolder in store_of(folder).entries(folder):
            (folders if is_subfolder else files).append(name)
    return Listing(tuple(sorted(files)), tuple(sorted(folders)))


def files_under(folder: Path) -> list[Path]:
    """Every file in a folder, at any depth. A link to a folder is listed and not followed."""
    listing = list_folder(folder)
    found = [folder / name for name in listing.files]
    for name in listing.folders:
        inner = folder / name
        found += [inner] if inner.is_symlink() else files_under(inner)
    return found


def open_file(path: Path) -> Blob:
    return store_of(path).open(path)
