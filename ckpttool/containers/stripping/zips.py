"""A zip of given records, stored and aligned for mmap. The standard library spells its headers."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ckpttool.containers.stripping.spliced import Spliced, SplicedFile
from ckpttool.model.blob import Blob
from ckpttool.model.limits import MIB
from ckpttool.storage import crc

_ALIGNMENT = 64


def zip_of(path: Path, records: Mapping[str, Blob], *, checksums: bool) -> Blob:
    """A record that has a checksum keeps it, so damage stays visible. With `checksums`, the others are read for one."""
    blob = Spliced(path)
    file = SplicedFile(blob)
    with zipfile.ZipFile(file, "w") as archive:
        for name, record in records.items():
            entry = zipfile.ZipInfo(name)
            entry.file_size = entry.compress_size = record.size
            entry.CRC = record.crc or (_crc_of(record) if checksums else 0)
            entry.header_offset = blob.size
            padding = -(blob.size + len(entry.FileHeader()) + 4) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            blob.append(entry.FileHeader())
            blob.append(record)
            entry.extra = b""
            archive.filelist.append(entry)
        archive.start_dir = blob.size
    return blob


def _crc_of(record: Blob) -> int:
    checksum = 0
    for offset in range(0, record.size, MIB):
        checksum = crc.crc32(record.read(offset, MIB), checksum)
    return checksum
