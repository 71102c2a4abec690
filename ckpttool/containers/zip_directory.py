"""The entries of a zip's directory, one at a time.

zipfile keeps 600 bytes for each, and passes over the counts and disk numbers that torch's reader goes by.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, corrupt, truncated, unsupported
from ckpttool.model.limits import MAX_TENSORS, over_limit
from ckpttool.storage.blobs import Slice, stream

_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ2H2L4Q")
_LOCATOR = struct.Struct("<4sLQL")
_ENTRY = struct.Struct("<4s2xBx2H4x3L4H2x2L")
_END_MAGIC = b"PK\x05\x06"
_LONGEST_COMMENT = 0xFFFF
_NEWEST_VERSION = 63
_UTF8_NAME = 0x800
_IN_ZIP64 = 0xFFFFFFFF  # In the place of a number that is in the extra field.


class Entry(NamedTuple):
    name: str
    flags: int
    method: int
    crc: int
    size: int
    packed_size: int
    header_offset: int
    disk: int
    attributes: int


def entries_of(archive: Blob) -> Iterator[Entry]:
    start, size, count = _find_directory(archive)
    if count > MAX_TENSORS:
        raise over_limit(archive.path, "the number of zip records", MAX_TENSORS)
    file = stream(Slice(archive.path, size, archive, start))
    for _ in range(count):
        fixed = file.read(_ENTRY.size)
        if len(fixed) < _ENTRY.size:
            raise _miscounted(archive)
        magic, version, flags, method, crc, packed, length, *lengths, disk, attributes, offset = _ENTRY.unpack(fixed)
        rest = file.read(sum(lengths))
        if magic != b"PK\x01\x02" or len(rest) < sum(lengths):
            raise _unreadable(archive, "an entry is damaged")
        if version > _NEWEST_VERSION:
            raise unsupported(archive.path, f"the zip needs version {version / 10} of the format")
        name = rest[: lengths[0]].decode("utf-8" if flags & _UTF8_NAME else "cp437")
        if lengths[1]:
            length, packed, offset = _widened(archive, rest[lengths[0] :][: lengths[1]], [length, packed, offset])
        yield Entry(name, flags, method, crc, length, packed, offset, disk, attributes)
    if file.tell() != size:
        raise _miscounted(archive)


def _find_directory(archive: Blob) -> tuple[int, int, int]:
    """Where it starts, its size and its number of entries, from the records that close the archive."""
    closing = _END64.size + _LOCATOR.size
    for longest in (0, _LONGEST_COMMENT):
        first = max(archive.size - closing - _END.size - longest, 0)
        tail = archive.read(first)
        at = tail.rfind(_END_MAGIC, 0, max(len(tail) - _END.size + len(_END_MAGIC), 0))
        if at >= min(closing, first):
            break
    if at < 0:
        detail = f"the zip directory, which is written last, is not in its {archive.size:,} bytes"
        raise truncated(archive.path, detail)
    _, *disks, here, count, size, start, _ = _END.unpack_from(tail, at)
    end = first + at
    if at >= closing and tail[at - _LOCATOR.size :].startswith(b"PK\x06\x07"):
        _, disk, place, total = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)
        magic, rest, _, _, *disks, here, count, size, start = _END64.unpack_from(tail, at - closing)
        end -= closing
        if magic != b"PK\x06\x06" or rest < _END64.size - 12 or (disk, place, total) != (0, end, 1):
            raise _miscounted(archive)
    if any(disks) or here != count:
        raise _miscounted(archive)
    if start + size != end:  # In a cut file, the last directory may be that of an archive stored inside it.
        raise corrupt(archive.path, "the zip directory does not describe the start of the file")
    return start, size, count


def _widened(archive: Blob, extra: bytes, numbers: list[int]) -> list[int]:
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<2H", extra)
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        if len(field) < size or (kind == 1 and size < 8 * numbers.count(_IN_ZIP64)):
            raise _unreadable(archive, "an entry's extra field is damaged")
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{size // 8}Q", field))
            numbers = [next(wide) if number == _IN_ZIP64 else number for number in numbers]
    return numbers


def _unreadable(archive: Blob, why: str) -> CheckpointError:
    return corrupt(archive.path, f"its zip directory cannot be read ({why})")


def _miscounted(archive: Blob) -> CheckpointError:
    return corrupt(archive.path, "the end of its zip directory does not describe the records in it")
