"""Laying out a zip whose records are stored, aligned for mmap, with CRCs and ZIP64."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckpttool.model.lazy import Mapped
from ckpttool.model.tensor import Tensor
from ckpttool.storage import crc
from ckpttool.writers.plan import FilePlan, Pairs, Piece

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_FIRST_DATE = 0x21  # 1 January 1980: the same input must give the same bytes.
_UTF8_NAME = 0x800
Segment = bytes | bytearray | Tensor
Contents = Sequence[tuple[str, Sequence[Segment]]]


@dataclass(frozen=True, slots=True)
class _Record:
    name: bytes
    offset: int  # Of its local header.
    size: int
    segments: Sequence[Segment]

    def _common(self, checksum: int, extra: bytes) -> bytes:
        size = min(self.size, _ZIP64_FROM)
        flags = 0 if self.name.isascii() else _UTF8_NAME
        return struct.pack("<5H3I2H", 45, flags, 0, 0, _FIRST_DATE, checksum, size, size, len(self.name), len(extra))

    def local_header(self, checksum: int) -> bytes:
        extra = struct.pack("<2H2Q", 1, 16, self.size, self.size) if self.size >= _ZIP64_FROM else b""
        padding = -(self.offset + 30 + len(self.name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        return b"PK\x03\x04" + self._common(checksum, extra) + self.name + extra

    def central_header(self, checksum: int) -> bytes:
        wide = [value for value in (self.size, self.size, self.offset) if value >= _ZIP64_FROM]
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        place = struct.pack("<3H2I", 0, 0, 0, 0, min(self.offset, _ZIP64_FROM))
        return b"PK\x01\x02" + struct.pack("<H", 45) + self._common(checksum, extra) + place + self.name + extra


def _size(segment: Segment) -> int:
    return segment.nbytes if isinstance(segment, Tensor) else len(segment)


def _records(contents: Contents) -> Iterator[tuple[_Record, int]]:
    """Each with the offset of its data. They are made anew for each pass, as there may be a great many."""
    position = 0
    for name, segments in contents:
        record = _Record(name.encode(), position, sum(map(_size, segments)), segments)
        start = position + len(record.local_header(0))
        yield record, start
        position = start + record.size


def stored_zip(name: str, contents: Contents, read_back: Callable[[Path], Pairs]) -> FilePlan:
    """`contents` gives each record's name, and the bytes and tensors that make it up."""
    tensors, offsets, position, directory_size = list[Tensor](), array("Q"), 0, 0
    for record, start in _records(contents):
        position, directory_size = start, directory_size + len(record.central_header(0))
        for segment in record.segments:
            if isinstance(segment, Tensor):
                tensors.append(segment)
                offsets.append(position)
            position += _size(segment)
    return FilePlan(
        name=name,
        size=position + directory_size + len(_end(len(contents), position, directory_size)),
        tensors=Mapped(lambda index: (offsets[index], tensors[index]), range(len(tensors))),
        closing=partial(_all_but_tensors, contents, position),
        read_back=read_back,
    )


def _all_but_tensors(contents: Contents, directory_offset: int, tensor_crcs: Sequence[int]) -> Iterator[Piece]:
    known, directory = iter(tensor_crcs), bytearray()
    for record, start in _records(contents):
        checksum, position = 0, start
        for segment in record.segments:
            if not isinstance(segment, Tensor):
                yield position, memoryview(segment)
            own = next(known) if isinstance(segment, Tensor) else crc.crc32(memoryview(segment))
            checksum, position = crc.combine(checksum, own, _size(segment)), position + _size(segment)
        directory += record.central_header(checksum)
        yield record.offset, record.local_header(checksum)
    directory += _end(len(contents), directory_offset, len(directory))
    yield directory_offset, memoryview(directory)


def _end(count: int, offset: int, size: int) -> bytes:
    short = min(count, 0xFFFF)
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
        + struct.pack(
            "<4s4H2IH", b"PK\x05\x06", 0, 0, short, short, min(size, _ZIP64_FROM), min(offset, _ZIP64_FROM), 0
        )
    )
