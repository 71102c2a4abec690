"""A file that exists only as a plan: its headers are in memory, and its data are ranges of other blobs."""

from __future__ import annotations

import io
from bisect import bisect_right, insort
from pathlib import Path
from typing import Any

from ckpttool.model.blob import Blob

_PAGE = 512


class Spliced(Blob):
    """What is neither written nor spliced in reads as zeros."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._pages: dict[int, bytearray] = {}
        self._starts: list[int] = []
        self._ranges: dict[int, Blob] = {}

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        left = memoryview(data).cast("B")
        self.size = max(self.size, offset + len(left))
        while left:
            number, inside = divmod(offset, _PAGE)
            count = min(_PAGE - inside, len(left))
            self._pages.setdefault(number, bytearray(_PAGE))[inside : inside + count] = left[:count]
            offset, left = offset + count, left[count:]

    def splice_at(self, offset: int, blob: Blob) -> None:
        if blob.size:
            insort(self._starts, offset)
            self._ranges[offset] = blob
            self.size = max(self.size, offset + blob.size)

    def append(self, piece: bytes | Blob) -> None:
        if isinstance(piece, Blob):
            self.splice_at(self.size, piece)
        else:
            self.write_at(self.size, piece)

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            index = bisect_right(self._starts, offset)
            start = self._starts[index - 1] if index else None
            if start is not None and offset < start + self._ranges[start].size:
                count = min(len(out), start + self._ranges[start].size - offset)
                self._ranges[start].read_into(offset - start, out[:count])
            else:
                number, inside = divmod(offset, _PAGE)
                count = min(len(out), _PAGE - inside, *(each - offset for each in self._starts[index : index + 1]))
                out[:count] = self._pages.get(number, bytes(_PAGE))[inside : inside + count]
            offset, out = offset + count, out[count:]


class SplicedFile(io.RawIOBase):
    """For the libraries that write a format's headers to a file object."""

    def __init__(self, blob: Spliced) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._blob.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._blob.size = self._position if size is None else size
        return self._blob.size

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(self._blob.size - self._position, 0)]
        self._blob.read_into(self._position, out)
        self._position += len(out)
        return len(out)

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        self._blob.write_at(self._position, data)
        self._position += len(data)
        return len(data)
