"""The journals of removals, and removal on a store that cannot rename a save out of sight.

There, a journal first names every file. The file that marks the save as complete then goes by itself, so that no other
tool takes what is left for whole, and the rest follow. The journal counts only once that first file has gone, so one
that is left behind never hides a whole save.

A journal lies in the run's folder. Each other folder that holds a part of the save gets a pointer to it, of the same
name and written before it, so that a listing of that folder alone finds it too.
"""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.storage.failures import partly_deleted
from ckpttool.storage.outages import Outage

OUR_PREFIX = ".ckpttool-"
JOURNAL_PREFIX = ".ckpttool-prune-"
POINTER_VERSION = "pointer-1"

Identities = Mapping[str, list[Any]]  # For each file's name, values that change when it is written again.


def new_journal_name() -> str:
    return f"{JOURNAL_PREFIX}{os.urandom(6).hex()}.json"


def journals_in(folder: Path, names: Iterable[str]) -> list[Path]:
    return [folder / name for name in names if name.startswith(JOURNAL_PREFIX) and name.endswith(".json")]


def pointers_to(journal: Path, names: Iterable[str]) -> dict[Path, dict[str, Any]]:
    """Where the pointers for a save with these paths lie, and what each holds."""
    folders = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
    return {
        journal.parent / folder / journal.name: {"version": POINTER_VERSION, "up": len(folder.parts)}
        for folder in sorted(folders)
    }


@contextmanager
def reading_journal(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        why = error.detail if isinstance(error, CheckpointError) else error
        remedy = "Finish with the ckpttool that wrote it; or delete it, and look over what the run then lists"
        raise RefusedError(path, "bad_journal", f"this prune journal cannot be read ({why})", remedy) from error


@dataclass(frozen=True)
class Found:
    """A journal, as it was found in a folder: its own, or one below that points to it."""

    path: Path
    fields: Any  # None if the journal has gone, or was never written.
    below: str = ""  # The way from the journal's folder to where it was found, with a closing slash.

    def here(self, names: Iterable[str]) -> list[str]:
        """Those of the journal's names that lie where it was found."""
        return [name for name in names if name.startswith(self.below)]


class Journals(ABC):
    """Removal in place, from the few steps that a store must supply. Names are relative to the run."""

    version: str  # A copy of a run on another kind of store must not act on its journals.

    @abstractmethod
    def identities(self, run: Path, paths: Sequence[str]) -> Identities:
        """Of every file that is, or is in, one of these paths. The name of a folder's own entry ends in a slash."""

    @abstractmethod
    def delete(self, run: Path, names: Sequence[str]) -> None:
        """One that is gone already is no error."""

    @abstractmethod
    def read(self, path: Path) -> bytes:
        """Empty if there is no such file."""

    @abstractmethod
    def write(self, path: Path, data: bytes) -> None: ...

    @abstractmethod
    def discard(self, path: Path) -> None:
        """Delete a journal, if it is there."""

    def find(self, path: Path) -> Found:
        with reading_journal(path):
            fields = json.loads(self.read(path) or "null")
            if fields is None or fields["version"] != POINTER_VERSION:
                return Found(path, fields)
            folder = path.parent.resolve()
            journal = folder.parents[fields["up"] - 1] / path.name
            below = f"{folder.relative_to(journal.parent).as_posix()}/"
            return Found(journal, json.loads(self.read(journal) or "null"), below)

    def remove(self, run: Path, paths: Sequence[str], files: Identities) -> None:
        """`files` are in the order in which to delete them."""
        names = list(files)
        if len(names) <= 1:
            self.delete(run, names)
            return
        journal = run / new_journal_name()
        notices = pointers_to(journal, paths) | {journal: {"version": self.version, "paths": paths, "files": files}}
        self.discard(journal)  # Without the right to delete, this fails before anything is left behind.
        try:
            for path, fields in notices.items():
                self.write(path, json.dumps(fields).encode())
            self.delete(run, names[:1])
        except CheckpointError:
            with suppress(CheckpointError, Outage):
                if self.identities(run, names[:1]):  # Else it did go, and only the answer was lost.
                    self._discard_all(notices)
            raise
        self._delete_rest(run, names[1:])
        self._discard_all(notices)

    def condemned(self, found: Found) -> set[str]:
        paths, left = self._left(found)
        return {name.removeprefix(found.below) for name in found.here(paths)} if left else set()

    def finish(self, found: Found) -> None:
        """Delete what is left where the journal was found, and then the journal or the pointer that was found."""
        paths, left = self._left(found)
        self._delete_rest(found.path.parent, found.here(left))
        if not found.below:
            self._discard_all(pointers_to(found.path, paths))
        self.discard(found.path.parent / found.below / found.path.name)

    def _left(self, found: Found) -> tuple[list[str], list[str]]:
        """The save's paths, and its files that are still to be deleted: none if it is whole, or was written again."""
        if found.fields is None:
            return [], []
        with reading_journal(found.path):
            paths, files = self.contents(found.fields)
            if any({"", ".", ".."} & set(name.removesuffix("/").split("/")) for name in (*paths, *files.keys())):
                raise ValueError("it names files outside the folder")
        now = self.identities(found.path.parent, paths)
        is_begun = next(iter(files), None) not in now
        is_same = all(files.get(name) == identity for name, identity in now.items())
        return paths, [name for name in files if name in now] if is_begun and is_same else []

    def contents(self, fields: Any) -> tuple[list[str], Identities]:
        if fields["version"] != self.version:
            raise ValueError(f"it is of version {fields['version']}")
        return fields["paths"], fields["files"]

    def _delete_rest(self, run: Path, names: Sequence[str]) -> None:
        try:
            self.delete(run, names)
        except CheckpointError as error:
            raise partly_deleted(error) from error

    def _discard_all(self, paths: Iterable[Path]) -> None:
        for path in reversed(list(paths)):
            with suppress(CheckpointError):  # It no longer hides anything, and the next prune tries again.
                self.discard(path)


def in_order(now: Identities, first: Iterable[str]) -> Identities:
    """The files in `first` in that order, then any others, then the folders from the deepest up."""
    names = [name for name in first if name in now]
    names += sorted(now.keys() - names, key=lambda name: (name.endswith("/"), -len(name), name))
    return {name: now[name] for name in names}
