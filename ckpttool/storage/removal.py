"""What listings and plans need to know of removals, on any store. `Store.remove` does the removing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from ckpttool.model.errors import CheckpointError
from ckpttool.model.run import Stamp
from ckpttool.storage.failures import os_errors
from ckpttool.storage.files import files_under, is_dir, is_link
from ckpttool.storage.journals import JOURNAL_PREFIX
from ckpttool.storage.local.locking import LOCK_PREFIX
from ckpttool.storage.local.removal import ASIDE_PREFIX
from ckpttool.storage.store import store_of

TRASH_MARK = ".ckpttool-trash"


def stamp(path: Path) -> Stamp | None:
    """None if there is nothing there."""
    with os_errors(path):
        try:
            status = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
    return Stamp(path, status.st_size, status.st_mtime_ns, (status.st_dev, status.st_ino), status.st_nlink)


def is_leftover(name: str) -> bool:
    """Whether a prune has been, or still is, at work in the folder that holds this name."""
    return name.startswith((ASIDE_PREFIX, JOURNAL_PREFIX, LOCK_PREFIX))


def condemned(folder: Path, names: Iterable[str]) -> set[str]:
    return store_of(folder).condemned(folder, names)


def finish_removals(folder: Path) -> list[CheckpointError]:
    return store_of(folder).finish_removals(folder)


def remove(run: Path, paths: Sequence[Path], trash: Path | None = None) -> None:
    """Remove a save as it is now, where no plan has listed its files."""
    files = [file for path in paths for file in (files_under(path) if is_dir(path) and not is_link(path) else [path])]
    store_of(run).remove(run, paths, files, [each for each in map(stamp, files) if each is not None], trash)
