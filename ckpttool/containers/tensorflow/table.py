"""A LevelDB table: sorted keys and values, in blocks that each have a CRC-32C."""

from __future__ import annotations

from collections.abc import Iterator

from ckpttool.containers.cursor import Budget
from ckpttool.containers.detect import HEAD_BYTES, stand_in
from ckpttool.containers.document import parsing
from ckpttool.containers.protobuf import read_varint
from ckpttool.model.blob import Blob
from ckpttool.model.crc_kinds import crc32c
from ckpttool.model.errors import DamagedError, truncated, unsupported
from ckpttool.model.limits import MAX_HEADER_BYTES, over_limit

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_MASK_DELTA, _WORD = 0xA282EAD8, 0xFFFFFFFF
_SNAPPY = 1
_BYTES_PER_ENTRY = 300


def unmasked(stored: int) -> int:
    """A CRC is stored rotated and shifted, so that the CRC of data that holds CRCs stays useful."""
    rotated = (stored - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD


def read_table(file: Blob, budget: Budget) -> dict[bytes, bytes]:
    path = file.path
    footer = file.read(max(file.size - _FOOTER_BYTES, 0))
    if len(footer) < _FOOTER_BYTES or not footer.endswith(MAGIC):
        missing = truncated(path, f"it ends after {file.size:,} bytes, before the footer that is written last")
        raise stand_in(file, file.read(0, HEAD_BYTES)) or missing
    if file.size > MAX_HEADER_BYTES:
        raise over_limit(path, "the size of the index", MAX_HEADER_BYTES)
    data = file.read()
    with parsing(path, "the index"):
        _, after_offset = read_varint(footer, 0)  # The first handle is of a block that TensorFlow leaves empty.
        _, after_size = read_varint(footer, after_offset)
        handles = _entries(_block(file, data, footer[after_size:], budget), budget)
        return dict(entry for _, handle in handles for entry in _entries(_block(file, data, handle, budget), budget))


def _block(file: Blob, data: bytes, handle: bytes, budget: Budget) -> bytes:
    start, position = read_varint(handle, 0)
    end = start + read_varint(handle, position)[0]
    if end + 5 > len(data):
        raise ValueError("a block lies outside the file")
    budget.hold(end - start)
    if crc32c(data[start : end + 1]) != unmasked(int.from_bytes(data[end + 1 : end + 5], "little")):
        detail = "the index fails its CRC-32C: its bytes have changed since it was saved"
        raise DamagedError(file.path, "crc_mismatch", detail, "Restore the file from another copy")
    if data[end] > _SNAPPY:
        raise unsupported(file.path, f"the index uses compression method {data[end]}")
    return unsnappy(data[start:end], budget) if data[end] == _SNAPPY else data[start:end]


def _entries(block: bytes, budget: Budget) -> Iterator[tuple[bytes, bytes]]:
    """Each key starts as the one before does. The block ends with a list of places to search from."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    position, key = 0, b""
    while position < end:
        shared, position = read_varint(block, position)
        added, position = read_varint(block, position)
        size, position = read_varint(block, position)
        if shared > len(key) or position + added + size > end:
            raise ValueError("an entry does not fit its block")
        key, position = key[:shared] + block[position : position + added], position + added + size
        budget.hold(len(key) + _BYTES_PER_ENTRY)
        yield key, block[position - size : position]


def unsnappy(packed: bytes, budget: Budget) -> bytes:
    """Snappy, which only early releases wrote: runs of literal bytes, and copies of what came before."""
    size, position = read_varint(packed, 0)
    budget.hold(size)
    out = bytearray()
    while position < len(packed) and len(out) <= size:
        kind, high = packed[position] & 3, packed[position] >> 2
        width = (max(high - 59, 0), 1, 2, 4)[kind]
        number = int.from_bytes(packed[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:
            length = (number if width else high) + 1
            out += packed[position : position + length]
            position += length
            continue
        length, distance = ((high & 7) + 4, high >> 3 << 8 | number) if kind == 1 else (high + 1, number)
        if not 0 < distance <= len(out):
            raise ValueError("a compressed block copies from before its start")
        pattern = out[len(out) - distance : len(out) - distance + length]
        out += (pattern * (length // len(pattern) + 1))[:length]
    if len(out) != size:
        raise ValueError("a compressed block has another size than it declares")
    return bytes(out)
