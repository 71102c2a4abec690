"""Checking that the ranks of a sharded training hold one state between them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.training import parts
from ckpttool.training.digests import bit_sum
from ckpttool.training.shards import Way, tensors_in
from ckpttool.training.tiles import is_sharded, local_tile

Sums = dict[tuple[Way, tuple[int, ...]], tuple[int, ...]]  # By a tensor and the corner of a tile of it.


def shared_tensors(state: parts.Parts, dicts: Mapping[str, Any]) -> dict[Way, Any]:
    """Those that a save has once for all ranks. Each rank's buffers and plain parts are saved for it."""
    found = {}
    for name, part in state.items():
        is_replicated, buffers = parts.is_replicated(name, part), parts.buffer_names(part)
        for way, tensor in tensors_in(dicts[name], (name,)):
            if is_sharded(tensor) or (is_replicated and way[-1] not in buffers):
                found[way] = tensor
    return found


def outline(tensors: Mapping[Way, Any]) -> dict[str, str]:
    """For each part, a digest of its tensors' names, dtypes and shapes."""
    lines: dict[str, list[str]] = {}
    for way, tensor in tensors.items():
        lines.setdefault(way[0], []).append(f"{way} {tensor.dtype} {tuple(tensor.shape)}")
    return {name: hashlib.sha256(ascii(sorted(each)).encode()).hexdigest()[:16] for name, each in lines.items()}


def require_one_outline(outlines: Sequence[Mapping[str, str]]) -> None:
    for rank, each in enumerate(outlines):
        if odd := sorted({name for name, _ in each.items() ^ outlines[0].items()}):
            detail = f"{odd[0]} has other tensors on rank {rank} than on rank 0, as in pipeline parallelism"
            raise RefusedError(None, "ranks_differ", detail, "Save such a state with torch.distributed.checkpoint")


def sums_of_copies(tensors: Mapping[Way, Any], ranks: int) -> Sums:
    """For the tiles that another rank should hold too."""
    import torch

    sums: Sums = {}
    for way, tensor in tensors.items():
        is_spread = is_sharded(tensor) and tensor.device_mesh.size() == ranks
        if tensor.layout == torch.strided and not (is_spread and all(hasattr(p, "dim") for p in tensor.placements)):
            tile = local_tile(tensor, "/".join(way))
            if tile.values.numel():
                sums[way, tile.corner] = bit_sum(tile.values)
    return sums


def notes_on_copies(by_rank: Sequence[Sums]) -> list[Note]:
    first: Sums = {}
    differing = (key[0] for sums in by_rank for key, each in sums.items() if first.setdefault(key, each) != each)
    names = list(dict.fromkeys(map("/".join, differing)))
    text = f"the ranks hold different values for {some(names)}, and only those of the lowest rank are saved"
    return [Note("copies_differ", text)] if names else []
