"""The conventions by which quantizers store one weight as several tensors, a module for each."""

from __future__ import annotations

import re

from ckpttool.adapters.common.quantized.module import CODE_TYPES
from ckpttool.adapters.common.quantized.settings import settings_in
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.quantization import UNQUANTIZED, Quantization
from ckpttool.model.tensor import forms_of

_PART = re.compile(r"scale|qweight|SCB|absmax|quant_state|_packed$")


def find_quantized(checkpoint: Checkpoint) -> Quantization:
    """A checkpoint's `grouping`. Most have no sign of quantization, and never import the schemes."""
    weights = [tensor for tensor in checkpoint.tensors if tensor.role in ("model", "ema")]
    has_parts = any(form.dtype in CODE_TYPES for form in forms_of(weights)) and any(
        _PART.search(t.name) for t in weights
    )
    if not has_parts and not settings_in(checkpoint.config or {}):
        return UNQUANTIZED
    from ckpttool.adapters.common.quantized.grouping import group_weights

    return group_weights(checkpoint)
