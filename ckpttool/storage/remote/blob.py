"""A remote file, read through one bounded cache that fetches further ahead the longer a reader goes on in order.

Headers thus take a few small requests, and values a stream of large concurrent ones.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

from ckpttool.model.blob import Blob
from ckpttool.model.errors import require_within
from ckpttool.model.limits import MIB
from ckpttool.storage.outages import raising_outages
from ckpttool.storage.remote.answers import Info, Transient
from ckpttool.storage.remote.path import RemotePath
from ckpttool.storage.sampling import is_sampling

_CACHE_BYTES = 48 * MIB
_SMALLEST = 64 << 10
_FOR_A_NUMBER = 4 << 10  # Some formats put a count before each tensor.
_LARGEST = 8 * MIB
_RANGES_AHEAD = 2
_RANGES_REMEMBERED = 256
_CONNECTIONS = 16
_SCATTERED_READS = 16


@dataclass(frozen=True, slots=True)
class RemoteBlob(Blob):
    """A file as it was when opened: every range is checked to come from that version."""

    path: RemotePath
    size: int
    info: Info

    def read_into(self, offset: int, out: memoryview) -> None:
        _cache(os.getpid()).read_into(self, offset, out, in_bulk=False)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        ranges, in_bulk = _cache(os.getpid()), len(out) > size * _SCATTERED_READS
        for index, offset in enumerate(offsets):
            ranges.read_into(self, offset, out[index * size : (index + 1) * size], in_bulk)

    def fetch(self, start: int, stop: int) -> bytes | bytearray:
        def once() -> bytes | bytearray:
            data = self.path.store.fetch(self.path, self.info, start, stop)
            if len(data) != stop - start:
                raise Transient(f"{len(data):,} bytes came of the {stop - start:,} asked for")
            return data

        return self.path.store.attempt(self.path, once)


@dataclass(eq=False, slots=True)
class _Range:
    file: Hashable
    start: int
    stop: int
    run: int  # How many bytes were read in order before it.
    data: Future[bytes | bytearray] | None  # None once dropped: it is remembered so as not to be fetched ahead again.
    is_spent: bool = False


class _Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ranges: list[_Range] = []  # The one last used is last.
        self._readers: deque[Hashable] = deque(maxlen=64)
        self._pool = ThreadPoolExecutor(_CONNECTIONS, "ckpttool-fetch")

    def read_into(self, blob: RemoteBlob, offset: int, out: memoryview, in_bulk: bool) -> None:
        require_within(blob.path, "a read", offset + len(out), blob.size)
        file, end = (blob.path.view.token, blob.path.names, blob.info.version), offset + len(out)
        position = offset
        while position < end:
            with self._lock:
                found = self._covering(blob, file, position, end, in_bulk)
                pending = found.data
                self._trim()
            assert pending is not None
            try:
                with raising_outages():
                    data = memoryview(pending.result())
            except Exception:
                with self._lock:
                    found.data = None  # The failure is not kept for a later reader.
                raise
            stop = min(end, found.stop)
            out[position - offset : stop - offset] = data[position - found.start : stop - found.start]
            found.is_spent = stop == found.stop
            position = stop

    def _covering(self, blob: RemoteBlob, file: Hashable, start: int, end: int, in_bulk: bool) -> _Range:
        own = [each for each in self._ranges if each.file == file]
        self._readers.append((threading.get_ident(), file))
        # Readers share the cache, so that none pushes out what another has yet to read.
        largest = min(max(_CACHE_BYTES // len(set(self._readers)) // (_RANGES_AHEAD + 1), _SMALLEST), _LARGEST)
        found = next((each for each in own if each.start <= start < each.stop), None)
        if found is not None and found.data is None:  # Another pass over the file has begun.
            self._ranges = [each for each in self._ranges if each.file != file or each.data is not None]
            own, found = [each for each in own if each.data is not None], None
        if found is None:
            run = 0 if is_sampling() else _read_in_order(own, start, end, in_bulk)
            least = _FOR_A_NUMBER if end - start <= 8 or (is_sampling() and not in_bulk) else _SMALLEST
            size = max(min(end - start, _LARGEST), min(run, largest), least)
            found = self._request(blob, file, own, start, size, run)
        self._ranges.remove(found)
        self._ranges.append(found)
        if found.run >= _LARGEST and not is_sampling():
            self._read_ahead(blob, own, found, largest)
        return found

    def _read_ahead(self, blob: RemoteBlob, own: list[_Range], found: _Range, size: int) -> None:
        last = found
        for _ in range(_RANGES_AHEAD):
            if last.stop == blob.size or last.data is None:
                break
            following = next((each for each in own if each.start == last.stop), None)
            last = following or self._request(blob, found.file, own, last.stop, size, found.run)

    def _request(self, blob: RemoteBlob, file: Hashable, own: list[_Range], start: int, size: int, run: int) -> _Range:
        stop = min(start + size, blob.size, *(each.start for each in own if each.start > start))
        if blob.size <= _SMALLEST and not own:
            start, stop = 0, blob.size
        new = _Range(file, start, stop, run, self._pool.submit(blob.fetch, start, stop))
        own.append(new)
        self._ranges.append(new)
        return new

    def _trim(self) -> None:
        del self._ranges[:-_RANGES_REMEMBERED]
        held = [each for each in self._ranges if each.data is not None]
        excess = sum(each.stop - each.start for each in held) - _CACHE_BYTES
        for each in sorted(held, key=lambda each: not each.is_spent) if excess > 0 else ():
            if excess > 0:
                each.data, excess = None, excess - (each.stop - each.start)


def _read_in_order(own: list[_Range], start: int, end: int, in_bulk: bool) -> int:
    """How many bytes to count as read in order before this read."""
    run = max((each.run + each.stop - each.start for each in own if 0 <= start - each.stop < _SMALLEST), default=0)
    is_streaming = in_bulk or (end - start >= MIB // 2 and any(each.run >= _LARGEST for each in own))
    return max(run, _LARGEST) if is_streaming else run


@cache
def _cache(_process: int) -> _Cache:
    """One for each process, as a fork inherits no threads."""
    return _Cache()
