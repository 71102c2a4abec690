"""From the chosen tensors to those that are written. The code for --mapping and --fit-to is imported on demand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpttool.compute.renaming import NO_RENAMING, Renaming, rename_tensors
from ckpttool.compute.selection import Selected
from ckpttool.compute.transforms import cast_tensors, shape_tensors
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.notes import Note
from ckpttool.model.tensor import Tensor
from ckpttool.ops.convert import quantized
from ckpttool.ops.convert.job import Job
from ckpttool.ops.convert.records import FitChange
from ckpttool.writers.bundle import Omission


@dataclass
class Weights:
    """The tensors as they will be written, and what became of them on the way."""

    tensors: list[Tensor] = field(default_factory=list)
    cast: int = 0
    omitted: list[Omission] = field(default_factory=list)
    fitted: tuple[FitChange, ...] = ()
    found_renaming: Renaming = NO_RENAMING
    notes: list[Note] = field(default_factory=list)


def weights_of(job: Job, checkpoint: Checkpoint, selected: Selected) -> Weights:
    """Renamed, mapped, shaped, fitted and cast, in that order."""
    path, result = checkpoint.path, Weights()
    named: Sequence[Tensor] = rename_tensors(selected.tensors, job.renaming, path)
    former = [tensor.name for tensor in selected.tensors]
    if job.mapping is not None:
        from ckpttool.ops.convert.mapped import apply_mapping

        mapped = apply_mapping(checkpoint, named, former, job.mapping, job.selection, job.transform, job.resources)
        named, former = mapped.tensors, mapped.former_names
        result.omitted += mapped.omitted
        result.notes += mapped.notes(is_fitted=job.reference is not None)
    parts = quantized.protected_parts(checkpoint, job.transform)
    shaped = shape_tensors(named, former, job.transform, path, job.resources.max_memory, parts)
    if job.reference is not None and shaped:
        from ckpttool.ops.convert import fitting

        fit = fitting.fit(checkpoint, shaped, job.reference, job.resources)
        named, shaped, former, result.fitted = fit.tensors, fit.tensors, [], tuple(fit.changes)
        result.omitted += fit.omitted
        result.found_renaming = fit.renaming
    result.tensors = cast_tensors(shaped, former, job.transform, path, parts)
    result.cast = sum(old.dtype is not new.dtype for old, new in zip(named, result.tensors, strict=False))
    if job.reference is not None:
        from ckpttool.ops.convert import fitting

        needs_config = job.target == "hf" and job.packaging.config is None
        result.notes += fitting.notes(result.tensors, job.reference, job.target, needs_config=needs_config)
    return result
