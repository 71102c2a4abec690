"""The bytes of one entry of a bundle, with the CRC-32C that the index has for them."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.containers.cursor import Budget, Cursor
from ckpttool.containers.protobuf import read_varint
from ckpttool.model.blob import Blob
from ckpttool.model.crc_kinds import CRC32C, CrcKind
from ckpttool.sources.dense import Contiguous
from ckpttool.sources.sharded import Joined, Stretch
from ckpttool.storage.blobs import MemoryBlob

_LONGEST_VARINT = 10
_BYTES_PER_STRING, _BYTES_PER_VARIANT = 50, 1000


@dataclass(frozen=True, slots=True)
class Record(Blob):
    path: Path
    size: int
    stored: Blob
    checksum: int
    name: str = field(compare=False)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.stored.read_into(offset, out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        self.stored.gather(offsets, size, out)

    @property
    def crc(self) -> int:
        return self.checksum

    @property
    def crc_kind(self) -> CrcKind:
        return CRC32C

    @property
    def label(self) -> str:
        return f"entry {self.name}"

    @property
    def position(self) -> int:
        return self.stored.position


@dataclass(frozen=True, slots=True)
class _Chain(Blob):
    path: Path
    size: int
    parts: Joined

    @classmethod
    def of(cls, path: Path, blobs: Sequence[Blob]) -> _Chain:
        parts = Joined.of([Stretch(Contiguous(blob, 0, 1), 0, blob.size) for blob in blobs], 1)
        return cls(path, parts.length, parts)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.parts.read_into(offset, out)


def _length(cursor: Cursor) -> int:
    start = cursor.file.tell()
    value, used = read_varint(cursor.file.read(_LONGEST_VARINT), 0)
    cursor.file.seek(start + used)
    return value


def strings_as_summed(stored: Blob, count: int, budget: Budget) -> tuple[Blob, list[int]]:
    """What the CRC of a string tensor covers, and each text's length. The texts are at the end of it.

    The lengths are stored as varints, and summed as numbers of a fixed size.
    """
    cursor = Cursor(stored, "a string tensor")
    cursor.require(count)
    budget.hold(count * _BYTES_PER_STRING)
    lengths = [_length(cursor) for _ in range(count)]
    if 4 + sum(lengths) != cursor.left:
        raise ValueError("the lengths of its strings do not add up")
    fixed = b"".join(struct.pack("<Q" if length >> 32 else "<I", length) for length in lengths)
    return _Chain.of(stored.path, [MemoryBlob(stored.path, fixed), cursor.leave(cursor.left)]), lengths


def variants_as_summed(stored: Blob, count: int, budget: Budget) -> Blob:
    """The same for variants, such as the state of an iterator. Each is a length, its bytes and four more."""
    cursor, parts = Cursor(stored, "a variant tensor"), []
    for _ in range(count):
        budget.hold(_BYTES_PER_VARIANT)
        length = _length(cursor)
        parts += [MemoryBlob(stored.path, struct.pack("<Q", length)), cursor.leave(length + 4)]
    return _Chain.of(stored.path, parts)
