"""Telling a tied name that a format leaves out from a tensor that is really gone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from ckpttool.compute.compare.pairs import comparable, compare
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.ops.diff.sides import Side

_EMBEDDING = re.compile(r"(emb|wte|shared)[^.]*\.weight$")
_HEAD = re.compile(r"(head|decoder|out|proj|predictions|lm_loss)[^.]*\.(weight|bias)$")
_MAX_CANDIDATES = 8


def left_out_ties(
    side: Side, leftovers: Sequence[Tensor], partners: Mapping[Tensor, Tensor], other: Side, resources: Resources
) -> dict[Tensor, Tensor]:
    """For each leftover that is only another name for a paired tensor, what that tensor is paired with."""
    if not leftovers:
        return {}
    # A file that itself holds the tensor under several names did not drop this one for being tied.
    names = Counter((tensor.role, tensor.memory) for tensor in other.tensors)
    twins: dict[Hashable, Tensor] = {
        (ours.role, ours.memory): theirs
        for ours, theirs in partners.items()
        if ours.memory is not None and names[theirs.role, theirs.memory] == 1
    }
    found = {tensor: twins[key] for tensor in leftovers if (key := (tensor.role, tensor.memory)) in twins}
    suspects = _suspected_copies([t for t in leftovers if t not in found and t.role == "model"], partners, other)
    for (tensor, twin), result in zip(suspects, compare(suspects, resources), strict=True):
        if result is not None and result.distance is None:
            found.setdefault(tensor, partners[twin])
    return found


def _suspected_copies(
    leftovers: Sequence[Tensor], partners: Mapping[Tensor, Tensor], other: Side
) -> list[tuple[Tensor, Tensor]]:
    """A format without ties may hold a copy under each name.

    Equal values alone prove nothing (all new biases are zero), so the other checkpoint must also say that it ties them.
    """
    named = {theirs.name: ours for ours, theirs in partners.items() if ours.role == "model"}
    vocabulary: dict[tuple[int, ...], list[Tensor]] = {}
    if _ties_embeddings(other.checkpoint):
        for tensor in filter(_is_vocabulary, named.values()):
            vocabulary.setdefault(tensor.shape, []).append(tensor)
    suspects = []
    for tensor in leftovers:
        recorded = named.get(other.checkpoint.metadata.get(tensor.name, ""))  # As safetensors' save_model notes it.
        alike = vocabulary.get(tensor.shape, []) if _is_vocabulary(tensor) else []
        twins_by_name = [recorded] if recorded else [twin for twin in alike if _may_be_tied(tensor, twin)]
        suspects += [
            (tensor, twin)
            for twin in twins_by_name[:_MAX_CANDIDATES]
            if (twin.dtype, twin.shape) == (tensor.dtype, tensor.shape) and comparable(tensor, twin)
        ]
    return suspects


def _ties_embeddings(checkpoint: Checkpoint) -> bool:
    """A model's config leaves the field out where it has its default, which is to tie."""
    config = checkpoint.config or {}
    return config.get("tie_word_embeddings", "model_type" in config) is True


def _is_vocabulary(tensor: Tensor) -> bool:
    return bool(_EMBEDDING.search(tensor.name) or _HEAD.search(tensor.name)) and not re.search(r"\.\d+\.", tensor.name)


def _may_be_tied(first: Tensor, second: Tensor) -> bool:
    """An embedding and a head or another embedding; or a head's bias, kept in the head and in its last layer."""
    if len(first.shape) == 2:
        return bool(_EMBEDDING.search(first.name) or _EMBEDDING.search(second.name))
    outer, inner = sorted((first.name, second.name), key=len)
    return inner == f"{outer.removesuffix('.bias')}.decoder.bias"
