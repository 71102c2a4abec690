"""Reading written files back, and comparing every value with what was meant."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ckpttool.compute.bands import in_bands
from ckpttool.compute.batches import Batch, in_batches, map_batches
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.sources.quantized import dequantized
from ckpttool.storage.local.steps import opened_to_write
from ckpttool.writers.plan import FilePlan, Plan


def verify_files(plan: Plan, paths: Sequence[Path], resources: Resources) -> None:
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
