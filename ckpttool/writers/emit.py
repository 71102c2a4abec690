"""Carrying out a plan: stage, write, sync, check, and only then commit."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ckpttool.compute.bands import in_bands
from ckpttool.compute.batches import Batch, in_batches, map_batches
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.cluster.wire import on_worker
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.errors import CheckpointError, DamagedError, RefusedError
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor, files_of
from ckpttool.sources.quantized import dequantized
from ckpttool.storage import crc
from ckpttool.storage.files import exists, is_same_file, os_errors
from ckpttool.storage.local.steps import opened_to_write, require_temporary_space, write_at
from ckpttool.storage.stage import Stage
from ckpttool.storage.store import store_of
from ckpttool.writers.plan import FilePlan, Plan


def require_room(plan: Plan, *, force: bool) -> None:
    """Refuse, before anything is written, a plan whose names are taken or that the store cannot take."""
    store = store_of(plan.folder)
    for name in (*(file.name for file in reversed(plan.files)), *plan.remove):
        store.require_vacant(plan.folder / name, force)
    store.require_room(plan.folder, [file.size for file in plan.files])


def emit(
    plan: Plan,
    resources: Resources,
    *,
    force: bool = False,
    verify: bool = False,
    approve: Callable[[], None] = lambda: None,
) -> None:
    """Write a plan. However this ends, no marker vouches for files that are not whole.

    On a file system that can rename, the destination is then as it was, or complete. `approve` may raise to
    refuse the output. It is called as late as can be, but before anything leaves the stage.
    """
    require_room(plan, force=force)
    names = [file.name for file in plan.files]
    with os_errors(plan.path), store_of(plan.folder).stage(plan.folder, names) as stage:
        if not stage.can_undo(len({*names, *plan.remove})):
            _protect_sources(plan)
        if stage.builds_elsewhere:
            approve()
            _build_and_send(plan, stage, resources, verify)
        else:
            _build(plan, [stage.path(name) for name in names], resources, verify)
            approve()
        stage.commit(names, remove=plan.remove, overwrite=force)


def _protect_sources(plan: Plan) -> None:
    sources = files_of(tensor for file in plan.files for _, tensor in file.tensors)
    for path in filter(exists, (plan.folder / name for name in (*(file.name for file in plan.files), *plan.remove))):
        if any(is_same_file(path, source) for source in sources):
            detail = (
                "this is one of the input files, and on this storage it could not be restored if the writing failed"
            )
            raise RefusedError(path, "would_lose_source", detail, "Write somewhere else")


def _build_and_send(plan: Plan, stage: Stage, resources: Resources, verify: bool) -> None:
    here = replace(resources, cluster=None)  # No worker sees this machine's temporary folder.
    for file in plan.files:
        require_temporary_space(file.size)
        with os_errors(path := stage.path(file.name)):
            _build(replace(plan, files=[file]), [path], here, verify)
        stage.send(file.name, resources.progress)


def _build(plan: Plan, paths: Sequence[Path], resources: Resources, verify: bool) -> None:
    _write(plan.files, paths, resources)
    for file, path in zip(plan.files, paths, strict=True):
        if file.check is not None:
            file.check(path)
    if verify:
        _verify(plan, paths, resources)


def _write(files: Sequence[FilePlan], paths: Sequence[Path], resources: Resources) -> None:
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


def _verify(plan: Plan, paths: Sequence[Path], resources: Resources) -> None:
    rows, ledger, read = [], Ledger(), list[Tensor]()
    for file, path in zip(plan.files, paths, strict=True):
        shown = plan.folder / file.name
        meant, found = _read_back(file, path, shown)
        read += (*meant, *found)
        batches, rest = in_batches([meant, found], resources)
        for batch, is_same in map_batches(_same_batch, batches, resources, "verifying", ledger):
            rest += () if is_same else batch.indices
        rows += [Row(parts, shown) for index in rest for _, parts in in_bands(meant[index], found[index])]
    for index, is_same in map_spans(_same_bytes, rows, resources, "verifying", ledger=ledger):
        if not is_same:
            raise not_as_written(rows[index].context, f"{rows[index].tensors[0].name} has other values")
    ledger.require_sound(read, resources)


def _read_back(file: FilePlan, path: Path, shown: Path) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors with values that were meant, and what a reader finds for each."""
    if hasattr(os, "posix_fadvise"):  # So that it is the disk that is read, and not its cache.
        with opened_to_write(path) as descriptor:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        pairs = file.read_back(path)
    except CheckpointError as error:
        raise not_as_written(shown, error.detail) from error
    pairs += [(dequantized(meant), dequantized(found)) for meant, found in pairs if meant.layout == "quantized"]
    for meant, found in pairs:
        if meant.form.kind != found.form.kind:
            raise not_as_written(shown, f"{meant.name} has another dtype or shape")
    return [meant for meant, _ in pairs if meant.has_data], [found for meant, found in pairs if meant.has_data]


def _same_batch(batch: Batch, data: list[memoryview]) -> bool:
    return bytes(data[0]) == bytes(data[1])


def _same_bytes(span: Span) -> bool:
    return all(bytes(meant) == bytes(found) for _, (meant, found) in span.chunks(1 << 18))


def not_as_written(path: Path, detail: str) -> DamagedError:
    detail = f"the output did not read back as it was written ({detail}), so it was not kept"
    return DamagedError(path, "verify_failed", detail, "Check the disk and the memory, and try again")
