"""zstd frames as blobs. A frame cannot be entered midway, so reading one in order keeps its stream."""

from __future__ import annotations

import random
import threading
from dataclasses import dataclass
from pathlib import Path

import zstandard

from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt, require_within
from ckpttool.model.limits import MIB, over_limit
from ckpttool.storage.blobs import stream
from ckpttool.storage.scratch import scratch

_MAX_RATIO = 33_000  # Four bytes stand for a block of 128 KiB at most, so a larger declared size is false.
_LONGEST_HEADER, _REPEATED_BYTE, _BLOCKS_FOLLOWED = 18, 1, 8
_INPUT_BYTES = 1 << 16
_IDLE_BYTES = 48 * MIB  # What all the paused streams may hold.


@dataclass(frozen=True, slots=True)
class Frame(Blob):
    """What one frame decodes to, which must be exactly `size` bytes."""

    path: Path
    size: int
    packed: Blob
    name: str

    @classmethod
    def of(cls, packed: Blob, size: int, name: str) -> Frame:
        if size > packed.size * _MAX_RATIO:
            raise corrupt(packed.path, f"{name} declares {size:,} bytes in {packed.size:,}")
        return cls(packed.path, size, packed, name)

    @property
    def label(self) -> str:
        return self.name

    @property
    def position(self) -> int:
        return self.packed.position

    @property
    def sequential(self) -> bool:
        return True

    def read_into(self, offset: int, out: memoryview) -> None:
        decoder = _paused.take(self, offset) or _Decoder(self)
        try:
            while decoder.position < offset:
                decoder.fill(scratch("zstd skip", min(offset - decoder.position, MIB)))
            decoder.fill(out)
            if decoder.position < self.size:
                _paused.keep(decoder)
            elif decoder.reader.read(1):
                raise corrupt(self.path, f"{self.name} decodes to more than its {self.size:,} bytes")
        except zstandard.ZstdError as error:
            raise corrupt(self.path, f"{self.name} does not decode ({error})") from error


class _Decoder:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.position = frame, 0
        self.context = zstandard.ZstdDecompressor()
        self.reader = self.context.stream_reader(stream(frame.packed, 1), min(frame.packed.size, _INPUT_BYTES))

    def fill(self, out: memoryview) -> None:
        while out:
            count = self.reader.readinto(out)
            if not count:
                raise corrupt(self.frame.path, f"{self.frame.name} decodes to less than its {self.frame.size:,} bytes")
            self.position, out = self.position + count, out[count:]


class _Paused:
    """The streams that stopped inside a frame. An array split by columns has one for each shard of a row."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._decoders: dict[Frame, list[tuple[_Decoder, int]]] = {}  # Each with the memory that it holds.
        self._held = 0

    def take(self, frame: Frame, offset: int) -> _Decoder | None:
        with self._lock:
            usable = [each for each in self._decoders.get(frame, ()) if each[0].position <= offset]
            return self._remove(frame, max(usable, key=lambda each: each[0].position)) if usable else None

    def keep(self, decoder: _Decoder) -> None:
        size = decoder.context.memory_size() + _INPUT_BYTES
        with self._lock:
            while self._decoders and self._held + size > _IDLE_BYTES:
                # Shards are visited in a circle, so the least recently used stream is the one that is needed next.
                frame = random.Random(self._held + decoder.position).choice(list(self._decoders))
                self._remove(frame, self._decoders[frame][0])
            self._decoders.setdefault(decoder.frame, []).append((decoder, size))
            self._held += size

    def _remove(self, frame: Frame, entry: tuple[_Decoder, int]) -> _Decoder:
        self._decoders[frame].remove(entry)
        if not self._decoders[frame]:
            del self._decoders[frame]
        self._held -= entry[1]
        return entry[0]


_paused = _Paused()


def require_uncut_start(packed: Blob, name: str) -> None:
    """A frame does not say its length, but each block does. Following them all would make listing slow."""
    try:
        position = zstandard.frame_header_size(packed.read(0, _LONGEST_HEADER))
    except zstandard.ZstdError as error:
        require_within(packed.path, name, _LONGEST_HEADER, packed.size)
        raise corrupt(packed.path, f"{name} does not decode ({error})") from error
    for _ in range(_BLOCKS_FOLLOWED):
        header = int.from_bytes(packed.read(position, 3), "little")
        position += 3 + (1 if header >> 1 & 3 == _REPEATED_BYTE else header >> 3)
        require_within(packed.path, name, position, packed.size)
        if header & 1:  # The last block.
            return


def decode_whole(path: Path, packed: bytes, limit: int, name: str) -> bytes:
    """A frame whose size is not known beforehand."""
    reader, data = zstandard.ZstdDecompressor().stream_reader(packed), bytearray()
    try:
        while piece := reader.read(_INPUT_BYTES):
            data += piece
            if len(data) > limit:
                raise over_limit(path, f"the size of {name}", limit)
    except zstandard.ZstdError as error:
        raise corrupt(path, f"{name} does not decode ({error})") from error
    return bytes(data)
