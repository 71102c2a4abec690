"""Deleting a save from a local file system: whole, or not at all.

Everything is first renamed out of sight or into the trash, which is undone if any step fails. Only then is it erased.
Where that takes several renames, a journal hides the save meanwhile and lets the next prune finish after a kill.
A mount that cannot rename is served as a bucket is, by `storage.journals`.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckpttool.model.errors import CheckpointError
from ckpttool.model.run import Stamp
from ckpttool.storage import journals
from ckpttool.storage.failures import changed_since_plan, from_os_error, os_errors, outside_run, partly_deleted
from ckpttool.storage.journals import JOURNAL_PREFIX, Found, Identities, Journals
from ckpttool.storage.local import trash as trashing
from ckpttool.storage.local.mounts import lacks_rename
from ckpttool.storage.local.steps import (
    ANYTHING,
    bottom_up,
    erase,
    erase_one,
    is_real_folder,
    remove_empty_folders,
    try_to_sync,
    write_file,
)

ASIDE_PREFIX = ".ckpttool-deleting-"
_JOURNAL_VERSION = 1


class _NoRename(Exception):
    """The file system cannot rename this. Nothing has been changed."""


@dataclass(frozen=True)
class _Item:
    name: str  # Relative to the journal's folder.
    size: int
    modified_ns: int
    destination: str | None  # In the trash.

    def is_there(self, run: Path) -> bool:
        """A file that was written again since under the same name is another file, and is left alone."""
        return _identity(run / self.name) == [self.size, self.modified_ns]


class _LocalJournals(Journals):
    version = "mount-1"

    def identities(self, run: Path, paths: Sequence[str]) -> Identities:
        found = {}
        for top in (run / name for name in paths if _is_inside(run, run / name)):
            with os_errors(top):
                for path in bottom_up(top):
                    name = path.relative_to(run).as_posix()
                    if is_real_folder(path):
                        found[f"{name}/"] = list[int]()
                    elif identity := _identity(path):
                        found[name] = identity
        return found

    def delete(self, run: Path, names: Sequence[str]) -> None:
        for name in names:
            with os_errors(run / name):
                erase_one(run / name)

    def read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except FileNotFoundError:  # Another prune has just finished it.
            return b""

    def write(self, path: Path, data: bytes) -> None:
        with os_errors(path.parent):
            write_file(path, data)
        try_to_sync(path.parent)

    def discard(self, path: Path) -> None:
        with os_errors(path):
            if os.path.lexists(path):
                erase_one(path)


_IN_PLACE = _LocalJournals()


def remove(
    run: Path, paths: Sequence[Path], files: Sequence[Path], stamps: Iterable[Stamp], trash: Path | None = None
) -> None:
    for path in paths:
        if not _is_inside(run, path):
            raise outside_run(path, run)
    there = [path for path in dict.fromkeys(paths) if os.path.lexists(path) and set(path.parents).isdisjoint(paths)]
    names = [path.relative_to(run).as_posix() for path in there]
    now = _IN_PLACE.identities(run, names)
    then = {each.path: [each.size, each.modified_ns] for each in stamps}
    for name, identity in now.items():
        if identity and then.get(run / name) != identity:
            raise changed_since_plan(paths[0], name)
    first = [file.relative_to(run).as_posix() for file in files if file.is_relative_to(run)]
    place = None if trash is None else trashing.with_room_for(trash, names)
    try:
        _remove_by_renaming(run, names, place)
    except _NoRename:
        _remove_in_place(run, names, journals.in_order(now, first), place)
    for name in names:
        remove_empty_folders(run, name)


def condemned(folder: Path, names: Iterable[str]) -> set[str]:
    gone: set[str] = set()
    for found in map(_IN_PLACE.find, journals.journals_in(folder, names)):
        if _is_by_renaming(found):
            there = (item.name for item in _items(found) if item.is_there(found.path.parent))
            gone |= {name.removeprefix(found.below) for name in found.here(there)}
        else:
            gone |= _IN_PLACE.condemned(found)
    return gone


def finish_removals(folder: Path) -> list[CheckpointError]:
    problems = []

    def attempt(step: Callable[[Path], None], path: Path) -> None:
        try:
            with os_errors(path):
                step(path)
        except CheckpointError as error:
            problems.append(error)

    names = sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else []
    unfinished = journals.journals_in(folder, names)
    for path in (folder / name for name in names if name.startswith((ASIDE_PREFIX, JOURNAL_PREFIX))):
        attempt(_finish if path in unfinished else erase, path)
    return problems


def _is_inside(folder: Path, path: Path) -> bool:
    return path.name not in ("", "..") and path.parent.resolve().is_relative_to(folder.resolve())


def _identity(path: Path) -> list[int] | None:
    with os_errors(path):
        try:
            status = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
    return [status.st_size, status.st_mtime_ns]


def _aside_in(folder: Path) -> Path:
    return folder / f"{ASIDE_PREFIX}{os.urandom(6).hex()}"


def _remove_by_renaming(run: Path, names: Sequence[str], trash: Path | None) -> None:
    items = [
        _Item(name, identity[0], identity[1], None if trash is None else os.path.abspath(trash / name))
        for name in names
        if (identity := _identity(run / name))
    ]
    if len(items) == 1 and trash is None and not is_real_folder(run / items[0].name):
        _IN_PLACE.delete(run, [items[0].name])
        return
    removal = _Removal(run)
    if len(items) > 1 or (items and trash is not None):
        removal.write_journal(items)
    removal.carry_out(items)


def _remove_in_place(run: Path, names: Sequence[str], files: Identities, trash: Path | None) -> None:
    if trash is not None:
        trashing.copy_in_place(run, list(files), trash)
    try:
        _IN_PLACE.remove(run, names, files)
    except CheckpointError as error:
        if trash is not None and error.cause != "delete_failed":
            trashing.discard_copies(names, trash)
        raise


class _Removal:
    """The steps of one removal by renaming, with what takes each of them back."""

    def __init__(self, run: Path, notices: Iterable[Path] = ()) -> None:
        self._run = run
        self._notices = list(notices)  # The pointers, and then the journal.
        self._undoing: list[Callable[[], object]] = []
        self._asides: list[Path] = []
        self._names: dict[Path, Path] = {}  # What each thing that is set aside was called.

    def write_journal(self, items: Sequence[_Item]) -> None:
        journal = self._run / journals.new_journal_name()
        notices = journals.pointers_to(journal, (item.name for item in items))
        notices[journal] = {"version": _JOURNAL_VERSION, "items": [vars(item) for item in items]}
        with os_errors(self._run):  # Without the right to delete, a journal would stay and hide a whole save.
            self._try_deleting(journal.with_suffix(""))
        for path, fields in notices.items():
            draft = path.with_suffix("")
            self._notices += [draft, path]
            try:
                write_file(draft, json.dumps(fields).encode())
                os.rename(draft, path)
            except OSError as error:
                raise self._undone(self._run / items[0].name, error) from error
            try_to_sync(path.parent)

    def _try_deleting(self, trial: Path) -> None:
        try:
            trial.write_bytes(ANYTHING)
        finally:
            erase(trial)

    def carry_out(self, items: Sequence[_Item]) -> None:
        for item in items:
            path = self._run / item.name
            try:
                if item.destination is None or not self._move_to_trash(path, Path(item.destination)):
                    self._set_aside(path)
            except (OSError, CheckpointError) as error:
                raise self._undone(path, error) from error
        for folder in {self._run, *((self._run / item.name).parent for item in items)}:
            try_to_sync(folder)
        self._erase_asides()

    def _rename(self, source: Path, target: Path) -> None:
        os.rename(source, target)
        self._undoing.append(partial(_rename_back, target, source))

    def _move_to_trash(self, path: Path, wanted: Path) -> bool:
        """Whether it could be renamed. To another file system it is copied, and the source is left for the caller."""
        destination = trashing.with_room_for(wanted.parent, [wanted.name]) / wanted.name
        existing = trashing.make_parents(destination)
        try:
            self._rename(path, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                if isinstance(error, PermissionError) and not os.access(destination.parent, os.W_OK):
                    raise from_os_error(destination.parent, error) from error
                raise
            self._undoing.append(partial(erase, destination))
            trashing.copy_durably(path, destination, existing)
            return False
        try_to_sync(destination.parent)
        return True

    def _set_aside(self, path: Path) -> None:
        """What can be renamed can be deleted, so renaming all in a folder finds an obstacle while nothing is lost."""
        aside, status = _aside_in(self._run), path.lstat()
        self._rename(path, aside)
        self._asides.append(aside)
        self._names[aside] = path
        if is_real_folder(aside):
            try_to_sync(self._run)
            self._undoing.append(partial(_set_times, aside, status))
            for inner in bottom_up(aside)[:-1]:
                try:
                    self._rename(inner, _aside_in(inner.parent))
                except OSError as error:
                    if not isinstance(error, PermissionError):
                        raise
                    raise from_os_error(path / inner.relative_to(aside), error) from error

    def _erase_asides(self) -> None:
        is_whole = True
        for aside in self._asides:
            try:
                for path in bottom_up(aside):
                    erase_one(path)
                    is_whole = False
            except OSError as error:
                if is_whole:
                    raise self._undone(self._names[aside], error) from error
                self._discard_notices()
                raise partly_deleted(from_os_error(aside, error)) from error
        self._discard_notices()

    def _undone(self, path: Path, error: OSError | CheckpointError) -> Exception:
        """Take every step back, and give what to raise."""
        failure = from_os_error(path, error) if isinstance(error, OSError) else error
        try:
            while self._undoing:
                self._undoing.pop()()
        except OSError:
            return partly_deleted(failure)
        self._discard_notices()
        return _NoRename() if isinstance(error, OSError) and lacks_rename(error, _aside_in(self._run)) else failure

    def _discard_notices(self) -> None:
        for path in reversed(self._notices):
            with suppress(CheckpointError):
                _IN_PLACE.discard(path)


def _rename_back(path: Path, original: Path) -> None:
    if os.path.lexists(original):
        raise FileExistsError(errno.EEXIST, "a new save has taken its name")
    os.rename(path, original)


def _set_times(folder: Path, status: os.stat_result) -> None:
    with suppress(OSError):
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


def _is_by_renaming(found: Found) -> bool:
    return isinstance(found.fields, dict) and found.fields.get("version") == _JOURNAL_VERSION


def _items(found: Found) -> list[_Item]:
    run = found.path.parent
    with journals.reading_journal(found.path):
        items = [_Item(**item) for item in found.fields["items"]]
        return [item for item in items if _is_inside(run, run / item.name)]


def _finish(path: Path) -> None:
    found = _IN_PLACE.find(path)
    if not _is_by_renaming(found):
        _IN_PLACE.finish(found)
        return
    run, items = found.path.parent, _items(found)
    left = [item for item in items if item.is_there(run) and found.here([item.name])]
    notices = [*(() if found.below else journals.pointers_to(path, (item.name for item in items))), path]
    is_whole = len(left) == len(items) and not found.below  # If it then cannot go, it is listed again.
    try:
        _Removal(run, notices if is_whole else ()).carry_out(left)
    except _NoRename:
        for item in left:
            trash = None if item.destination is None else Path(item.destination).parents[item.name.count("/")]
            files = journals.in_order(_IN_PLACE.identities(run, [item.name]), ())
            _remove_in_place(run, [item.name], files, trash and trashing.with_room_for(trash, [item.name]))
    for notice in reversed(notices):
        _IN_PLACE.discard(notice)
    for item in left:
        remove_empty_folders(run, item.name)
