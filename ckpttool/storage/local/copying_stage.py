"""The stage of a mount that cannot rename at all. It commits as a bucket does.

Each file is built in the temporary folder and copied to its own name. The marker of the old files goes first and that
of the new ones comes last, so a mix never passes for a whole. A journal in the stage names the files that are being
added, so that they can be cleared if their marker never comes.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from ckpttool.model.resources import Progress
from ckpttool.storage.local import claims
from ckpttool.storage.local.local_stage import LocalStage, missing_folders, remove_if_empty, require_inside
from ckpttool.storage.local.steps import erase_one, require_vacant, sync_folder, write_file

JOURNAL = "copying.json"
_JOURNAL_VERSION = 1


class CopyingStage(LocalStage):
    builds_elsewhere = True

    def __init__(self, folder: Path, claim: claims.Claim, scratch: Path, names: Sequence[str]) -> None:
        super().__init__(folder, claim, scratch)
        self._names = names
        self._taken = {name for name in names if os.path.lexists(folder / name)}

    def can_undo(self, count: int) -> bool:
        return False

    def delegate(self, name: str) -> Path:
        self._write_journal(self._names)
        require_vacant(self._folder / name, overwrite=False)
        return self._left_to_another(name, self._folder / name)

    def send(self, name: str, progress: Progress | None = None) -> None:
        """Files that replace others wait in the temporary folder, so that the old ones stay for as long as they can."""
        if not self._taken and name in self._names[:-1]:
            self._write_journal(self._names)
            require_vacant(self._folder / name, overwrite=False)
            self._transfer(name, self._folder / name, progress)

    def commit(self, names: Sequence[str], *, remove: Sequence[str] = (), overwrite: bool = False) -> None:
        folder = self._folder
        others = (name for name in (names[-1], *remove, *names[:-1]) if name not in self._sent)
        displaced = [name for name in others if os.path.lexists(folder / name)]
        for name in displaced:
            require_vacant(folder / name, overwrite)
        self._write_journal(names)
        for name in displaced:
            erase_one(folder / name)
        for name in names[:-1]:
            self._transfer(name, folder / name, None)
        self._require_intact([folder / name for name in names[:-1]])
        self._transfer(names[-1], folder / names[-1], None)
        sync_folder(folder)

    def abandon(self) -> None:
        """Take away what was sent if the marker was not, unless it has replaced files and may be all there is."""
        if (self._root / JOURNAL).exists():
            journal = json.loads((self._root / JOURNAL).read_bytes() or "null")
            if journal is not None:
                sent = [(self._missing / name).as_posix() for name in self._sent]
                if not os.path.lexists(self._base / journal["marker"]):
                    _clear(self._base, [name for name in journal["added"] if name in sent], journal["folders"])
            erase_one(self._root / JOURNAL)

    def _write_journal(self, names: Sequence[str]) -> None:
        if not (self._root / JOURNAL).exists():
            paths = [(self._missing / name).as_posix() for name in names]
            is_new = not any(os.path.lexists(self._base / name) for name in paths)
            folders = {str(each) for name in paths for each in missing_folders(self._base, name)}
            journal = {
                "version": _JOURNAL_VERSION,
                "marker": paths[-1],
                "added": paths[:-1] if is_new else [],
                "folders": sorted(folders, reverse=True),
            }
            write_file(self._root / JOURNAL, json.dumps(journal).encode())


def undo_unfinished(root: Path) -> bool:
    """Clear what a dead writer had added, unless a marker vouches for it or another has written it since."""
    base, journal = root.parent, json.loads((root / JOURNAL).read_bytes() or "null")
    if journal is None:
        return False
    if journal["version"] != _JOURNAL_VERSION:
        raise ValueError("a newer ckpttool wrote its journal")
    require_inside([journal["marker"], *journal["added"], *journal["folders"]])
    if os.path.lexists(base / journal["marker"]):
        return False
    died_by = claims.last_sign_of_life(root) + 2 * claims.BEAT_SECONDS
    there = [name for name in journal["added"] if os.path.lexists(base / name)]
    its_own = [name for name in there if (base / name).lstat().st_mtime <= died_by]
    _clear(base, its_own, journal["folders"])
    return bool(its_own)


def _clear(base: Path, files: Sequence[str], folders: Sequence[str]) -> None:
    for name in files:
        erase_one(base / name)
    remove_if_empty(base, folders)
