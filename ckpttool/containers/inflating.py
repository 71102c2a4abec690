"""Reading ranges of a deflated zip member."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Protocol

from zlib_ng import zlib_ng

from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MIB


class _Deflated(Protocol):
    """What is used of a member."""

    path: Path
    size: int

    @property
    def label(self) -> str: ...

    @property
    def packed_size(self) -> int: ...

    def read_packed(self, offset: int, size: int) -> bytes: ...


class _Inflater:
    def __init__(self, member: _Deflated) -> None:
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
            packed = member.read_packed(self._consumed, size)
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


def inflater_for(member: _Deflated, offset: int) -> _Inflater:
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
