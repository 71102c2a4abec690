"""Reading a local file by range."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.blob import Blob
from ckpttool.storage.failures import file_changed, from_os_error

O_BINARY: int = getattr(os, "O_BINARY", 0)


@dataclass(frozen=True, slots=True)
class FileBlob(Blob):
    """A file as it was when opened: reading it after it has changed is an error, never a mix of two versions."""

    path: Path
    size: int
    modified_ns: int
    location: str  # Absolute, so that it survives a change of folder or of process.

    def read_into(self, offset: int, out: memoryview) -> None:
        self.gather((offset,), len(out), out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        try:
            descriptor = os.open(self.location, os.O_RDONLY | O_BINARY)
            try:
                position = 0
                for offset in offsets:
                    end = position + size
                    while position < end:
                        count = _read_at(descriptor, out[position:end], offset)
                        if not count:
                            raise file_changed(self.path)
                        position += count
                        offset += count
                now = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise from_os_error(self.path, error) from error
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise file_changed(self.path)


def _read_at(descriptor: int, out: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [out], offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    data = os.read(descriptor, len(out))
    out[: len(data)] = data
    return len(data)
