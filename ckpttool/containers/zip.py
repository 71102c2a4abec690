"""Zip members as blobs. The standard library reads the directory; the data is read by range, with no open file."""

from __future__ import annotations

import struct
import threading
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng import zlib_ng

from ckpttool.containers.document import parsing
from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt, require_within, truncated, unsupported
from ckpttool.model.limits import MAX_DEFLATE_RATIO, MAX_HEADER_BYTES, MAX_TENSORS, MIB, over_limit
from ckpttool.storage import crc
from ckpttool.storage.blobs import stream

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ2H2L4Q")
_LOCATOR = struct.Struct("<4sLQL")
_ENTRY_SIZES = struct.Struct("<28x3H12x")
_ENCRYPTED = 0x1
_UTF8_NAME = 0x800
_NEVER_SET = 0x2060  # The flags for patches and for strong encryption.
_FOLDER = 0x10


@dataclass(slots=True, unsafe_hash=True)
class Member(Blob):
    """A stored member."""

    path: Path = field(compare=False)
    size: int
    archive: Blob
    header_offset: int
    name: str = field(compare=False)
    packed_size: int = field(compare=False)
    recorded_crc: int = field(compare=False)
    _data_offset: int = field(default=0, compare=False)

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
    def data_offset(self) -> int:
        """Found on first use: only the local header knows its padding, and listing must not seek to every member."""
        if not self._data_offset:
            spellings = self.name.encode(), self.name.encode("cp437", "replace")
            header = self.archive.read(self.header_offset, _LOCAL_HEADER.size + len(spellings[0]))
            magic, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
            if magic != MAGIC:
                raise corrupt(self.path, f"{self.label} is not where the zip directory says")
            if header[_LOCAL_HEADER.size :][:name_size] not in spellings:
                raise corrupt(self.path, f"{self.label} has another name in its own header than in the zip directory")
            offset = self.header_offset + _LOCAL_HEADER.size + name_size + extra_size
            require_within(self.path, self.label, offset + self.packed_size, self.archive.size)
            self._data_offset = offset
        return self._data_offset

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
        _inflater_for(self, offset).read_into(offset, out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        Blob.gather(self, offsets, size, out)


class _Inflater:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.position = self._consumed = 0
        self._stream = zlib_ng.decompressobj(-15)

    def read_into(self, offset: int, out: memoryview) -> None:
        while self.position < offset:
            self._next(min(offset - self.position, MIB))
        filled = 0
        while filled < len(out):
            data = self._next(min(len(out) - filled, MIB))
            out[filled : filled + len(data)] = data
            filled += len(data)

    def _next(self, limit: int) -> bytes:
        member = self.member
        packed = self._stream.unconsumed_tail
        if not packed:
            size = min(MIB // 4, member.packed_size - self._consumed)
            packed = member.archive.read(member.data_offset + self._consumed, size)
            self._consumed += size
        try:
            data = self._stream.decompress(packed, limit)
        except zlib_ng.error as error:  # type: ignore[misc, unused-ignore]
            raise corrupt(member.path, f"{member.label} does not inflate ({error})") from error
        if not data and (not packed or self._stream.eof):
            raise corrupt(member.path, f"{member.label} inflates to less than its declared {member.size:,} bytes")
        self.position += len(data)
        return data


_local = threading.local()
_INFLATERS_KEPT = 8


def _inflater_for(member: Member, offset: int) -> _Inflater:
    """Each thread keeps its last few streams, so that reading a member in order inflates it once."""
    recent: list[_Inflater] = _local.__dict__.setdefault("recent", [])
    usable = [each for each in recent if each.member == member and each.position <= offset]
    if usable:
        inflater = max(usable, key=lambda each: each.position)
        recent.remove(inflater)
    else:
        inflater = _Inflater(member)
    recent.append(inflater)
    del recent[:-_INFLATERS_KEPT]
    return inflater


def read_directory(archive: Blob) -> dict[str, Member]:
    """The members by name, each checked to lie inside the file."""
    path = archive.path
    try:
        with parsing(path, "the zip directory"), zipfile.ZipFile(stream(archive)) as directory:
            entries, comment = directory.infolist(), directory.comment
        del directory
    except (zipfile.BadZipFile, OSError) as error:
        if b"PK\x05\x06" in archive.read(max(archive.size - 65_557, 0))[:-18]:
            raise corrupt(path, f"its zip directory cannot be read ({error})") from error
        raise truncated(
            path, f"it ends after {archive.size:,} bytes, before the zip directory that is written last"
        ) from error
    except NotImplementedError as error:
        raise unsupported(path, f"the zip needs a feature that is not supported ({error})") from error
    if len(entries) > MAX_TENSORS:
        raise over_limit(path, "the number of zip records", MAX_TENSORS)
    # zipfile takes the last directory that it finds, which in a cut file may be that of an archive stored inside it.
    if entries and min(entry.header_offset for entry in entries) != 0:
        raise corrupt(path, "the zip directory does not describe the start of the file")
    _require_consistent_end(archive, entries, len(comment))
    members: dict[str, Member] = {}
    entries.reverse()
    while entries:  # Each is let go once it is used, as it is twice the size of a member.
        entry = entries.pop()
        if entry.filename in members:
            raise corrupt(path, f"two zip records are named {entry.filename}")
        if not entry.filename.endswith("/") or entry.file_size:
            members[entry.filename] = _member(archive, entry)
    return members


def _require_consistent_end(archive: Blob, entries: Sequence[zipfile.ZipInfo], comment_size: int) -> None:
    """zipfile ignores the counts and disk numbers that close an archive. torch's reader goes by them."""
    size = _END64.size + _LOCATOR.size + _END.size + comment_size
    tail = archive.read(max(archive.size - size, 0)).rjust(size, b"\0")
    magic, *numbers = _END.unpack_from(tail, _END64.size + _LOCATOR.size)[:5]
    if magic != b"PK\x05\x06":  # Something follows the archive.
        return
    locator, _, place, disks = _LOCATOR.unpack_from(tail, _END64.size)
    fits, count, end = True, len(entries), archive.size - comment_size - _END.size
    if locator == b"PK\x06\x07":
        magic, rest, _, _, *numbers = _END64.unpack_from(tail)[:8]
        fits = magic == b"PK\x06\x06" and rest >= _END64.size - 12 and disks == 1 and place == archive.size - size
        end = place
    if not fits or numbers != [0, 0, count, count] or (entries and not _ends_at(archive, entries[-1], end)):
        raise corrupt(archive.path, f"the end of its zip directory does not describe the {count:,} records in it")


def _ends_at(archive: Blob, last: zipfile.ZipInfo, end: int) -> bool:
    """zipfile silently cuts short a last entry that declares more than the directory holds."""
    name = last.orig_filename.encode("utf-8" if last.flag_bits & _UTF8_NAME else "cp437")
    sizes = len(name), len(last.extra), len(last.comment)
    return _ENTRY_SIZES.unpack(archive.read(end - sum(sizes) - _ENTRY_SIZES.size, _ENTRY_SIZES.size)) == sizes


def _member(archive: Blob, entry: zipfile.ZipInfo) -> Member:
    path, name = archive.path, entry.orig_filename
    require_within(path, f"record {name}", entry.header_offset + _LOCAL_HEADER.size + entry.compress_size, archive.size)
    if entry.flag_bits & _ENCRYPTED:
        raise unsupported(path, f"record {name} is encrypted")
    if entry.flag_bits & _NEVER_SET or entry.volume or (entry.external_attr & _FOLDER and entry.file_size):
        raise corrupt(path, f"the zip directory marks record {name} as something other than a plain file")
    if entry.compress_type == zipfile.ZIP_STORED:
        kind, plausible = Member, entry.file_size == entry.compress_size
    elif entry.compress_type == zipfile.ZIP_DEFLATED:
        kind, plausible = DeflatedMember, entry.file_size <= entry.compress_size * MAX_DEFLATE_RATIO
    else:
        raise unsupported(path, f"record {name} uses compression method {entry.compress_type}, not stored or deflated")
    if not plausible:
        raise corrupt(path, f"record {name} declares {entry.file_size:,} bytes in {entry.compress_size:,}")
    return kind(path, entry.file_size, archive, entry.header_offset, name, entry.compress_size, entry.CRC)


def read_small(member: Blob) -> bytes:
    """A whole record of text or settings, with its checksum checked."""
    if member.size > MAX_HEADER_BYTES:
        raise over_limit(member.path, f"the size of {member.label}", MAX_HEADER_BYTES)
    data = member.read()
    if member.crc is not None and crc.crc32(data) != member.crc:
        raise member.crc_mismatch()
    return data
