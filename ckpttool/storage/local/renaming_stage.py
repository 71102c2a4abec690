"""The stage of a file system that can rename files: a crash leaves the destination as it was, or complete.

One file or one new folder appears by a single rename. Several files enter a folder under a journal, by which a commit
that was cut short is undone.

    STAGE/new/          the files being written
          old/          the files that they have displaced
          journal.json  there only while files are being moved
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from ckpttool.model.resources import Progress
from ckpttool.storage.local.claims import Claim
from ckpttool.storage.local.local_stage import LocalStage, missing_folders, remove_if_empty, require_inside
from ckpttool.storage.local.mounts import lacks_rename
from ckpttool.storage.local.steps import require_vacant, sync_folder, sync_tree, write_file

JOURNAL = "journal.json"
_JOURNAL_VERSION = 1


class RenamingStage(LocalStage):
    def __init__(self, folder: Path, claim: Claim, scratch: Path | None) -> None:
        """`scratch` is where to build the files, if the file system takes writes only in sequence."""
        self._new = claim.path / "new" / folder.relative_to(claim.path.parent)
        super().__init__(folder, claim, scratch or self._new)
        self.builds_elsewhere = scratch is not None

    def can_undo(self, count: int) -> bool:
        return True

    def delegate(self, name: str) -> Path:
        return self._left_to_another(name, self._new / name)

    def send(self, name: str, progress: Progress | None = None) -> None:
        if self.builds_elsewhere:
            self._transfer(name, self._new / name, progress)

    def commit(self, names: Sequence[str], *, remove: Sequence[str] = (), overwrite: bool = False) -> None:
        for name in names:
            self.send(name)
        self._require_intact([self._new / name for name in names])
        sync_tree(self._root / "new")
        if self._missing.parts:
            self._commit_folder(names)
        elif len(names) == 1 and not remove and (self._base / names[0]).parent == self._base:
            _place_file(self._new / names[0], self._base / names[0], overwrite)
        else:
            self._commit_several(names, remove, overwrite)
        sync_folder(self._base)

    def _commit_folder(self, names: Sequence[str]) -> None:
        top = self._missing.parts[0]
        require_vacant(self._base / top, overwrite=False)
        try:
            os.rename(self._root / "new" / top, self._base / top)
        except OSError as error:
            if not lacks_rename(error, self._root / "trial"):
                raise
            self._commit_several([(self._missing / name).as_posix() for name in names], (), overwrite=False)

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
            "folders": sorted({str(each) for name in names for each in missing_folders(base, name)}, reverse=True),
        }
        for name in displaced:
            (root / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(root / "journal.part", json.dumps(journal).encode())
        os.rename(root / "journal.part", root / JOURNAL)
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


def undo_unfinished(root: Path) -> bool:
    """Every step is a rename that the next call can see was made, so this too may be cut short at any point."""
    base, journal = root.parent, json.loads((root / JOURNAL).read_bytes())
    if journal["version"] != _JOURNAL_VERSION:
        raise ValueError("a newer ckpttool wrote its journal")
    names = [name for name, *_ in journal["new"]]
    require_inside([*names, *journal["old"], *journal.get("folders", ())])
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
    remove_if_empty(base, journal.get("folders", ()))
    for folder in {(base / name).parent for name in (*names, *journal["old"])}:
        if folder.exists():
            sync_folder(folder)
    return True
