"""Reading a binary encoding from front to back, with each declared size checked before it is used."""

from __future__ import annotations

from pathlib import Path

from ckpttool.model.blob import Blob
from ckpttool.model.errors import require_within
from ckpttool.model.limits import require_memory
from ckpttool.storage.blobs import Slice, stream

_BUFFER_BYTES = 1 << 14


class Budget:
    """Counts the memory that reading one file keeps, against the cap."""

    def __init__(self, path: Path, max_memory: int) -> None:
        self.path, self.max_memory, self._held = path, max_memory, 0

    def hold(self, size: int) -> None:
        self._held += size
        if self._held > self.max_memory:
            require_memory(self.path, "what it holds", self._held, self.max_memory)


class Cursor:
    def __init__(self, blob: Blob, what: str) -> None:
        self.blob, self.path, self._what = blob, blob.path, what
        self.file = stream(blob, max(min(blob.size, _BUFFER_BYTES), 1))

    @property
    def left(self) -> int:
        return self.blob.size - self.file.tell()

    def require(self, size: int) -> None:
        if size < 0:
            raise ValueError("a length is negative")
        require_within(self.path, self._what, self.file.tell() + size, self.blob.size)

    def take(self, size: int) -> bytes:
        if not 0 <= size <= _BUFFER_BYTES:
            self.require(size)
        data = self.file.read(size)
        if len(data) < size:
            self.require(size - len(data))
        return data

    def leave(self, size: int) -> Blob:
        """Step over bytes, which stay in the file."""
        self.require(size)
        return Slice(self.path, size, self.blob, self.file.seek(size, 1) - size)
