"""Whether a square weight is stored [inputs, outputs], which its shape cannot show."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapters.common.lora.adapter import LoraAdapter

_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def is_stored_transposed(module: str, adapter: LoraAdapter, base_config: Mapping[str, Any]) -> bool:
    """peft goes by each layer's class, and saves one `fan_in_fan_out` for all: that of the last layer it wrapped."""
    scopes = base_config, *(value for value in base_config.values() if isinstance(value, Mapping))
    has_conv1d = any(scope.get("model_type") in _CONV1D_MODELS for scope in scopes)
    if has_conv1d:
        return module.rpartition(".")[2] in _CONV1D_NAMES
    return bool(adapter.config.get("fan_in_fan_out"))
