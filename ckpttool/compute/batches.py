"""Reading many small tensors of one form together, so that one vectorised pass serves them all.

A pass over a batch need settle only the usual case. Whatever it does not settle goes through `spans`, as does every
tensor that is in no batch.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple, TypeVar

from ckpttool.compute.checksums import Ledger
from ckpttool.compute.meter import advance
from ckpttool.compute.pool import run_units
from ckpttool.model.blob import Blob
from ckpttool.model.limits import MIB
from ckpttool.model.resources import Resources
from ckpttool.model.table import SMALL_ELEMENTS, Form, Table
from ckpttool.model.tensor import Tensor
from ckpttool.storage import crc
from ckpttool.storage.scratch import give_back_free_memory, scratch
from ckpttool.storage.store import store_of

Result = TypeVar("Result")

_FEWEST_TENSORS = 16
_MOST_TENSORS = 1024
_MOST_BYTES = MIB // 2  # Of one column in a batch.
_GREAT_MANY = 100_000
_THREAD_BYTES = 8 * MIB


class Batch(NamedTuple):
    """Places in the columns, at which each column's tensors are all of one form."""

    columns: Sequence[Sequence[Tensor]]
    indices: Sequence[int]

    @property
    def forms(self) -> list[Form]:
        return [column[self.indices[0]].form for column in self.columns]


def in_batches(
    columns: Sequence[Sequence[Tensor]], resources: Resources, fits: Callable[..., bool] = lambda *forms: True
) -> tuple[list[Batch], list[int]]:
    """Of lists of tensors that are read in step: the batches, and in order the places that are in none.

    `fits` is asked with one form of each column.
    """
    if resources.cluster is not None:  # A worker is sent only the tensors that it works on.
        return [], list(range(len(columns[0])))
    if len(columns[0]) > _GREAT_MANY:
        give_back_free_memory()  # What reading so long a header has left.
    alike: defaultdict[tuple[Form, ...], array[int]] = defaultdict(partial(array, "L"))
    for index, forms in enumerate(zip(*(map(attrgetter("form"), column) for column in columns), strict=True)):
        alike[forms].append(index)
    batches: list[Batch] = []
    rest: list[int] = []
    for forms, indices in alike.items():
        if len(indices) >= _FEWEST_TENSORS and _are_small(forms) and fits(*forms) and _in_any_order(columns, indices):
            step = min(_MOST_BYTES // max(form.nbytes for form in forms), _MOST_TENSORS)
            batches += [Batch(columns, indices[start : start + step]) for start in range(0, len(indices), step)]
        else:
            rest += indices
    return sorted(batches, key=lambda batch: batch.indices[0]), sorted(rest)


def _are_small(forms: Sequence[Form]) -> bool:
    return 0 < forms[0].numel <= SMALL_ELEMENTS and all(f.numel == forms[0].numel and f.dtype.block == 1 for f in forms)


def _in_any_order(columns: Sequence[Sequence[Tensor]], indices: Sequence[int]) -> bool:
    """Whether these can be read out of their turn at no cost, unlike what is compressed or is fetched ahead."""
    for column in columns:
        table = column[indices[0]].form.table
        sources = [] if table else [column[index].source for index in indices]
        blobs: Sequence[Blob] = table.files if table else [blob for each in sources if each for blob in each.blobs()]
        if not all(sources) or any(blob.sequential or store_of(blob.path).reads_ahead for blob in blobs):
            return False
    return True


def map_batches(
    work: Callable[[Batch, list[memoryview]], Result],
    batches: Sequence[Batch],
    resources: Resources,
    label: str,
    ledger: Ledger,
) -> Generator[tuple[Batch, Result], None, None]:
    """Each batch with its result. `work` is given each column's bytes, one tensor after another.

    CRCs are only collected: ask the `ledger` afterwards.
    """
    if not batches:
        return
    total = sum(len(batch.indices) * sum(form.nbytes for form in batch.forms) for batch in batches)
    results = run_units(
        partial(_run, work), batches, resources, label=label, total_bytes=total, memory_per_thread=_THREAD_BYTES
    )
    try:
        for (result, pieces, sound_rows), batch in zip(results, batches, strict=True):
            ledger.add(pieces)
            for table, rows in sound_rows:
                ledger.add_sound_rows(table, rows)
            yield batch, result
    finally:
        results.close()


def _run(
    work: Callable[[Batch, list[memoryview]], Result], batch: Batch
) -> tuple[Result, crc.Pieces, list[tuple[Table, Sequence[int]]]]:
    buffers, sound_rows = [], []
    with crc.recording() as pieces:
        for number, (column, form) in enumerate(zip(batch.columns, batch.forms, strict=True)):
            size = form.nbytes
            out = scratch(f"chunk {number}", len(batch.indices) * size)
            if form.table is not None:
                sound_rows.append((form.table, form.table.read_rows([column[i].origin for i in batch.indices], out)))
            else:
                for place, index in enumerate(batch.indices):
                    column[index].read_into(0, out[place * size : (place + 1) * size])
            advance(len(out))
            buffers.append(out)
    return work(batch, buffers), pieces, sound_rows
