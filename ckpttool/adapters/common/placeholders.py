"""Weights that were saved under ZeRO-3 or FSDP without being gathered: they have their names, and nothing in them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ckpttool.model.checkpoint import Problem
from ckpttool.model.errors import DamagedError
from ckpttool.model.tensor import Tensor, forms_of

PLACEHOLDERS = "placeholder_weights"


def placeholder_problem(path: Path, tensors: Sequence[Tensor]) -> Problem | None:
    """A sound model may have an empty buffer, but not mostly empty weights, nor an empty one beside its bias."""
    if not any(form.shape == (0,) for form in forms_of(tensors)):
        return None
    model = {tensor.name: tensor for tensor in tensors if tensor.role == "model" and tensor.layout == "dense"}
    weights = [name for name in model if name.endswith("weight")]
    empty = [name for name in weights if model[name].shape == (0,)]
    if not empty:
        return None
    # ZeRO-3 leaves small parameters whole, so biases and norms may outnumber the matrices.
    biases = (model.get(f"{name.removesuffix('weight')}bias") for name in empty)
    lacks_matrices = len(empty) > 1 and all(len(model[name].shape) < 2 for name in weights)
    if len(empty) * 2 <= len(weights) and not lacks_matrices and not any(bias and bias.numel for bias in biases):
        return None
    detail = f"{len(empty):,} of its weights, such as {empty[0]}, are empty placeholders for sharded ones"
    remedy = "Give the sharded checkpoint that was saved with it"
    return Problem(DamagedError(path, PLACEHOLDERS, detail, remedy), ("model",), unreadable=False)
