"""Checking the CRCs of the records that tensors come from, reading only what other work has not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from ckpttool.compute.pool import advance, run_units
from ckpttool.model.blob import Blob
from ckpttool.model.errors import DamagedError
from ckpttool.model.limits import MIB
from ckpttool.model.resources import Resources
from ckpttool.model.table import Table
from ckpttool.model.tensor import CHUNK_BYTES, Tensor
from ckpttool.storage import crc
from ckpttool.storage.scratch import scratch

_GAP_BYTES = 32 * MIB
_GAPS_AT_ONCE = 256
_Gap = tuple[Blob, int, int]


class Ledger:
    """The CRCs of the pieces read so far, in any order, by any thread."""

    def __init__(self) -> None:
        self._pieces: crc.Pieces = {}
        self._sound_rows: dict[Table, bytearray] = {}

    def add(self, recorded: crc.Pieces) -> None:
        for record, pieces in recorded.items():
            self._pieces.setdefault(record, []).extend(pieces)

    def add_sound_rows(self, table: Table, rows: Sequence[int]) -> None:
        if rows:
            sound = self._sound_rows.get(table) or self._sound_rows.setdefault(table, bytearray(len(table.positions)))
            for row in rows:
                sound[row] = True

    def _is_sound(self, table: Table, row: int) -> bool:
        return table in self._sound_rows and bool(self._sound_rows[table][row])

    def mismatches(
        self, tensors: Iterable[Tensor], resources: Resources, also: Iterable[Blob] = ()
    ) -> list[DamagedError]:
        """An error for each record that fails, among those that these tensors draw on and those in `also`."""
        holds: dict[Blob, str] = {}
        is_bare = cache(lambda table: not table.is_checked)
        for tensor in tensors:
            if (table := tensor.form.table) and (is_bare(table) or self._is_sound(table, tensor.origin)):
                continue
            for blob in tensor.source.blobs() if tensor.source else ():
                if (record := blob.enclosing()[0]).crc is not None:
                    holds.setdefault(record, tensor.name)
        for record in also:
            if not (record.cell and self._is_sound(*record.cell)):
                holds.setdefault(record, "")
        gaps = [gap for record in holds for gap in self._keep_chain(record)]
        if gaps:
            total = sum(stop - start for _, start, stop in gaps)
            batches = list(_batches(gaps))
            results = run_units(
                _read_gaps, batches, resources, label="checking CRCs", total_bytes=total, memory_per_thread=4 * MIB
            )
            for batch, crcs in zip(batches, results, strict=True):
                for (record, start, stop), value in zip(batch, crcs, strict=True):
                    self._pieces[record].append((start, stop, value))
        return [record.crc_mismatch(name) for record, name in holds.items() if self._whole(record) != record.crc]

    def require_sound(self, tensors: Iterable[Tensor], resources: Resources) -> None:
        for error in self.mismatches(tensors, resources):
            raise error

    def _keep_chain(self, record: Blob) -> list[_Gap]:
        """Drop the pieces that overlap others, and return what is then left uncovered."""
        chain: list[crc.Piece] = []
        gaps, position = [], 0
        for piece in (*sorted(self._pieces.get(record, ()), key=lambda p: (p[0], -p[1])), (record.size,) * 3):
            if piece[0] >= position:
                size = max(piece[0] - position, 1) if record.sequential else _GAP_BYTES
                gaps += [(record, start, min(start + size, piece[0])) for start in range(position, piece[0], size)]
                chain.append(piece)
                position = piece[1]
        self._pieces[record] = chain[:-1]
        return gaps

    def _whole(self, record: Blob) -> int:
        total = 0
        for start, stop, value in sorted(self._pieces[record]):
            total = record.crc_kind.combine(total, value, stop - start)
        return total


def _batches(gaps: list[_Gap]) -> Iterator[list[_Gap]]:
    batch: list[_Gap] = []
    size = 0
    for gap in gaps:
        batch.append(gap)
        size += gap[2] - gap[1]
        if size >= _GAP_BYTES or len(batch) == _GAPS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _read_gaps(gaps: list[_Gap]) -> list[int]:
    results = []
    for record, start, stop in gaps:
        value = 0
        for offset in range(start, stop, CHUNK_BYTES):
            chunk = scratch("crc", min(CHUNK_BYTES, stop - offset))
            record.read_into(offset, chunk)
            value = record.crc_kind.extend(chunk, value)
            advance(len(chunk))
        results.append(value)
    return results
