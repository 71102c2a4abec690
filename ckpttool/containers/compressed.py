"""Whole files under gzip, bzip2 or xz, as blobs whose size is capped."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from zlib_ng import zlib_ng

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError, corrupt, truncated
from ckpttool.model.limits import MIB, require_memory
from ckpttool.storage.blobs import MemoryBlob, stream
from ckpttool.storage.crc import crc32

GZIP, _BZIP2, _XZ = b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0"
_BLOCK_BYTES = 4 * MIB
_BLOCKS_KEPT = 8
_INPUT_BYTES = 1 << 15
_GZIP_WINDOW = 31
_XZ_MEMORY = 128 * MIB  # Twice what the strongest preset needs.

_Mark = tuple[int, Any]  # An offset in the gzip file, and the inflater as it was there.


def unpacked_head(file: Blob, head: bytes) -> bytes:
    """As many first bytes as `head` has, from inside the compression if there is any. Empty if they do not unpack."""
    try:
        if head.startswith(GZIP):
            return bytes(_inflate(file, _start(), max(len(head), 256))[0])
        if head.startswith((_BZIP2, _XZ)):
            return next(_pieces(file, max(len(head), 256)), b"")
    except CheckpointError:
        return b""
    return head


def unpacked(file: Blob, max_memory: int) -> Blob:
    """What a file holds inside its compression, with the checksum checked; the file itself if it has none."""
    head = file.read(0, len(_XZ))
    if head.startswith(GZIP):
        return Gunzipped(file, max_memory)
    if not head.startswith((_BZIP2, _XZ)):
        return file
    data = bytearray()
    for piece in _pieces(file, MIB):
        require_memory(file.path, "the compressed data", len(data) + len(piece), max_memory)
        data += piece
    return MemoryBlob(file.path, data)


class Gunzipped(Blob):
    """Gzip has no ranged reads, so one pass notes the inflater's state at each block, from where it can go on."""

    __slots__ = ("_crc", "file", "marks", "path", "size")

    def __init__(self, file: Blob, max_size: int) -> None:
        self.file, self.path, self.size, self._crc = file, file.path, 0, 0
        self.marks: list[_Mark] = []
        mark: _Mark | None = _start()
        while mark is not None:
            self.marks.append(mark)
            block, mark = _inflate(file, mark, _BLOCK_BYTES)
            self.size, self._crc = self.size + len(block), crc32(memoryview(block), self._crc)
            if self.size > max_size:
                detail = f"it inflates to more than the cap of {max_size:,} bytes"
                raise UnreadableError(self.path, "memory_limit", detail, "Raise --max-memory, or unpack it with gunzip")

    @property
    def crc(self) -> int:
        """Of all of the file's members joined. The inflater has compared each with its own."""
        return self._crc

    @property
    def label(self) -> str:
        return "the gzip data"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.file, self.size)  # An inflater cannot be pickled.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gunzipped) and other.file == self.file

    def __hash__(self) -> int:
        return hash(self.file)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.file.read(0, 1)  # A kept block must not hide that the file has changed.
        filled = 0
        while filled < len(out):
            index, start = divmod(offset + filled, _BLOCK_BYTES)
            piece = memoryview(_block(self, index))[start : start + len(out) - filled]
            if not piece:
                raise truncated(self.path, f"it inflates to only {self.size:,} bytes")
            out[filled : filled + len(piece)] = piece
            filled += len(piece)


@lru_cache(maxsize=_BLOCKS_KEPT)
def _reopened(file: Blob, size: int) -> Gunzipped:
    return Gunzipped(file, size)


_blocks: dict[tuple[int, int], tuple[Gunzipped, bytearray]] = {}


def _block(blob: Gunzipped, index: int) -> bytearray:
    """Kept by identity: a file rewritten within one tick of the clock can equal its old self."""
    key = id(blob), index
    entry = _blocks.pop(key, None) or (blob, _inflate(blob.file, blob.marks[index], _BLOCK_BYTES)[0])
    _blocks[key] = entry
    for oldest in list(_blocks)[:-_BLOCKS_KEPT]:
        _blocks.pop(oldest, None)
    return entry[1]


def _start() -> _Mark:
    return 0, zlib_ng.decompressobj(_GZIP_WINDOW)


def _inflate(file: Blob, mark: _Mark, size: int) -> tuple[bytearray, _Mark | None]:
    """The `size` bytes from a mark on, and the mark after them; fewer bytes and no mark at the end."""
    offset, inflater, out = mark[0], mark[1].copy(), bytearray()
    while len(out) < size:
        if inflater.eof:
            if offset == file.size:
                return out, None
            if file.read(offset, len(GZIP)) != GZIP:
                raise corrupt(file.path, f"{file.size - offset:,} bytes follow the gzip data")
            inflater = _start()[1]
        packed = file.read(offset, _INPUT_BYTES)
        try:
            piece = inflater.decompress(packed, size - len(out))
        except zlib_ng.error as error:  # type: ignore[misc, unused-ignore]
            if "incorrect data check" in str(error):
                detail = "the gzip data fails its CRC-32: its bytes have changed since it was saved"
                raise DamagedError(file.path, "crc_mismatch", detail, "Restore the file from another copy") from error
            raise corrupt(file.path, f"the gzip data does not inflate ({error})") from error
        if not packed and not piece and not inflater.eof:
            raise truncated(file.path, f"the gzip data stops unfinished after {file.size:,} bytes")
        offset += len(packed) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
        out += piece
    return out, (offset, inflater)


def _pieces(file: Blob, size: int) -> Iterator[bytes]:
    """A bzip2 or xz file's contents. Their decoders cannot be copied, so there is no going back."""
    import bz2
    import lzma

    source = stream(file)
    while head := source.peek(1):
        decoder = bz2.BZ2Decompressor() if head.startswith(b"B") else lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
        while not decoder.eof:
            packed = source.read(_INPUT_BYTES) if decoder.needs_input else b""
            if decoder.needs_input and not packed:
                raise truncated(file.path, f"the compressed data stops unfinished after {file.size:,} bytes")
            try:
                piece = decoder.decompress(packed, size)
            except (OSError, lzma.LZMAError) as error:
                raise corrupt(file.path, f"the compressed data does not unpack ({error})") from error
            if piece:
                yield piece
        source.seek(source.tell() - len(decoder.unused_data))
