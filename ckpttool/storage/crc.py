"""CRC-32 of stored bytes."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from zlib_ng import zlib_ng

from ckpttool.model.blob import Blob

Piece = tuple[int, int, int]  # Start, stop, and the CRC of the bytes between.
Pieces = dict[Blob, list[Piece]]
_local = threading.local()


def crc32(data: bytes | memoryview, start: int = 0) -> int:
    return zlib_ng.crc32(data, start)  # type: ignore[arg-type, unused-ignore]


def combine(first: int, second: int, second_size: int) -> int:
    """The CRC of two runs of bytes joined, from the CRC of each."""
    return zlib_ng.crc32_combine(first, second, second_size)


def share(data: memoryview, bytes_after: int) -> int:
    """A CRC is linear: that of a run of bytes is the exclusive or of its pieces' shares, taken in any order."""
    return combine(crc32(data), 0, bytes_after)


@contextmanager
def recording() -> Iterator[Pieces]:
    """Collect the CRCs of what this thread reads in the block, so that checking costs no second read."""
    pieces: Pieces = {}
    _local.pieces = pieces
    try:
        yield pieces
    finally:
        _local.pieces = None


def observe(blob: Blob, offset: int, data: memoryview) -> None:
    """Tell a recording in progress of bytes that were just read, before anything changes them."""
    recorded: Pieces | None = getattr(_local, "pieces", None)
    if recorded is None:
        return
    record, base = blob.enclosing()
    if record.crc is not None:
        pieces, start = recorded.setdefault(record, []), base + offset
        first, _, crc = pieces.pop() if pieces and pieces[-1][1] == start else (start, start, 0)
        pieces.append((first, start + len(data), record.crc_kind.extend(data, crc)))
