"""What differs from rank to rank: the random state, a loader's position, a model's buffers."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.training import parts
from ckpttool.training.digests import crc_share
from ckpttool.training.parts import Key, Parts
from ckpttool.training.randomness import random_state
from ckpttool.training.snapshot import Snapshot, require_storable
from ckpttool.training.tiles import is_sharded, local_tile
from ckpttool.training.values import to_tree


@dataclass(frozen=True)
class RankState:
    """Trees that can be sent to rank 0."""

    rng: Any
    parts: Mapping[str, Any]
    buffers: Mapping[str, Any]  # Those that differ from rank 0's, by `<part>/<name>`.


def buffer_digests(state: Parts, dicts: Mapping[str, Any]) -> dict[Key, str]:
    """The ranks compare these, so that a buffer which they all share, such as a large mask, is never sent."""
    import torch

    digests = {}
    for name, part in state.items():
        for key in sorted(parts.buffer_names(part)):
            value = dicts[name].get(key) if isinstance(dicts[name], Mapping) else None
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and not is_sharded(value):
                require_storable(value, f"{name}/{key}")
                digests[name, key] = f"{tuple(value.shape)} {crc_share(local_tile(value, key))}"
    return digests


def capture(state: Parts, dicts: Mapping[str, Any], buffers: Mapping[str, Any], *, is_alone: bool) -> RankState:
    snapshot = Snapshot(copy=True)
    own = [] if is_alone else [name for name, part in state.items() if not parts.is_replicated(name, part)]
    captured = RankState(
        to_tree(random_state(), snapshot, "rng"),
        {name: to_tree(dicts[name], snapshot, name) for name in own},
        {where: snapshot.take(value, where) for where, value in buffers.items()},
    )
    snapshot.seal()
    return captured


def merged(ranks: Sequence[RankState]) -> dict[str, Any]:
    """The entries of the state file. A part is stored again only for the ranks on which it differs from rank 0's."""
    first = {name: pickle.dumps(tree) for name, tree in ranks[0].parts.items()}
    own = [{name: tree for name, tree in each.parts.items() if pickle.dumps(tree) != first.get(name)}
           for each in ranks[1:]]  # fmt: skip
    buffers = {rank: dict(each.buffers) for rank, each in enumerate(ranks) if each.buffers}
    return {
        "rng": [each.rng for each in ranks],
        "rank_parts": {rank: trees for rank, trees in enumerate(own, start=1) if trees},
        **({"rank_buffers": buffers} if buffers else {}),
    }
