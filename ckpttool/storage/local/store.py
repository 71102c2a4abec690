"""The local file system as a `Store`. What only writing needs is imported when something is written."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, not_a_checkpoint
from ckpttool.storage.failures import os_errors
from ckpttool.storage.local.blob import FileBlob

if TYPE_CHECKING:
    from ckpttool.model.notes import Note
    from ckpttool.model.run import Stamp
    from ckpttool.storage.stage import Stage


class LocalStore:
    can_write = can_rename = can_lock = has_links = True
    reads_ahead = False

    def exists(self, path: Path) -> bool:
        return os.path.exists(path)

    def is_dir(self, path: Path) -> bool:
        return os.path.isdir(path)

    def is_link(self, path: Path) -> bool:
        return os.path.islink(path)

    def real_path(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def is_same_file(self, path: Path, other: Path) -> bool:
        try:
            return os.path.samefile(path, other)
        except OSError:
            return False

    def splits_at(self, path: Path, mark: str) -> Iterable[tuple[Path, str]]:
        text = os.fspath(path)
        places = (match.start() for match in re.finditer(re.escape(mark), text))
        return [(Path(text[:at]), text[at + len(mark) :]) for at in places if at]

    def entries(self, folder: Path) -> Iterable[tuple[str, bool]]:
        with os.scandir(folder) as entries:
            for entry in entries:
                yield entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()

    def open(self, path: Path) -> Blob:
        with os_errors(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise not_a_checkpoint(path, "it is a pipe or a device, and only regular files can be read")
        return FileBlob(path, status.st_size, status.st_mtime_ns, os.path.abspath(path))

    def afresh(self, path: Path) -> Path:
        return path

    def forget(self, path: Path) -> None:
        """Nothing is remembered of a local path."""

    def require_room(self, folder: Path, sizes: Sequence[int]) -> None:
        from ckpttool.storage.local.steps import require_space

        require_space(folder, sum(sizes))

    def require_vacant(self, path: Path, overwrite: bool) -> None:
        from ckpttool.storage.local.steps import require_vacant

        require_vacant(path, overwrite)

    def stage(self, folder: Path, names: Sequence[str] = ()) -> AbstractContextManager[Stage]:
        from ckpttool.storage.local.staging import staging

        return staging(folder, names)

    def recover(self, folder: Path) -> list[Note]:
        from ckpttool.storage.local.staging import recover

        return recover(folder)

    def lock(self, folder: Path) -> AbstractContextManager[None]:
        from ckpttool.storage.local.locking import locked

        return locked(folder)

    def remove(
        self,
        run: Path,
        paths: Sequence[Path],
        files: Sequence[Path],
        stamps: Iterable[Stamp],
        trash: Path | None = None,
    ) -> None:
        from ckpttool.storage.local.removal import remove

        remove(run, paths, files, stamps, trash)

    def condemned(self, folder: Path, names: Iterable[str]) -> set[str]:
        from ckpttool.storage.local.removal import condemned

        return condemned(folder, names)

    def finish_removals(self, folder: Path) -> list[CheckpointError]:
        from ckpttool.storage.local.removal import finish_removals

        return finish_removals(folder)
