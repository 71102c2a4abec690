"""The interface to stored bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ckpttool.model.crc_kinds import CRC32, CrcKind
from ckpttool.model.errors import DamagedError
from ckpttool.model.limits import MIB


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
        """The CRC that the file records for these bytes."""
        return None

    @property
    def crc_kind(self) -> CrcKind:
        return CRC32

    def verify(self, holds: str = "") -> None:
        """Raise if the bytes fail their recorded CRC. `holds` names a tensor among them, for the message."""
        if self.crc is not None:
            found = 0
            for offset in range(0, self.size, MIB):
                found = self.crc_kind.extend(self.read(offset, MIB), found)
            if found != self.crc:
                raise self.crc_mismatch(holds)

    def crc_mismatch(self, holds: str = "") -> DamagedError:
        what = f"{self.label} ({holds})" if holds else self.label
        detail = f"{what} fails its {self.crc_kind.name}: its bytes have changed since it was saved"
        return DamagedError(self.path, "crc_mismatch", detail, "Restore the file from another copy")

    @property
    def label(self) -> str:
        """What to call these bytes in a message."""
        return "the data"

    @property
    def position(self) -> int:
        """About where these bytes lie in their file, found without reading."""
        return 0

    @property
    def sequential(self) -> bool:
        """Whether going backwards means decoding again from the start."""
        return False

    @property
    def cell(self) -> tuple[Any, int] | None:
        """The `Table` and the row that are these bytes, if it checks their CRC when it reads them."""
        return None

    def enclosing(self) -> tuple[Blob, int]:
        """The blob whose checksum covers this one, and the offset of this one in it."""
        return self, 0
