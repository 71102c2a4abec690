"""A packed list of varints as the plain array that it stands for."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 16
_LONGEST = 10


@dataclass(frozen=True, slots=True)
class Varints(Blob):
    """The low `itemsize` bytes of each number. The first read counts the numbers in each block of the list."""

    path: Path
    size: int
    packed: Blob
    itemsize: int

    @property
    def position(self) -> int:
        return self.packed.position

    def read_into(self, offset: int, out: memoryview) -> None:
        starts, decoded_starts = _blocks(self)
        block = bisect_right(decoded_starts, offset) - 1
        while out:
            numbers = _decode(self.packed.read(starts[block], starts[block + 1] - starts[block]))
            data = numbers.astype(f"<u{self.itemsize}").tobytes()[offset - decoded_starts[block] :][: len(out)]
            out[: len(data)] = data
            out, offset, block = out[len(data) :], offset + len(data), block + 1


@lru_cache(maxsize=64)
def _blocks(blob: Varints) -> tuple[list[int], list[int]]:
    """Where each block starts, in the list and in the array. A block ends with the last byte of a number."""
    import numpy as np

    starts, decoded_starts = [0], [0]
    while starts[-1] < blob.packed.size:
        ends = np.flatnonzero(np.frombuffer(blob.packed.read(starts[-1], _BLOCK_BYTES), np.uint8) < 0x80)
        if not len(ends) or np.diff(ends, prepend=-1).max() > _LONGEST:
            raise corrupt(blob.path, "a number in a tensor is too long, or has no end")
        starts.append(starts[-1] + int(ends[-1]) + 1)
        decoded_starts.append(decoded_starts[-1] + len(ends) * blob.itemsize)
    if decoded_starts[-1] != blob.size:
        found, wanted = decoded_starts[-1] // blob.itemsize, blob.size // blob.itemsize
        raise corrupt(blob.path, f"a tensor has {found:,} numbers, and its shape needs {wanted:,}")
    return starts, decoded_starts


def _decode(data: bytes) -> NDArray[Any]:
    import numpy as np

    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 0x80) + 1
    lengths = np.diff(ends, prepend=0)
    firsts = ends - lengths
    shifts = 7 * (np.arange(len(octets)) - np.repeat(firsts, lengths))
    return np.bitwise_or.reduceat((octets & 0x7F).astype(np.uint64) << shifts.astype(np.uint64), firsts)
