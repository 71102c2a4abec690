"""Writing files so that a crash at any moment leaves the destination as it was, or complete.

Files are written into a hidden stage beside where they will be. One file or one new folder then appears by a single
rename. Several files enter an existing folder under a journal, by which `recover` undoes a commit that was cut short.

    .ckpttool-stage-XXXXXXXX/lock          held for as long as the writer lives
                             new/          the files being written
                             old/          the files that they have displaced
                             journal.json  there only while files are being moved
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttool.model.errors import usage
from ckpttool.storage.files import is_remote, require_writable
from ckpttool.storage.locking import take_lock, unlock_and_close
from ckpttool.storage.writing import nearest_existing, require_vacant, sync_folder, sync_tree, write_file

if TYPE_CHECKING:
    from ckpttool.storage.remote.upload import UploadStage

_PREFIX = ".ckpttool-stage-"
_JOURNAL = "journal.json"
_JOURNAL_VERSION = 1
# Where files cannot be locked, only its age can tell that a stage was abandoned.
_ABANDONED_SECONDS = 7 * 86400


class Stage:
    """Files on their way into a folder. Get one from `staging`."""

    def __init__(self, folder: Path, root: Path) -> None:
        self._folder, self._root, self._base = folder, root, root.parent
        self._missing = folder.relative_to(self._base)  # The folders that the commit will create.

    def path(self, name: str) -> Path:
        """Where to write what will be `folder / name`. The writer must sync it."""
        path = self._root / "new" / self._missing / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def commit(self, names: Sequence[str], *, remove: Sequence[str] = (), overwrite: bool = False) -> None:
        """Move these files in and those in `remove` out. The last name is the one that marks the set as complete."""
        new = self._root / "new"
        sync_tree(new)
        if self._missing.parts:
            top = self._missing.parts[0]
            require_vacant(self._base / top, overwrite=False)
            os.rename(new / top, self._base / top)
        elif len(names) == 1 and not remove and (self._base / names[0]).parent == self._base:
            _place_file(new / names[0], self._base / names[0], overwrite)
        else:
            self._commit_several(names, remove, overwrite)
        sync_folder(self._base)

    def _commit_several(self, names: Sequence[str], remove: Sequence[str], overwrite: bool) -> None:
        base, root = self._base, self._root
        # The old mark goes first and the new one comes last, so that a mix never passes for a whole.
        displaced = [name for name in (names[-1], *remove, *names[-2::-1]) if os.path.lexists(base / name)]
        for name in displaced:
            require_vacant(base / name, overwrite)
        journal = {
            "version": _JOURNAL_VERSION,
            "new": [[name, *_identity(root / "new" / name)] for name in names],
            "old": displaced,
        }
        for name in displaced:
            (root / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(root / "journal.part", json.dumps(journal).encode())
        os.rename(root / "journal.part", root / _JOURNAL)
        sync_tree(root)
        sync_folder(base)
        for name in displaced:
            os.rename(base / name, root / "old" / name)
        for name in names[:-1]:
            (base / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(root / "new" / name, base / name)
        sync_tree(root)
        for folder in {base, *((base / name).parent for name in (*displaced, *names[:-1]))}:
            sync_folder(folder)
        (base / names[-1]).parent.mkdir(parents=True, exist_ok=True)
        os.rename(root / "new" / names[-1], base / names[-1])
        sync_folder((base / names[-1]).parent)


@contextmanager
def staging(folder: Path) -> Iterator[Stage | UploadStage]:
    """A stage for files that belong in `folder`, which need not exist. What is not committed is thrown away."""
    if is_remote(folder):
        require_writable(folder)
        from ckpttool.storage.remote.upload import uploading

        with uploading(folder) as stage:
            yield stage
        return
    base = nearest_existing(folder)
    if ".." in folder.relative_to(base).parts:
        raise usage("the path goes up from a folder that does not exist", "Give it without the ..", folder)
    root, lock = _claim(base)
    try:
        yield Stage(folder, root)
    finally:
        try:
            with suppress(OSError):  # The journal then stays, for the next run.
                _dismantle(root)
        finally:
            unlock_and_close(lock)
            _remove_if_empty(root)


def recover(folder: Path) -> list[str]:
    """Clear what killed writers left in a folder, undoing any commit that they had not finished. Says what it did."""
    notes: list[str] = []
    if is_remote(folder):
        return notes
    try:
        roots = sorted(folder / name for name in os.listdir(folder) if name.startswith(_PREFIX))
    except OSError:
        return notes
    for root in roots:
        if any(os.path.islink(path) for path in (root, root / "new", root / "old", root / "lock")):
            continue
        try:
            lock = os.open(root / "lock", os.O_RDWR)
        except OSError:
            with suppress(OSError):
                root.rmdir()
            continue
        try:
            locked = take_lock(lock, wait=False)
            if not locked and (locked is False or time.time() - os.fstat(lock).st_mtime < _ABANDONED_SECONDS):
                continue
            if _dismantle(root):
                notes.append(f"an interrupted write into {folder} was undone")
        except (OSError, ValueError, LookupError, TypeError) as error:
            notes.append(f"{root} is left from an interrupted write and cannot be cleared ({error}); look inside it")
        finally:
            unlock_and_close(lock)
        _remove_if_empty(root)
    return notes


def _place_file(staged: Path, final: Path, overwrite: bool) -> None:
    require_vacant(final, overwrite)
    if not overwrite:
        try:
            return os.link(staged, final)  # Unlike a rename, this fails if the name was taken a moment ago.
        except OSError:
            require_vacant(final, overwrite)
    return os.replace(staged, final)


def _identity(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _claim(base: Path) -> tuple[Path, int]:
    while True:
        root = base / f"{_PREFIX}{os.urandom(4).hex()}"
        root.mkdir()
        try:
            lock = os.open(root / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:  # Another run took the stage for a stale one before it was locked.
            continue
        take_lock(lock, wait=True)
        if (root / "lock").exists():
            return root, lock
        unlock_and_close(lock)


def _dismantle(root: Path) -> bool:
    """Empty a stage, and say whether a commit had to be undone first."""
    undone = False
    if (root / _JOURNAL).exists():
        undone = _undo_unfinished(root)
        (root / _JOURNAL).unlink()
        sync_folder(root)
    for name in ("new", "old"):
        if (root / name).exists():
            shutil.rmtree(root / name)
    (root / "journal.part").unlink(missing_ok=True)
    with suppress(OSError):  # Windows keeps an open file.
        (root / "lock").unlink()
    return undone


def _remove_if_empty(root: Path) -> None:
    with suppress(OSError):
        if os.listdir(root) == ["lock"] and sys.platform == "win32":
            (root / "lock").unlink()
        root.rmdir()


def _undo_unfinished(root: Path) -> bool:
    """Every step is a rename that the next call can see was made, so this too may be cut short at any point."""
    base, journal = root.parent, json.loads((root / _JOURNAL).read_bytes())
    if journal["version"] != _JOURNAL_VERSION:
        raise ValueError("a newer ckpttool wrote its journal")
    names = [name for name, *_ in journal["new"]]
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in (*names, *journal["old"])):
        raise ValueError("its journal names files outside the folder")
    if not os.path.lexists(root / "new" / names[-1]):
        sync_folder(base)
        return False
    for name, *identity in reversed(journal["new"]):
        if not os.path.lexists(root / "new" / name) and os.path.lexists(base / name):
            if _identity(base / name) != identity:
                raise OSError(f"{name} has changed since")
            os.rename(base / name, root / "new" / name)
    for name in reversed(journal["old"]):
        if os.path.lexists(root / "old" / name):
            if os.path.lexists(base / name):
                raise OSError(f"{name} has been written again since")
            os.rename(root / "old" / name, base / name)
    for folder in {(base / name).parent for name in (*names, *journal["old"])}:
        if folder.exists():
            sync_folder(folder)
    return True
