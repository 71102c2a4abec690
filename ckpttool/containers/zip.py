"""Zip members as blobs. The data is read by range, with no open file."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

from ckpttool.containers.document import parsing
from ckpttool.containers.zip_directory import Entry, entries_of
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt, require_within, unsupported
from ckpttool.model.lazy import Mapped
from ckpttool.model.limits import MAX_DEFLATE_RATIO, MAX_HEADER_BYTES, over_limit
from ckpttool.model.table import Table, row_numbers
from ckpttool.sources.dense import Contiguous
from ckpttool.sources.tables import read_ranges
from ckpttool.storage import crc

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_USUAL_HEADER_BYTES = 512  # Of a member, with its name and padding.
_ENCRYPTED = 0x1
_NEVER_SET = 0x2060  # The flags for patches and for strong encryption.
_FOLDER = 0x10
_STORED, _DEFLATED = 0, 8


class Directory(Table):
    """What the zip directory says of each member, by row. Its positions are those of the members' own headers."""

    has_checksums = True
    positions: array[int]

    def __init__(self, archive: Blob) -> None:
        self.file, self.positions, self.sizes, self.crcs = archive, array("Q"), array("Q"), array("I")
        self.header_sizes = array("I")  # 0 until the header has been read: only it knows its padding.
        self.deflated_sizes: dict[int, int] = {}
        self._names, self._name_ends = bytearray(), array("I", [0])

    def add(self, name: str, position: int, size: int, recorded_crc: int, deflated_size: int | None) -> int:
        row = len(self.positions)
        self._names += name.encode()
        self._name_ends.append(len(self._names))
        self.positions.append(position)
        self.sizes.append(size)
        self.crcs.append(recorded_crc)
        self.header_sizes.append(0)
        if deflated_size is not None:
            self.deflated_sizes[row] = deflated_size
        return row_numbers(row + 1)[row]

    def name(self, row: int) -> bytearray:
        return self._names[self._name_ends[row] : self._name_ends[row + 1]]

    def blob(self, row: int) -> Member:
        return (DeflatedMember if row in self.deflated_sizes else Member)(self, row)

    def source(self, row: int, dtype: DType) -> Contiguous:
        return Contiguous(self.blob(row), 0, dtype.itemsize)

    def checksummed(self) -> Sequence[Blob]:
        rows = range(len(self.crcs))
        return Mapped(self.blob, rows if all(self.crcs) else array("L", compress(rows, self.crcs)))

    def read_rows(self, rows: Sequence[int], out: memoryview) -> Sequence[int]:
        size, sound = self.sizes[rows[0]], []
        starts = [self.positions[row] for row in rows]
        stops = [min(start + _USUAL_HEADER_BYTES + size, self.file.size) for start in starts]
        for index, data in read_ranges(self.file, starts, stops):
            row, values = rows[index], out[index * size : (index + 1) * size]
            magic, name_size, extra_size = _LOCAL_HEADER.unpack_from(data)
            name_end = _LOCAL_HEADER.size + name_size
            found = data[name_end + extra_size :][:size]
            if magic == MAGIC and data[_LOCAL_HEADER.size : name_end] == self.name(row) and len(found) == size:
                values[:] = found
            else:  # The member itself says what is wrong, if anything is.
                self.blob(row).read_into(0, values)
            if crc.crc32(values) == self.crcs[row]:
                sound.append(row)
        return sound


class Member(Blob):
    """A stored member."""

    __slots__ = ("directory", "path", "row", "size")

    def __init__(self, directory: Directory, row: int) -> None:
        self.directory, self.row, self.path, self.size = directory, row, directory.file.path, directory.sizes[row]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[int, int, Blob]:
        return self.header_offset, self.size, self.archive

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the rest of the directory."""
        deflated_size = self.directory.deflated_sizes.get(self.row)
        return _lone_member, (self.archive, self.name, self.header_offset, self.size, self.recorded_crc, deflated_size)

    @property
    def archive(self) -> Blob:
        return self.directory.file

    @property
    def name(self) -> str:
        return self.directory.name(self.row).decode()

    @property
    def header_offset(self) -> int:
        return self.directory.positions[self.row]

    @property
    def packed_size(self) -> int:
        return self.directory.deflated_sizes.get(self.row, self.size)

    @property
    def recorded_crc(self) -> int:
        return self.directory.crcs[self.row]

    @property
    def crc(self) -> int | None:
        return self.recorded_crc or None  # torch writes 0 when checksums are switched off.

    @property
    def label(self) -> str:
        return f"record {self.name}"

    @property
    def position(self) -> int:
        return self.archive.position + self.header_offset

    @property
    def cell(self) -> tuple[Directory, int] | None:
        return None if self.sequential else (self.directory, self.row)

    @property
    def data_offset(self) -> int:
        """Found on first use, as listing must not seek to every member."""
        known = self.directory.header_sizes
        if not known[self.row]:
            spellings = self.name.encode(), self.name.encode("cp437", "replace")
            header = self.archive.read(self.header_offset, _LOCAL_HEADER.size + len(spellings[0]))
            magic, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
            if magic != MAGIC:
                raise corrupt(self.path, f"{self.label} is not where the zip directory says")
            if header[_LOCAL_HEADER.size :][:name_size] not in spellings:
                raise corrupt(self.path, f"{self.label} has another name in its own header than in the zip directory")
            size = _LOCAL_HEADER.size + name_size + extra_size
            require_within(self.path, self.label, self.header_offset + size + self.packed_size, self.archive.size)
            known[self.row] = size
        return self.header_offset + known[self.row]

    def read_into(self, offset: int, out: memoryview) -> None:
        self.archive.read_into(self.data_offset + offset, out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        base = self.data_offset
        self.archive.gather((base + offset for offset in offsets), size, out)


class DeflatedMember(Member):
    __slots__ = ()

    @property
    def sequential(self) -> bool:
        return True

    def read_into(self, offset: int, out: memoryview) -> None:
        from ckpttool.containers.inflating import inflater_for  # Most checkpoints are not compressed.

        inflater_for(self, offset).read_into(offset, out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        Blob.gather(self, offsets, size, out)

    def read_packed(self, offset: int, size: int) -> bytes:
        return self.archive.read(self.data_offset + offset, size)


def _lone_member(archive: Blob, *entry: Any) -> Member:
    directory = Directory(archive)
    return directory.blob(directory.add(*entry))


class Members(Mapping[str, Member]):
    """By name."""

    def __init__(self, directory: Directory, rows: Mapping[str, int]) -> None:
        self._directory, self._rows = directory, rows

    def __getitem__(self, name: str) -> Member:
        return self._directory.blob(self._rows[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def read_directory(archive: Blob) -> Members:
    """Each member is checked to lie inside the file."""
    path, directory, rows = archive.path, Directory(archive), dict[str, int]()
    first = None
    with parsing(path, "the zip directory"):
        for entry in entries_of(archive):
            first = entry.header_offset if first is None else min(first, entry.header_offset)
            if entry.name in rows:
                raise corrupt(path, f"two zip records are named {entry.name}")
            if not entry.name.endswith("/") or entry.size:
                deflated_size = _checked_packing(archive, entry)
                rows[entry.name] = directory.add(entry.name, entry.header_offset, entry.size, entry.crc, deflated_size)
    if first:
        raise corrupt(path, "the zip directory does not describe the start of the file")
    return Members(directory, rows)


def _checked_packing(archive: Blob, entry: Entry) -> int | None:
    """Its size in the file, if it is deflated."""
    path, name = archive.path, entry.name
    if entry.header_offset >= archive.size:  # The directory is whole, so the file was not cut short.
        raise corrupt(path, f"record {name} is not where the zip directory says")
    require_within(path, f"record {name}", entry.header_offset + _LOCAL_HEADER.size + entry.packed_size, archive.size)
    if entry.flags & _ENCRYPTED:
        raise unsupported(path, f"record {name} is encrypted")
    if entry.flags & _NEVER_SET or entry.disk or (entry.attributes & _FOLDER and entry.size):
        raise corrupt(path, f"the zip directory marks record {name} as something other than a plain file")
    if entry.method not in (_STORED, _DEFLATED):
        raise unsupported(path, f"record {name} uses compression method {entry.method}, not stored or deflated")
    is_stored = entry.method == _STORED
    if entry.size != entry.packed_size if is_stored else entry.size > entry.packed_size * MAX_DEFLATE_RATIO:
        raise corrupt(path, f"record {name} declares {entry.size:,} bytes in {entry.packed_size:,}")
    return None if is_stored else entry.packed_size


def read_small(member: Blob) -> bytes:
    """A whole record of text or settings, with its checksum checked."""
    if member.size > MAX_HEADER_BYTES:
        raise over_limit(member.path, f"the size of {member.label}", MAX_HEADER_BYTES)
    data = member.read()
    if member.crc is not None and crc.crc32(data) != member.crc:
        raise member.crc_mismatch()
    return data
