"""Writing the bytes of planned files: headers, then values in parallel, then what needs their checksums."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ckpttool.compute.bands import in_bands
from ckpttool.compute.batches import Batch, in_batches, map_batches
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.cluster.wire import on_worker
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.storage import crc
from ckpttool.storage.local.steps import opened_to_write, write_at
from ckpttool.writers.plan import FilePlan


def fill_files(files: Sequence[FilePlan], paths: Sequence[Path], resources: Resources) -> None:
    rows, owners, ledger = [], [], Ledger()
    crcs: list[int] = []
    written: list[Tensor] = []
    for file, path in zip(files, paths, strict=True):
        with opened_to_write(path) as descriptor:
            os.ftruncate(descriptor, file.size)
            for offset, data in file.pieces:
                write_at(descriptor, offset, data)
        location, first = path.absolute(), len(crcs)
        crcs += [0] * len(file.tensors)
        placed = [tensor for _, tensor in file.tensors]
        written += placed
        batches, rest = in_batches([placed], resources)
        for batch, found in map_batches(partial(_write_batch, file, location), batches, resources, "writing", ledger):
            for index, value in zip(batch.indices, found, strict=False):
                crcs[first + index] = value
        for index in rest:
            own = _rows_of(location, *file.tensors[index], wants_crc=file.closing is not None)
            rows += own
            owners += [first + index] * len(own)
    for index, share in map_spans(_write_span, rows, resources, "writing", ledger=ledger):
        crcs[owners[index]] ^= share
    ledger.require_sound(written, resources)
    first = 0
    for file, path in zip(files, paths, strict=True):
        with opened_to_write(path) as descriptor:
            for offset, data in file.closing(crcs[first : first + len(file.tensors)]) if file.closing else ():
                write_at(descriptor, offset, data)
            os.fsync(descriptor)
        first += len(file.tensors)


def _write_batch(file: FilePlan, path: Path, batch: Batch, data: list[memoryview]) -> list[int]:
    """Neighbours are written at once. Gives each tensor's CRC-32, if the file wants them."""
    (values,), size = data, batch.forms[0].nbytes
    offsets = [file.tensors[index][0] for index in batch.indices]
    firsts = [0, *(place for place in range(1, len(offsets)) if offsets[place] != offsets[place - 1] + size)]
    with opened_to_write(path, create=False) as descriptor:
        for first, after in pairwise([*firsts, len(offsets)]):
            write_at(descriptor, offsets[first], values[first * size : after * size])
    return [crc.crc32(values[start : start + size]) for start in range(0, len(values), size) if file.closing]


def _rows_of(path: Path, offset: int, tensor: Tensor, *, wants_crc: bool) -> list[Row]:
    size, end = tensor.dtype.itemsize, offset + tensor.nbytes if wants_crc else None
    rows = []
    for column, (band,) in in_bands(tensor):
        gap = 0 if band is tensor else (tensor.shape[1] - band.shape[1]) * size
        rows.append(Row((band,), _Place(path, offset + column * size, gap, end)))
    return rows


class _Place(NamedTuple):
    path: Path
    offset: int
    gap: int  # The bytes between the rows of a band, which the other bands fill.
    end: int | None  # Where the whole tensor ends, if its CRC-32 is wanted.


def _write_span(span: Span) -> int:
    """Gives these bytes' share of their tensor's CRC-32."""
    place: _Place = span.row.context
    share = 0
    with opened_to_write(place.path, create=False) as descriptor:  # On a cluster, a unit may outlive its stage.
        for offset, data in _pieces(span, place):
            write_at(descriptor, offset, data)
            if place.end is not None:
                share ^= crc.share(data, place.end - offset - len(data))
        if on_worker():
            os.fsync(descriptor)
    return share


def _pieces(span: Span, place: _Place) -> Iterator[tuple[int, memoryview]]:
    (tensor,) = span.row.tensors
    itemsize = tensor.dtype.itemsize
    run = tensor.shape[1] * itemsize if place.gap else tensor.nbytes
    for start, (chunk,) in span.chunks():
        position = start * itemsize
        while chunk:
            row, within = divmod(position, run)
            yield place.offset + position + row * place.gap, chunk[: run - within]
            position, chunk = position + run - within, chunk[run - within :]
