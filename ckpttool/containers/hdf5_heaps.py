"""Checking each global heap of an HDF5 file just before the library parses it.

The library steps through a heap by the sizes of its objects. At a size of zero, which an unfinished copy leaves, it
loops for ever in C, where not even Ctrl-C reaches it.
"""

from __future__ import annotations

import io
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt
from ckpttool.storage.blobs import stream

_SIGNATURE = b"GCOL\x01"
_BUFFER_BYTES = 1 << 14


class HeapChecker(io.RawIOBase):
    """The file object that h5py is given. The library reads each heap from its first byte."""

    def __init__(self, file: Blob) -> None:
        self._file, self._stream = file, stream(file, _BUFFER_BYTES)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._stream.tell()
        count = self._stream.readinto(buffer)
        if bytes(memoryview(buffer).cast("B")[: min(count, len(_SIGNATURE))]) == _SIGNATURE:
            self._require_walkable(start)
            self._stream.seek(start + count)
        return count

    def _number_at(self, position: int, size: int) -> int:
        self._stream.seek(position)
        return int.from_bytes(self._stream.read(size), "little")

    def _require_walkable(self, start: int) -> None:
        width = self._number_at(14 if self._number_at(8, 1) < 2 else 10, 1)  # Of a length, from the superblock.
        header = _padded(8 + width)  # The heap's and each object's are of one size.
        position, end = start + header, start + self._number_at(start + 8, width)
        while position + header <= end:
            is_free_space, size = self._number_at(position, 2) == 0, self._number_at(position + 8, width)
            step = size if is_free_space else header + _padded(size)
            if not header <= step <= end - position:
                raise corrupt(self._file.path, f"its heap of text has an object of no valid size at byte {position:,}")
            position += step


def _padded(size: int) -> int:
    return -(-size // 8) * 8
