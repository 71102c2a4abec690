"""What every place that holds files provides: a disk, a mount, a bucket or a web server.

A store declares what it can do, so that no caller asks what it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.storage.local.store import LocalStore

if TYPE_CHECKING:
    from ckpttool.model.run import Stamp
    from ckpttool.storage.stage import Stage


class Store(Protocol):
    can_write: bool  # And delete.
    can_rename: bool  # So that it can have a trash. A mount that turns out not to is served by copying.
    can_lock: bool
    has_links: bool
    reads_ahead: bool  # It is read in large ranges, so reading in order is cheap and skipping about is dear.

    def exists(self, path: Path) -> bool: ...

    def is_dir(self, path: Path) -> bool: ...

    def is_link(self, path: Path) -> bool: ...

    def real_path(self, path: Path) -> Path: ...

    def is_same_file(self, path: Path, other: Path) -> bool:
        """Both are paths of this store."""

    def splits_at(self, path: Path, mark: str) -> Iterable[tuple[Path, str]]:
        """The path before each place where `mark` stands, and the text after it."""

    def entries(self, folder: Path) -> Iterable[tuple[str, bool]]:
        """Each name in a folder, and whether it is a folder."""

    def open(self, path: Path) -> Blob:
        """The file as it is now. Reading it after it has changed is an error."""

    def afresh(self, path: Path) -> Path:
        """The same place, with nothing remembered of it."""

    def forget(self, path: Path) -> None:
        """Make the next question about this path, or one derived from it, go to the store."""

    def require_vacant(self, path: Path, overwrite: bool) -> None:
        """Raise unless a file may be written under this name."""

    def require_room(self, folder: Path, sizes: Sequence[int]) -> None:
        """Raise if files of these sizes are known not to fit."""

    def stage(self, folder: Path, names: Sequence[str] = ()) -> AbstractContextManager[Stage]:
        """For files that belong in `folder`, which need not exist. What is not committed is thrown away.

        `names` are those that will be committed, where they are known. They let some stages save room.
        """

    def recover(self, folder: Path) -> list[Note]:
        """Clear what killed writers left on their way into this folder, which need not exist. Says what it did."""

    def lock(self, folder: Path) -> AbstractContextManager[None]:
        """Wait until no other process holds the folder. Without `can_lock` it waits for nothing."""

    def remove(
        self,
        run: Path,
        paths: Sequence[Path],
        files: Sequence[Path],
        stamps: Iterable[Stamp],
        trash: Path | None = None,
    ) -> None:
        """Delete one save, or move it to the same place under `trash`. Killed, it is listed whole or not at all.

        `paths` are its files and folders, anywhere below `run`. `files` are all the files in them, those that mark it
        as complete first. Nothing is touched unless each file that is there still has its stamp.
        After an error the save is whole and listed, unless the cause is `delete_failed`.
        """

    def condemned(self, folder: Path, names: Iterable[str]) -> set[str]:
        """What an unfinished removal has already taken out of a folder whose files have these names."""

    def finish_removals(self, folder: Path) -> list[CheckpointError]:
        """Complete what killed or failed removals began, and give what could not be. The caller holds the lock."""


_LOCAL: Store = LocalStore()


def store_of(path: Path) -> Store:
    """A URL's path carries its store with it."""
    return getattr(path, "store", _LOCAL)
