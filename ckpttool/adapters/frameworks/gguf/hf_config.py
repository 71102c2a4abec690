"""A Hugging Face config from a GGUF file's keys."""

from __future__ import annotations

import math
from typing import Any

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.numbers import read_numbers

_CLASSES = {"llama": "Llama", "mistral": "Mistral", "mixtral": "Mixtral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_SIZES = {
    "num_hidden_layers": "block_count", "hidden_size": "embedding_length", "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
}  # fmt: skip
_TOKENS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}
_LOW_FREQUENCY, _HIGH_FREQUENCY = 1.0, 4.0  # Of every Llama 3 model.


class Keys:
    """The keys of the model's architecture, without their prefix."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.all, self.weights = checkpoint.path, checkpoint.config or {}, checkpoint.by_role("model")
        self.architecture = str(self.all.get("general.architecture", "not given"))

    def get(self, key: str, default: Any = None) -> Any:
        return self.all.get(f"{self.architecture}.{key}", default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise self.cannot_say(f"it gives {self.architecture}.{key} as {str(value)[:40]}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return math.ceil(self.number(key, default))

    @property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @property
    def key_heads(self) -> int:
        return self.count("attention.head_count_kv", self.heads)

    def cannot_say(self, why: str) -> RefusedError:
        detail = f"no config.json can be built from its metadata: {why}"
        return RefusedError(self.path, "no_config", detail, "Give the original model's config.json with --config")


def build_config(keys: Keys) -> dict[str, Any]:
    kind = "mixtral" if keys.get("expert_count") and keys.architecture in ("llama", "mistral") else keys.architecture
    config: dict[str, Any] = {"architectures": [f"{_CLASSES[kind]}ForCausalLM"], "model_type": kind}
    config |= {field: keys.count(key) for field, key in _SIZES.items()}
    head_size = keys.count("attention.key_length", config["hidden_size"] // keys.heads)
    if "token_embd.weight" not in keys.weights or len(keys.weights["token_embd.weight"].shape) != 2:
        raise keys.cannot_say("it has no token_embd.weight matrix")
    if keys.get("rope.dimension_count", head_size) != head_size:
        raise keys.cannot_say("it rotates only part of each head")
    config |= {
        "num_attention_heads": keys.heads,
        "num_key_value_heads": keys.key_heads,
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "vocab_size": keys.weights["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in keys.weights,
        # In the spelling of transformers 4, which 5 also reads.
        "rope_theta": keys.number("rope.freq_base", 10000.0),
    }
    if scaling := _rope_scaling(keys, config):
        config["rope_scaling"] = scaling
    tokens = {field: keys.all.get(f"tokenizer.ggml.{key}") for field, key in _TOKENS.items()}
    return config | _own_fields(keys, kind) | {field: number for field, number in tokens.items() if number is not None}


def _own_fields(keys: Keys, kind: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if kind in ("llama", "qwen3"):
        fields["attention_bias"] = "blk.0.attn_q.bias" in keys.weights
    if kind == "llama":
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in keys.weights
    if kind in ("mistral", "mixtral"):
        fields["sliding_window"] = keys.get("attention.sliding_window")
    if kind == "mixtral":
        fields |= {
            "num_local_experts": keys.count("expert_count"),
            "num_experts_per_tok": keys.count("expert_used_count"),
        }
    return fields


def _rope_scaling(keys: Keys, config: dict[str, Any]) -> dict[str, Any] | None:
    if "rope_freqs.weight" in keys.weights:
        return _llama3_scaling(keys, config)
    kind = keys.get("rope.scaling.type", "none")
    if kind == "none":
        return None
    if kind not in ("linear", "yarn"):
        raise keys.cannot_say(f"its rope scaling is {kind}")
    scaling = {"rope_type": kind, "factor": keys.number("rope.scaling.factor")}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = keys.count("rope.scaling.original_context_length")
        betas = {name: keys.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
        scaling |= {name: value for name, value in betas.items() if value}
    return scaling


def _llama3_scaling(keys: Keys, config: dict[str, Any]) -> dict[str, Any]:
    """The file has only the factor of each frequency. These are the settings that give the same factors again."""
    import numpy as np

    stored = read_numbers(keys.weights["rope_freqs.weight"].dequantized()).astype(np.float64)
    if len(stored) == config["head_dim"] // 2 and len(stored) and stored.max() >= 1:
        factor = float(stored.max())
        wavelengths = 2 * math.pi * config["rope_theta"] ** (np.arange(len(stored)) / len(stored))
        for length in (8192, *(1 << power for power in range(4, 21))):
            smooth = np.clip((length / wavelengths - _LOW_FREQUENCY) / (_HIGH_FREQUENCY - _LOW_FREQUENCY), 0, 1)
            if np.allclose(1 / ((1 - smooth) / factor + smooth), stored, rtol=1e-4):
                return {
                    "rope_type": "llama3", "factor": factor, "original_max_position_embeddings": length,
                    "low_freq_factor": _LOW_FREQUENCY, "high_freq_factor": _HIGH_FREQUENCY,
                }  # fmt: skip
    raise keys.cannot_say("its rope_freqs are not those of Llama 3")
