"""GPT-2's Conv1D: a linear layer whose weight is [inputs, outputs], which the shape of a square one cannot show."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")
_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def is_conv1d(module: str, config: Mapping[str, Any]) -> bool | None:
    """None for a model that is not known to have such layers."""
    scopes = config, *(value for value in config.values() if isinstance(value, Mapping))
    if any(scope.get("model_type") in _MODELS for scope in scopes):
        return module.rpartition(".")[2] in _NAMES
    return None
