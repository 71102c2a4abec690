"""The size of every file under a folder, and how much of a checkpoint's files each role takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.run import Entry, Stamp
from ckpttool.model.tensor import untied
from ckpttool.ops.du.records import SHARES
from ckpttool.runs.stripping import parts_of
from ckpttool.storage.files import is_folder, is_link, list_folder
from ckpttool.storage.removal import stamp


def stamps_under(root: Path, notes: list[Note]) -> Iterator[Stamp]:
    """Links are neither followed nor counted. What cannot be listed gets a note."""
    pending = [(root, is_folder(root))]
    while pending:
        path, is_a_folder = pending.pop()
        try:
            if path != root and is_link(path):
                continue
            if is_a_folder:
                listing = list_folder(path)
                pending += [(path / name, True) for name in reversed(listing.folders)]
                pending += [(path / name, False) for name in reversed(listing.files)]
            elif (found := stamp(path)) is not None:
                yield found
        except CheckpointError as error:
            notes += [Note.of(error)] * (error.cause != "not_found")  # A live job may have rotated it away.


def shares_of(save: Entry, max_memory: int) -> dict[Path, Counter[str]]:
    """By file, the bytes of weights, optimizer state and averages. Tied tensors count once, for the first role."""
    sizes = {each.path: each.size for each in save.stamps}
    shares: dict[Path, Counter[str]] = {}
    for tensor in untied(tensor for part in parts_of(save, max_memory) for tensor in part.tensors):
        blobs = tensor.source.blobs() if tensor.source and tensor.role in SHARES[:-1] else ()
        stored = sum(blob.size for blob in blobs)
        for blob in blobs if stored else ():  # A view has only a part of its storage, and a sparse tensor is smaller.
            shares.setdefault(blob.path, Counter())[tensor.role] += min(tensor.nbytes, stored) * blob.size // stored
    return {file: _within(held, sizes[file]) for file, held in shares.items() if file in sizes}


def _within(shares: Counter[str], size: int) -> Counter[str]:
    """Compressed tensors, and views that overlap, add up to more than their file."""
    total = shares.total()
    return shares if total <= size else Counter({role: each * size // total for role, each in shares.items()})
