"""Laying out a zip whose records are stored, aligned for mmap, with CRCs and ZIP64."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckpttool.model.tensor import Tensor
from ckpttool.storage import crc
from ckpttool.writers.plan import FilePlan, Pairs, Piece

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_FIRST_DATE = 0x21  # 1 January 1980: the same input must give the same bytes.
_UTF8_NAME = 0x800
Segment = bytes | bytearray | Tensor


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


def stored_zip(
    name: str, contents: Sequence[tuple[str, Sequence[Segment]]], read_back: Callable[[Path], Pairs]
) -> FilePlan:
    """`contents` gives each record's name, and the bytes and tensors that make it up."""
    records, pieces, tensors, position = [], [], [], 0
    for record_name, segments in contents:
        record = _Record(record_name.encode(), position, sum(map(_size, segments)), segments)
        records.append(record)
        position += len(record.local_header(0))
        for segment in segments:
            if isinstance(segment, Tensor):
                tensors.append((position, segment))
            else:
                pieces.append((position, bytes(segment)))
            position += _size(segment)
    directory_size = sum(len(record.central_header(0)) for record in records)
    return FilePlan(
        name=name,
        size=position + directory_size + len(_end(len(records), position, directory_size)),
        pieces=pieces,
        tensors=tensors,
        closing=partial(_headers, records, position),
        read_back=read_back,
    )


def _headers(records: Sequence[_Record], directory_offset: int, tensor_crcs: Sequence[int]) -> Iterator[Piece]:
    known, directory = iter(tensor_crcs), bytearray()
    for record in records:
        checksum = 0
        for segment in record.segments:
            own = next(known) if isinstance(segment, Tensor) else crc.crc32(memoryview(segment))
            checksum = crc.combine(checksum, own, _size(segment))
        directory += record.central_header(checksum)
        yield record.offset, record.local_header(checksum)
    yield directory_offset, bytes(directory) + _end(len(records), directory_offset, len(directory))


def _end(count: int, offset: int, size: int) -> bytes:
    short = min(count, 0xFFFF)
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
        + struct.pack(
            "<4s4H2IH", b"PK\x05\x06", 0, 0, short, short, min(size, _ZIP64_FROM), min(offset, _ZIP64_FROM), 0
        )
    )
