"""The local file system as a `Store`."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckpttool.model.blob import Blob
from ckpttool.model.errors import not_a_checkpoint
from ckpttool.storage.failures import os_errors
from ckpttool.storage.local import locking, removal, staging, steps
from ckpttool.storage.local.blob import FileBlob


class LocalStore:
    can_write = can_rename = can_lock = has_links = True
    reads_ahead = False

    require_vacant = staticmethod(steps.require_vacant)
    stage = staticmethod(staging.staging)
    recover = staticmethod(staging.recover)
    lock = staticmethod(locking.locked)
    remove = staticmethod(removal.remove)
    condemned = staticmethod(removal.condemned)
    finish_removals = staticmethod(removal.finish_removals)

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
            return [(entry.name, os.path.isdir(entry)) for entry in entries]

    def open(self, path: Path) -> Blob:
        with os_errors(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise not_a_checkpoint(path, "it is not a regular file, and a pipe or device cannot be read by range")
        return FileBlob(path, status.st_size, status.st_mtime_ns, os.path.abspath(path))

    def afresh(self, path: Path) -> Path:
        return path

    def forget(self, path: Path) -> None:
        """Nothing is remembered of a local path."""

    def require_room(self, folder: Path, sizes: Sequence[int]) -> None:
        steps.require_space(folder, sum(sizes))
