"""The conventions by which quantizers store one weight as several tensors, a module for each."""

from __future__ import annotations

import re

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.quantization import UNQUANTIZED, Quantization

SETTINGS_KEYS = ("quantization_config", "quantization", "compression_config")  # In a model's config.
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
_PART = re.compile(r"scale|qweight|SCB|absmax|quant_state|_packed$")


def find_quantized(checkpoint: Checkpoint) -> Quantization:
    """A checkpoint's `grouping`. Most have no sign of quantization, and never import the schemes."""
    config = checkpoint.config or {}
    scopes = config, *(value for value in config.values() if isinstance(value, dict))
    is_declared = any(scope.get(key) for scope in scopes for key in SETTINGS_KEYS)
    if not is_declared and not any(_PART.search(t.name) for t in checkpoint.tensors if t.role in ("model", "ema")):
        return UNQUANTIZED
    return UNQUANTIZED
