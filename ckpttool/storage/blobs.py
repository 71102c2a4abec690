"""Blobs made from other blobs or from memory, and a file object over any of them."""

from __future__ import annotations

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.errors import require_within


@dataclass(frozen=True, slots=True)
class Slice(Blob):
    path: Path
    size: int
    parent: Blob
    start: int

    def read_into(self, offset: int, out: memoryview) -> None:
        self.parent.read_into(self.start + offset, out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        self.parent.gather((self.start + offset for offset in offsets), size, out)

    @property
    def position(self) -> int:
        return self.parent.position + self.start

    @property
    def sequential(self) -> bool:
        return self.parent.sequential

    def enclosing(self) -> tuple[Blob, int]:
        blob, offset = self.parent.enclosing()
        return blob, offset + self.start


def slice_of(parent: Blob, start: int, size: int, what: str) -> Blob:
    require_within(parent.path, what, start + size, parent.size)
    return Slice(parent.path, size, parent, start)


class MemoryBlob(Blob):
    """Bytes that had to be decoded whole. Two are equal only if they are one object, as memory is."""

    __slots__ = ("data", "path", "size")

    def __init__(self, path: Path, data: bytes | bytearray) -> None:
        self.path, self.size, self.data = path, len(data), data

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = memoryview(self.data)[offset : offset + len(out)]


class _RawReader(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(self._blob.size - self._position, 0)]
        if len(out):
            self._blob.read_into(self._position, out)
        self._position += len(out)
        return len(out)


def stream(blob: Blob, buffer_size: int = 1 << 16) -> io.BufferedReader:
    """A seekable file object, for parsers that want one."""
    return io.BufferedReader(_RawReader(blob), buffer_size)
