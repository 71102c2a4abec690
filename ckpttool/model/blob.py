"""The interface to stored bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path


class Blob(ABC):
    """Bytes that can be read by range. A blob is picklable and holds no open file."""

    __slots__ = ()

    path: Path  # The file to name in an error.
    size: int

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, a writable view of bytes, or raise."""

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes, fewer at the end of the blob."""
        left = max(self.size - offset, 0)
        out = bytearray(left if size is None else min(size, left))
        if out:
            self.read_into(offset, memoryview(out))
        return bytes(out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        """Read `size` bytes from each offset, one after another, into `out`."""
        for index, offset in enumerate(offsets):
            self.read_into(offset, out[index * size : (index + 1) * size])

    @property
    def crc(self) -> int | None:
        """The CRC-32 that the file records for these bytes."""
        return None

    @property
    def label(self) -> str:
        """What to call these bytes in a message."""
        return "the data"

    @property
    def sequential(self) -> bool:
        """Whether going backwards means decoding again from the start."""
        return False

    def enclosing(self) -> tuple[Blob, int]:
        """The blob whose checksum covers this one, and the offset of this one in it."""
        return self, 0
