"""Taking out of the state dicts the tensors that a sharded save gives to torch.distributed.checkpoint."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.model.errors import RefusedError
from ckpttool.training.parts import stored_name
from ckpttool.training.snapshot import Snapshot
from ckpttool.training.tiles import LocalTile, is_sharded, local_tile

Way = tuple[str, ...]  # The keys that lead to a tensor.
_SEQUENCES = (list, tuple, deque)


@dataclass(frozen=True)
class InShards:
    """Stands in a state dict for a tensor that was taken out of it."""

    way: Way


def tensors_in(value: Any, way: Way) -> Iterator[tuple[Way, Any]]:
    import torch

    pending, entered = [(way, value)], set()
    while pending:
        way, node = pending.pop()
        if isinstance(node, torch.Tensor):
            yield way, node
        elif isinstance(node, (Mapping, *_SEQUENCES)) and id(node) not in entered:
            entered.add(id(node))
            inner = (each for each in _items(node) if isinstance(each[1], (torch.Tensor, Mapping, *_SEQUENCES)))
            pending += reversed([((*way, str(key)), each) for key, each in inner])


def _items(node: Any) -> Any:
    return node.items() if isinstance(node, Mapping) else enumerate(node)


def has_shards(value: Any) -> bool:
    return any(is_sharded(tensor) for _, tensor in tensors_in(value, ()))


class Shards:
    """This rank's tiles of every DTensor. Rank 0 also has the weights that are not sharded."""

    def __init__(self, snapshot: Snapshot, rank: int) -> None:
        self._snapshot, self._rank = snapshot, rank
        self.tiles: dict[Way, LocalTile] = {}
        self.ways: dict[str, Way] = {}  # By the flat names of torch.distributed.checkpoint. It has every rank's.

    def take_from(self, dicts: Mapping[str, Any], models: Sequence[str]) -> dict[str, Any]:
        """The state dicts without the models' weights, and with `InShards` for each other DTensor."""
        import torch

        rest = dict(dicts)
        for name in models:
            rest[name] = copy.copy(dicts[name]) if isinstance(dicts[name], dict) else dict(dicts[name])
            for key, value in dicts[name].items():
                if torch.is_tensor(value) and value.layout == torch.strided:
                    self._take((layout.WEIGHTS_KEY, stored_name(name, key, models)), rest[name].pop(key))
        return {name: self._replaced(each, (layout.PARTS_KEY, name)) for name, each in rest.items()}

    def ties(self) -> list[list[str]]:
        """The groups of names that are one weight."""
        names: dict[int, list[str]] = {}
        for way, tile in self.tiles.items():
            if way[0] == layout.WEIGHTS_KEY and tile.values.numel():
                names.setdefault(id(tile.values), []).append(way[1])
        return [group for group in names.values() if len(group) > 1]

    def _replaced(self, node: Any, way: Way) -> Any:
        if is_sharded(node):
            self._take(way, node)
            return InShards(way)
        if not isinstance(node, (Mapping, *_SEQUENCES)) or not has_shards(node):
            return node
        values = {key: self._replaced(each, (*way, str(key))) for key, each in _items(node)}
        if type(node) is tuple:
            return tuple(values.values())
        if not isinstance(node, (dict, list, deque)):
            return values if isinstance(node, Mapping) else node
        replaced: Any = copy.copy(node)
        for key, each in values.items():
            replaced[key] = each
        return replaced

    def _take(self, way: Way, value: Any) -> None:
        import torch

        where = "/".join(way[1:])
        if self.ways.setdefault(".".join(way), way) is not way:
            raise RefusedError(None, "cannot_hold", f"two tensors would be stored as {where}", "Rename one of them")
        tile = local_tile(value, where)
        is_ours = bool(tile.values.numel()) if is_sharded(value) and value.numel() else self._rank == 0
        if is_ours:
            if not value.numel():
                tile = local_tile(torch.empty(tile.shape, dtype=value.dtype, device="cpu"), where)
            self.tiles[way] = tile._replace(values=self._snapshot.hold(tile.values, where))
