"""The size of every file under a folder, and how much of a checkpoint's files each role takes."""

from __future__ import annotations

import stat
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.adapters.common.filenames import may_hold_tensors
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.run import Entry
from ckpttool.model.ties import untied
from ckpttool.ops.du.records import SHARES
from ckpttool.storage.failures import from_os_error
from ckpttool.storage.files import is_folder, is_link, list_folder

_MANY_FILES = 1000


@dataclass
class Sizes:
    """Links are neither followed nor counted, and of the hard links of one file only the first is."""

    notes: list[Note]  # What cannot be listed gets one.
    files: int = 0
    # By file. In a folder of very many, those that cannot hold tensors are summed under the folder's own path.
    bytes: dict[Path, int] = field(default_factory=dict)
    _linked: set[tuple[int, int]] = field(default_factory=set)

    def add(self, root: Path) -> None:
        pending = [root] if is_folder(root) else []
        if not pending:
            self._add_file(root, root)
        while pending:
            folder = pending.pop()
            try:
                listing = list_folder(folder)
                pending += [folder / name for name in reversed(listing.folders) if not is_link(folder / name)]
            except CheckpointError as error:
                self._note(error)
                continue
            is_crowded = len(listing.files) > _MANY_FILES
            for name in listing.files:
                file = folder / name
                self._add_file(file, folder if is_crowded and not may_hold_tensors(name) else file)

    def of(self, save: Entry) -> int:
        folders = {file.parent for file in save.files} if save.is_folder else ()
        return sum(self.bytes.get(path, 0) for path in (*save.files, *folders))

    def _add_file(self, file: Path, key: Path) -> None:
        try:
            status = file.lstat()
        except (OSError, CheckpointError) as error:
            self._note(from_os_error(file, error) if isinstance(error, OSError) else error)
            return
        if stat.S_ISLNK(status.st_mode) or (status.st_dev, status.st_ino) in self._linked:
            return
        if status.st_nlink > 1:  # Stores and some mounts number no files.
            self._linked.add((status.st_dev, status.st_ino))
        self.files += 1
        self.bytes[key] = self.bytes.get(key, 0) + status.st_size

    def _note(self, error: CheckpointError) -> None:
        self.notes += [Note.of(error)] * (error.cause != "not_found")  # A live job may have rotated it away.


def shares_of(save: Entry, parts: Sequence[Checkpoint]) -> dict[Path, Counter[str]]:
    """By file, the bytes of weights, optimizer state and averages. Tied tensors count once, for the first role."""
    sizes = {each.path: each.size for each in save.stamps}
    shares: dict[Path, Counter[str]] = {}
    for tensor in untied(tensor for part in parts for tensor in part.tensors):
        blobs = tensor.source.blobs() if tensor.source and tensor.role in SHARES[:-1] else ()
        stored = sum(blob.size for blob in blobs)
        for blob in blobs if stored else ():  # A view has only a part of its storage, and a sparse tensor is smaller.
            shares.setdefault(blob.path, Counter())[tensor.role] += min(tensor.nbytes, stored) * blob.size // stored
    return {file: _within(held, sizes[file]) for file, held in shares.items() if file in sizes}


def _within(shares: Counter[str], size: int) -> Counter[str]:
    """Compressed tensors, and views that overlap, add up to more than their file."""
    total = shares.total()
    return shares if total <= size else Counter({role: each * size // total for role, each in shares.items()})
