"""Deleting a checkpoint so that, killed at any moment, it is listed whole or not at all.

A folder is renamed aside before it is emptied. Several files are first named in a journal, which hides them from
listings. `finish_removals` completes both.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.run import Stamp
from ckpttool.storage.files import is_remote, list_folder, os_errors, require_writable
from ckpttool.storage.writing import nearest_existing, sync_folder, sync_tree, write_file

OUR_PREFIX = ".ckpttool-"
TRASH_MARK = ".ckpttool-trash"
_ASIDE = ".ckpttool-deleting-"
_JOURNAL = ".ckpttool-prune-"
_JOURNAL_VERSION = 1


def stamp(path: Path) -> Stamp | None:
    """None if there is nothing there."""
    with os_errors(path):
        try:
            status = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
    return Stamp(path, status.st_size, status.st_mtime_ns, (status.st_dev, status.st_ino), status.st_nlink)


@dataclass(frozen=True)
class _Item:
    name: str  # Relative to the journal's folder.
    size: int
    modified_ns: int
    destination: str | None  # In the trash.

    def is_there(self, folder: Path) -> bool:
        """A file that was written again since under the same name is another file, and is left alone."""
        now = stamp(folder / self.name)
        return now is not None and (now.size, now.modified_ns) == (self.size, self.modified_ns)


def is_leftover(name: str) -> bool:
    return name.startswith((_ASIDE, _JOURNAL))


def _is_inside(folder: Path, path: Path) -> bool:
    return path.name not in ("", "..") and path.parent.resolve().is_relative_to(folder.resolve())


def _read_journal(path: Path) -> list[_Item]:
    try:
        journal = json.loads(path.read_text(encoding="utf-8"))
        if journal["version"] != _JOURNAL_VERSION:
            raise ValueError(f"version {journal['version']}")
        items = [_Item(**item) for item in journal["items"]]
        return [item for item in items if _is_inside(path.parent, path.parent / item.name)]
    except FileNotFoundError:  # Another prune has just finished it.
        return []
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise bad_journal(path, error) from error


def bad_journal(path: Path, error: Exception) -> RefusedError:
    remedy = "Finish with the ckpttool that wrote it; or delete it, and look over what the run then lists"
    return RefusedError(path, "bad_journal", f"this prune journal cannot be read ({error})", remedy)


def journal_name() -> str:
    return f"{_JOURNAL}{os.urandom(6).hex()}"


def journals_in(folder: Path, names: Iterable[str]) -> list[Path]:
    return [folder / name for name in names if name.startswith(_JOURNAL) and name.endswith(".json")]


def condemned(folder: Path, names: Iterable[str]) -> set[str]:
    """The names in a folder that an unfinished removal has already taken out of the run."""
    if is_remote(folder):
        require_writable(folder)
        from ckpttool.storage.remote.deletion import condemned_remote

        return condemned_remote(folder, names)
    return {item.name for path in journals_in(folder, names) for item in _read_journal(path) if item.is_there(folder)}


def remove(folder: Path, paths: Sequence[Path], trash: Path | None = None) -> None:
    """Delete one checkpoint's files in order, or its folder; or move them to the same places under `trash`."""
    for path in paths:
        if not _is_inside(folder, path):
            raise RefusedError(path, "outside_run", f"it lies outside {folder}", "Delete it yourself if you mean to")
    stamps = [each for each in map(stamp, paths) if each is not None]
    names = [each.path.relative_to(folder).as_posix() for each in stamps]
    if trash is not None:
        trash = _with_room_for(trash, names)
    items = [
        _Item(name, each.size, each.modified_ns, None if trash is None else os.path.abspath(trash / name))
        for name, each in zip(names, stamps, strict=True)
    ]
    if len(items) == 1 and trash is None:
        _dispose(folder, items[0])
    elif items:
        _finish(_write_journal(folder, items))


def finish_removals(folder: Path) -> None:
    """Complete what a killed prune began. The caller holds the folder's lock."""
    if is_remote(folder):
        from ckpttool.storage.remote.deletion import finish_remote

        finish_remote(folder)
        return
    for journal in journals_in(folder, list_folder(folder).files):
        _finish(journal)
    listing = list_folder(folder)
    for name in filter(is_leftover, (*listing.files, *listing.folders)):
        with os_errors(folder / name):
            _erase(folder / name)


def _with_room_for(trash: Path, names: Sequence[str]) -> Path:
    """Nothing in the trash is replaced: a checkpoint whose name is taken goes to a numbered subfolder."""
    place, number = trash, 1
    while any(os.path.lexists(place / name) for name in names):
        number += 1
        place = trash / str(number)
    return place


def _write_journal(folder: Path, items: Sequence[_Item]) -> Path:
    draft = folder / journal_name()
    with os_errors(draft):
        write_file(draft, json.dumps({"version": _JOURNAL_VERSION, "items": [vars(item) for item in items]}).encode())
        journal = draft.with_name(f"{draft.name}.json")
        os.rename(draft, journal)
    _try_to_sync(folder)
    return journal


def _finish(journal: Path) -> None:
    folder = journal.parent
    for item in _read_journal(journal):
        if item.is_there(folder):
            _dispose(folder, item)
    _try_to_sync(folder)
    with os_errors(journal):
        os.unlink(journal)


def _dispose(folder: Path, item: _Item) -> None:
    path = folder / item.name
    with os_errors(path):
        is_gone = item.destination is not None and _move_to_trash(path, Path(item.destination))
        if not is_gone:  # Once it is gone, whatever has its name is a new save.
            _delete(folder, path)
    for parent in Path(item.name).parents[:-1]:
        with suppress(OSError):  # Only a folder that this leaves empty.
            os.rmdir(folder / parent)


def _delete(folder: Path, path: Path) -> None:
    if _is_real_folder(path):
        aside = folder / f"{_ASIDE}{os.urandom(6).hex()}"
        os.rename(path, aside)
        _try_to_sync(folder)
        path = aside
    _erase(path)


def _move_to_trash(path: Path, wanted: Path) -> bool:
    """Whether it could be renamed. To another file system it is copied, and the source is left for the caller."""
    destination = _with_room_for(wanted.parent, [wanted.name]) / wanted.name
    existing = nearest_existing(destination.parent)
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.rename(path, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with os_errors(destination):
            _copy_durably(path, destination, existing)
        return False
    _try_to_sync(destination.parent)
    return True


def _copy_durably(path: Path, destination: Path, top: Path) -> None:
    """It is about to be the only copy, so every sync must succeed, up to that of the folder `top`."""
    partial = destination.with_name(f"{OUR_PREFIX}moving-{destination.name}")
    _erase(partial)
    if _is_real_folder(path):
        shutil.copytree(path, partial, symlinks=True, copy_function=_copy_synced)
        sync_tree(partial)
    else:
        _copy_synced(path, partial)
    os.rename(partial, destination)
    for folder in destination.parents:
        if folder.is_relative_to(top):
            sync_folder(folder)


def _copy_synced(source: str | Path, destination: str | Path) -> None:
    if os.path.islink(source):
        os.symlink(os.readlink(source), destination)
        return
    shutil.copyfile(source, destination)
    with open(destination, "rb+") as file:
        os.fsync(file.fileno())
    shutil.copystat(source, destination)


def _is_real_folder(path: Path) -> bool:
    return os.path.lexists(path) and stat.S_ISDIR(path.lstat().st_mode)


def _erase(path: Path) -> None:
    if _is_real_folder(path):
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _try_to_sync(folder: Path) -> None:
    with suppress(OSError):  # A removal must work on a full disk, and one that is undone loses nothing.
        sync_folder(folder)
