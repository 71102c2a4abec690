"""What the two stages of a local file system share."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.resources import Progress
from ckpttool.storage.local.claims import Claim
from ckpttool.storage.local.mounts import copy_in_sequence
from ckpttool.storage.stage import Stage


class LocalStage(Stage):
    def __init__(self, folder: Path, claim: Claim, workshop: Path) -> None:
        self._folder, self._claim, self._workshop = folder, claim, workshop
        self._root, self._base = claim.path, claim.path.parent
        self._missing = folder.relative_to(self._base)  # The folders that the commit will create.
        self._sent: set[str] = set()

    def path(self, name: str) -> Path:
        path = self._workshop / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _left_to_another(self, name: str, target: Path) -> Path:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._sent.add(name)
        return target

    def _transfer(self, name: str, target: Path, progress: Progress | None) -> None:
        if name in self._sent:
            return
        source = self._workshop / name
        size = source.stat().st_size
        target.parent.mkdir(parents=True, exist_ok=True)
        copy_in_sequence(source, target, progress and (lambda done: progress(f"copying {name}", done, size)))
        self._sent.add(name)
        source.unlink()

    def _require_intact(self, files: Sequence[Path]) -> None:
        if not self._claim.is_held or not all(map(os.path.lexists, files)):
            detail = (
                "files were deleted while they were being written, "
                "perhaps by another machine that took this write for dead"
            )
            raise RefusedError(self._folder, "stage_lost", detail, "Write it again")


def missing_folders(base: Path, name: str) -> list[Path]:
    return [parent for parent in Path(name).parents[:-1] if not os.path.lexists(base / parent)]


def remove_if_empty(base: Path, folders: Iterable[str]) -> None:
    for name in folders:
        with suppress(OSError):
            os.rmdir(base / name)


def require_inside(names: Iterable[str]) -> None:
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise ValueError("its journal names files outside the folder")
