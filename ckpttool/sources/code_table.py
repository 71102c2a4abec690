"""Codes that index a stored table of values, in blocks that run on across rows and have a scale each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpttool.model.tensor import Tensor
from ckpttool.sources.decoded import Decoded, all_floats, buffer, held, read_bytes, read_floats
from ckpttool.sources.scaled import pair_table

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array


@dataclass(frozen=True, eq=False)
class TableCodes(Decoded):
    """table[code] * scale + offset. A table of 16 has two codes a byte, the high nibble first; one of 256 has one."""

    codes: Tensor
    table: Tensor
    scales: Tensor
    block: int
    offset: float = 0.0

    @property
    def width(self) -> int:
        return self.block

    def inputs(self) -> Iterable[Tensor]:
        return self.codes, self.table, self.scales

    def fill(self, first: int, out: Array) -> None:
        import numpy as np

        # Before the codes, since scales that are themselves quantized use the same buffers.
        scales = read_floats(self.scales, first, np.empty(len(out), "<f4"))
        is_pairs = self.table.numel == 16
        table = held((self.table, "table"), None, lambda: self._lookup(is_pairs))
        entries = out.reshape(-1).view(table.dtype)
        start = first * self.block // (1 + is_pairs)
        count = min(len(entries), self.codes.nbytes - start)  # The last block may be short.
        indices = buffer("table indices", (count,), "<i8")
        indices[:] = read_bytes(self.codes, start, count)
        table.take(indices, out=entries[:count], mode="clip")
        out *= scales[:, None]
        if self.offset:
            out += np.float32(self.offset)

    def _lookup(self, is_pairs: bool) -> Array:
        values = all_floats(self.table).ravel()
        return pair_table(values, high_first=True) if is_pairs else values
