"""Putting the weights, their tree and the facts about them into the bundle that a writer takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from ckpttool.compute.selection import Selected
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import BY_NAME
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Role, Tensor
from ckpttool.ops.convert.job import Job, is_whole
from ckpttool.ops.convert.state import Shaper
from ckpttool.ops.convert.weights import Weights
from ckpttool.writers.bundle import Bundle, Omission


def bundle_of(job: Job, checkpoint: Checkpoint, selected: Selected, weights: Weights) -> tuple[Bundle, list[Omission]]:
    path, whole, tensors = checkpoint.path, is_whole(job.selection), weights.tensors
    shaper = Shaper(checkpoint, tensors if job.reference is None else list(tensors), job.selection, job.renaming)
    # Extra state and module versions are of the source's own model, which a mapping leaves behind.
    with_companions = job.target == "torch" and job.mapping is None
    state = shaper.whole() if whole else shaper.flat(with_companions=with_companions)
    if job.reference is not None and with_companions:
        from ckpttool.ops.convert import fitting

        state, of_extras = fitting.with_extra_state(tensors, state, weights.found_renaming, job.reference)
        weights.fitted += tuple(of_extras)
    if not tensors and not (whole and state):
        raise _no_tensors(checkpoint, selected)
    kept = set(tensors if selected.omitted else ())
    omitted = [Omission(t.role, t.name, reason, t.nbytes) for t, reason in selected.omitted if t not in kept]
    omitted += [each for each in shaper.dropped if (each.name, job.target) != ("config", "hf")]
    omitted += weights.omitted
    bundle = Bundle(
        path=path,
        tensors=tuple(tensors),
        state=state,
        whole=whole,
        facts=_facts(checkpoint, selected.roles, tensors),
        metadata=checkpoint.metadata,
        source_files=checkpoint.files,
        part=job.selection.part,
        cast_to=BY_NAME.get(job.transform.dtype or ""),
    )
    return bundle, omitted


def _facts(checkpoint: Checkpoint, roles: Sequence[Role], tensors: Sequence[Tensor]) -> dict[str, Any]:
    names = [tensor.name for tensor in tensors if tensor.role == "model"]
    return {
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "metrics": dict(checkpoint.metrics),
        "config": None if checkpoint.config is None else dict(checkpoint.config),
        "parts": [part for part in checkpoint.parts if any(name.startswith(f"{part}.") for name in names)],
        "optimizers": [astuple(each) for each in checkpoint.optimizers if "optimizer" in roles],
    }


def _no_tensors(checkpoint: Checkpoint, selected: Selected) -> RefusedError:
    others = Counter(tensor.role for tensor, reason in selected.omitted if reason == "include")
    if any(reason != "include" for _, reason in selected.omitted):
        detail, remedy = "the selection leaves no tensor to write", "See the names with `ckpttool inspect --all`"
    elif others:
        held = ", ".join(f"{count:,} {role}" for role, count in others.items())
        detail = f"it has no {' or '.join(selected.roles)} tensors to write, only {held}"
        remedy = f"Take those with --include {','.join(others)}, or --include all"
    else:
        detail, remedy = "it has no tensors to write", "See what it holds with `ckpttool inspect --all`"
    return RefusedError(checkpoint.path, "no_tensors", detail, remedy)
