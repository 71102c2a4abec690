"""Reading many small tensors of one file at once."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.limits import MIB
from ckpttool.model.table import Table
from ckpttool.sources.dense import Contiguous
from ckpttool.storage.blobs import Slice
from ckpttool.storage.scratch import scratch

_WIDEST_GAP = 1 << 15  # Reading past so many bytes costs about as much as a read of its own.
_LONGEST_READ = MIB


class Packed(Table):
    """Rows that follow each other without a gap. `positions` ends with the end of the last."""

    positions: array[int]

    def __init__(self, file: Blob, start: int) -> None:
        self.file, self.positions = file, array("Q", [start])

    def blob(self, row: int) -> Blob:
        start = self.positions[row]
        return Slice(self.file.path, self.positions[row + 1] - start, self.file, start)

    def source(self, row: int, dtype: DType) -> Contiguous:
        return Contiguous(self.blob(row), 0, dtype.itemsize)

    def read_rows(self, rows: Sequence[int], out: memoryview) -> Sequence[int]:
        positions = self.positions
        if list(rows) == list(range(rows[0], rows[0] + len(rows))):
            self.file.read_into(positions[rows[0]], out)
            return ()
        starts, size = [positions[row] for row in rows], len(out) // len(rows)
        for index, data in read_ranges(self.file, starts, [start + size for start in starts]):
            out[index * size : (index + 1) * size] = data
        return ()


def read_ranges(file: Blob, starts: Sequence[int], stops: Sequence[int]) -> Iterator[tuple[int, memoryview]]:
    """The index and the bytes of each range, in the file's order. Neighbours are taken in one read."""
    order = sorted(range(len(starts)), key=starts.__getitem__)
    while order:
        first = end = starts[order[0]]
        count = 0
        for index in order:
            if count and (starts[index] - end > _WIDEST_GAP or stops[index] - first > _LONGEST_READ):
                break
            end, count = max(end, stops[index]), count + 1
        data = scratch("neighbours", end - first)
        file.read_into(first, data)
        for index in order[:count]:
            yield index, data[starts[index] - first : stops[index] - first]
        del order[:count]
