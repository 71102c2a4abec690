"""The names that configs give to the sizes of a model."""

from __future__ import annotations

import re
from typing import Any, Literal, NamedTuple

Side = Literal["encoder", "decoder"] | None

# Each size under its transformers name, with the others that it goes by.
ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "nlayers", "layers", "num_blocks", "n_blocks", "depth"),
    "hidden_size": ("d_model", "n_embd", "n_embed", "dim", "embed_dim", "emb_dim", "hidden_dim", "model_dim", "width"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "nhead", "nheads", "attention_heads", "heads"),
    "num_key_value_heads": ("n_kv_heads", "n_kv_head", "num_kv_heads", "n_head_kv", "num_query_groups"),
    "head_dim": ("d_kv", "d_head", "kv_channels", "head_size"),
    "intermediate_size": (
        "d_ff", "n_inner", "ffn_dim", "ffn_hidden_size", "dim_feedforward", "mlp_dim", "d_inner", "dff",
        "intermediate_dim", "feed_forward_size",
    ),
    "moe_intermediate_size": (),
    "vocab_size": ("n_vocab", "vocabulary_size"),
    "num_experts": ("num_local_experts", "n_routed_experts", "n_experts", "moe_num_experts"),
    "max_position_embeddings": ("n_positions", "block_size"),
    "num_labels": ("num_classes", "n_classes"),
    "r": ("lora_r", "lora_rank"),
}  # fmt: skip
_SIZES = {alias: size for size, aliases in ALIASES.items() for alias in (size, *aliases)}
_TRANSLATION: dict[str, Side] = {"src_vocab_size": "encoder", "tgt_vocab_size": "decoder"}
_SIDE = re.compile(r"(num_|n_)?(encoder|decoder)_(.+)")
# Keys that only hold a model's settings, and do not name one part of it.
_HOLDERS = frozenset({
    "model", "config", "cfg", "args", "init", "kwargs", "params", "parameters", "hparams", "hyper", "hyperparameters",
    "arch", "architecture", "net", "network", "settings", "options",
})  # fmt: skip
TEXT_WORDS = frozenset({"text", "language", "llm", "lm"})
# Words that name the same part of a model, in configs and in tensors' names.
MODALITIES = (
    frozenset({"vision", "visual", "image", "img", "vit", "video"}),
    frozenset({"audio", "speech", "sound"}),
    TEXT_WORDS,
)


class Meaning(NamedTuple):
    size: str  # A key of ALIASES.
    side: Side = None


def spelled(key: Any) -> str:
    """`Hidden-Size` as `hidden_size`."""
    return re.sub(r"[-\s]+", "_", str(key).strip().strip("-").lower())


def meaning_of(key: str, siblings: Any = ()) -> Meaning | None:
    """Which size a key sets, such as the decoder's layer count for `num_decoder_layers`."""
    key = spelled(key)
    if key == "hidden_dim" and "dim" in siblings:  # As in DistilBERT and llama2.c.
        return Meaning("intermediate_size")
    if key == "encoder_hidden_size":  # The width of what cross-attention is given, which comes from another model.
        return None
    if key in _TRANSLATION:
        return Meaning("vocab_size", _TRANSLATION[key])
    if key in _SIZES:
        return Meaning(_SIZES[key])
    if (match := _SIDE.fullmatch(key)) and (size := _SIZES.get((match[1] or "") + match[3])):
        return Meaning(size, "encoder" if match[2] == "encoder" else "decoder")
    return None


def part_words(key: Any) -> frozenset[str]:
    """The words that say which part of a model a nested config is for. None for `model_args` and the like."""
    return frozenset(spelled(key).split("_")) - _HOLDERS


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0
