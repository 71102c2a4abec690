"""Cutting tensors into spans of elements, and running one function over all of them on the pool."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from ckpttool.compute.checksums import Ledger
from ckpttool.compute.meter import advance
from ckpttool.compute.pool import run_units
from ckpttool.model.blob import Blob
from ckpttool.model.errors import UnreadableError
from ckpttool.model.limits import MAX_EXPANDED_BYTES, MAX_EXPANSION_RATIO, MIB
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import CHUNK_BYTES, Tensor
from ckpttool.storage import crc
from ckpttool.storage.scratch import scratch
from ckpttool.storage.store import store_of

Result = TypeVar("Result")

_SPAN_BYTES = 32 * MIB
_SPANS_AT_ONCE = 512
_TINY_ROW_BYTES = 8192
# What a work function may allocate for itself, beyond the chunks that it is given.
WORK_BYTES = 10 * MIB


@dataclass(frozen=True, slots=True)
class Row:
    """Tensors to be read in step, and whatever the work needs to know about them. All of it is picklable."""

    tensors: tuple[Tensor, ...]
    context: Any = None

    def blobs(self) -> Iterator[Blob]:
        return (blob for tensor in self.tensors if tensor.source for blob in tensor.source.blobs())

    @property
    def numel(self) -> int:
        """Where the tensors differ in size, only the elements that all of them have are read."""
        return min(tensor.numel for tensor in self.tensors)

    @property
    def width(self) -> int:
        return sum(tensor.dtype.itemsize for tensor in self.tensors)

    @property
    def chunk_elements(self) -> int:
        size = max(tensor.source.chunk_bytes if tensor.source else CHUNK_BYTES for tensor in self.tensors)
        return size // max(tensor.dtype.itemsize for tensor in self.tensors)

    @property
    def buffer_bytes(self) -> int:
        """Behind a large chunk, a cast or a mean may hold each element once more, as a float64."""
        count = self.chunk_elements
        return count * (self.width + 8 * (count > CHUNK_BYTES))


@dataclass(frozen=True, slots=True)
class Span:
    row: Row
    start: int
    stop: int

    def chunks(self, max_elements: int | None = None) -> Iterator[tuple[int, list[memoryview]]]:
        """The number of each chunk's first element, and each tensor's bytes, in buffers that the next one reuses.

        `max_elements` bounds what is handed over at once, for work that widens the values.
        """
        tensors, step = self.row.tensors, self.row.chunk_elements
        sizes = [tensor.dtype.itemsize for tensor in tensors]
        for start in range(self.start, self.stop, step):
            count = min(step, self.stop - start)
            buffers = [scratch(f"chunk {index}", count * size) for index, size in enumerate(sizes)]
            for tensor, buffer in zip(tensors, buffers, strict=True):
                tensor.read_into(start, buffer)
            advance(count * sum(sizes))
            if max_elements is None or count <= max_elements:
                yield start, buffers
                continue
            for first in range(0, count, max_elements):
                last = first + max_elements
                yield start + first, [b[first * size : last * size] for b, size in zip(buffers, sizes, strict=True)]


def map_spans(
    work: Callable[[Span], Result],
    rows: Sequence[Row],
    resources: Resources,
    label: str,
    *,
    whole: bool = False,
    ledger: Ledger | None = None,
) -> Generator[tuple[int, Result], None, None]:
    """The index of a row and the result for one of its spans, a row at a time and in order within it.

    An empty tensor has one empty span. `whole` gives each row as one span, for work that cannot be split. The source's
    CRCs are checked after the last result, so run this to its end; with a `ledger` they are only collected there.
    """
    for row in rows:
        for tensor in row.tensors:
            _require_bounded(tensor)
    collected, total_bytes = ledger or Ledger(), sum(row.numel * row.width for row in rows)
    reads_ahead = any(store_of(blob.path).reads_ahead for row in rows for blob in row.blobs())
    # Reading ahead is wasted unless the tensors are taken in the order in which they lie.
    order = sorted(range(len(rows)), key=lambda index: _place(rows[index])) if reads_ahead else range(len(rows))
    # Work on tiny tensors is nearly all the interpreter's, and threads would only take turns at its lock.
    if resources.jobs is None and total_bytes < len(rows) * _TINY_ROW_BYTES and not reads_ahead:
        resources = replace(resources, jobs=1)
    batches = run_units(
        partial(_run_batch, work),
        _batches(rows, order, whole),
        resources,
        label=label,
        total_bytes=total_bytes,
        memory_per_thread=max((row.buffer_bytes for row in rows), default=0) + WORK_BYTES,
    )
    try:
        for results, recorded in batches:
            collected.add(recorded)
            yield from results
    finally:
        batches.close()
    if ledger is None:
        collected.require_sound((tensor for row in rows for tensor in row.tensors), resources)


def _require_bounded(tensor: Tensor) -> None:
    """A broadcast or sparse tensor of a few stored bytes can stand for more values than could ever be read."""
    if tensor.source is not None and tensor.nbytes > MAX_EXPANDED_BYTES:
        stored = tensor.source.stored_bytes
        if tensor.nbytes > stored * MAX_EXPANSION_RATIO:
            path = next((blob.path for blob in tensor.source.blobs()), None)
            detail = f"{tensor.name} would expand from {stored:,} stored bytes to {tensor.nbytes:,}, over the limit"
            raise UnreadableError(path, "limit_exceeded", detail, "Leave it out with --exclude")


def _batches(rows: Sequence[Row], order: Sequence[int], whole: bool) -> Iterator[list[tuple[int, Span]]]:
    """Large tensors are split and small ones grouped, so that each unit is worth handing to a thread."""
    batch: list[tuple[int, Span]] = []
    size = 0
    for index in order:
        row = rows[index]
        numel, width = row.numel, row.width
        step = max(numel, 1)
        if numel * width > _SPAN_BYTES and not whole and not _is_sequential(row):
            step = max(_SPAN_BYTES // width // row.chunk_elements, 1) * row.chunk_elements
        for start in range(0, max(numel, 1), step):
            span = Span(row, start, min(start + step, numel))
            batch.append((index, span))
            size += (span.stop - start) * width
            if size >= _SPAN_BYTES // 2 or len(batch) == _SPANS_AT_ONCE:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _is_sequential(row: Row) -> bool:
    return any(blob.sequential for blob in row.blobs())


def _place(row: Row) -> tuple[str, int]:
    places = ((str(blob.path), blob.position) for blob in row.blobs() if store_of(blob.path).reads_ahead)
    return next(places, ("", 0))


def _run_batch(
    work: Callable[[Span], Result], batch: list[tuple[int, Span]]
) -> tuple[list[tuple[int, Result]], crc.Pieces]:
    with crc.recording() as recorded:
        return [(index, work(span)) for index, span in batch], recorded
