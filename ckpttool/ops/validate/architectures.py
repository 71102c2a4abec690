"""The architectures in which a field with a usual name does not mean the usual thing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# For each size, the values of `model_type` that derive the real one in some other way.
_IRREGULAR = {
    "num_hidden_layers": {"dory", "hrm_text", "mask2former", "oneformer", "mixformer-sequential", "phi-msft"},
    "depths": {"hgnet_v2", "levit"},
    "hidden_size": {"mobilebert"},
    "vocab_size": {
        "mllama_text_model", "moshi", "kyutai_speech_to_text", "clvp_encoder", "csm_depth_decoder_model",
        "musicgen_decoder", "musicgen_melody_decoder",
    },
    "intermediate_size": {
        "glm4v_vision", "glm4v_moe_vision", "glm4v", "glm4v_moe", "lfm2", "moshi", "kyutai_speech_to_text", "deimv2",
        "qwen", "recurrent_gemma",
    },
    "num_key_value_heads": {"bailing_hybrid", "kimi_linear"},
}  # fmt: skip


def is_irregular(config: Mapping[str, Any], size: str) -> bool:
    return str(config.get("model_type")) in _IRREGULAR.get(size, ())
