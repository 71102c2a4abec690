"""The weights that transformers ties again on loading, and so need not be stored twice."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import tied_groups

# The names that transformers fills in from the embedding, and those that it fills them from. Any other tie is one
# that the model's class may not know of, so each of its names is stored.
_FILLED_ON_LOAD = re.compile(
    r"(.*\.)?(\w*lm_head|proj_out|embed_out|vocab_projector|output_projection|(en|de)coder\.embed_tokens)\.weight"
    r"|((.*\.)?(lm_head|predictions)\.)?decoder\.(weight|bias)"
)
_FILLED_FROM = re.compile(
    r"(.*\.)?(shared|wte|embed_tokens|embed_in|\w*embeddings)\.weight|(.*\.)?(lm_head|predictions)\.bias"
)
_PREDICTS_TOKENS = re.compile(r".*(LM|LMHeadModel|ForConditionalGeneration|ForPreTraining)")


def ties_embeddings(config: Mapping[str, Any]) -> bool:
    """Version 4 of transformers left the key out of a config when it was true."""
    scopes = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    stated = [each["tie_word_embeddings"] for each in scopes if each.get("tie_word_embeddings") is not None]
    return all(stated) if stated else "transformers_version" in config


def has_tied_head(config: Mapping[str, Any]) -> bool:
    """A model without a head, such as BertModel, says in its config that it ties one all the same."""
    classes = config.get("architectures")
    named = isinstance(classes, list) and any(_PREDICTS_TOKENS.fullmatch(str(each)) for each in classes)
    return named and ties_embeddings(config)


def is_filled_on_load(name: str) -> bool:
    return bool(_FILLED_ON_LOAD.fullmatch(name))


def possible_origins(head: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights that `head` could be filled in from, if the config ties embeddings."""
    if not is_filled_on_load(head.name):
        return []
    alike = [t for t in weights if t is not head and t.shape == head.shape and _FILLED_FROM.fullmatch(t.name)]
    if _FILLED_FROM.fullmatch(head.name):  # An encoder and a decoder have one embedding only if it is `shared`.
        return [tensor for tensor in alike if tensor.name.endswith("shared.weight")]
    return sorted(alike, key=lambda tensor: is_filled_on_load(tensor.name))


def without_tied_heads(weights: Sequence[Tensor], config: Mapping[str, Any]) -> list[Tensor]:
    """Only the config tells transformers to tie them again."""
    if not ties_embeddings(config):
        return list(weights)
    dropped = set()
    for group in tied_groups(weights):
        origins = [tensor for tensor in group if _FILLED_FROM.fullmatch(tensor.name)]
        if origins:
            kept = min(origins, key=lambda tensor: is_filled_on_load(tensor.name))
            heads = {tensor for tensor in group if tensor is not kept and is_filled_on_load(tensor.name)}
            dropped |= heads if kept.name.endswith("shared.weight") else heads.difference(origins)
    return [tensor for tensor in weights if tensor not in dropped]
