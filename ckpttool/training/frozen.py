"""The weights that `trainable_only` leaves out, and the fingerprints that stand in for them."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from typing import Any

from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.training import parts
from ckpttool.training.digests import bit_sum, crc_share
from ckpttool.training.parts import Key, Parts
from ckpttool.training.ranks import Ranks
from ckpttool.training.snapshot import dtype_name, require_storable
from ckpttool.training.tiles import LocalTile, local_tile


class FrozenWeights:
    """Those that were frozen when training began, and have been frozen and unchanged at every save since.

    `requires_grad` alone would lose a layer that is frozen after it has trained, and a teacher that is updated by hand.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.has_begun = False
        self._sums: dict[Key, tuple[int, ...]] = {}  # Of this rank's tiles.
        self._fingerprints: dict[Key, str] = {}

    def begin(self, state: Parts) -> None:
        """Take these parts' weights as they are now for those that the script can load again. Every rank calls it."""
        tiles: dict[Key, LocalTile] = {}
        self._ranks.together(lambda: tiles.update(_tiles(state, _frozen_keys(state))))
        self._fingerprints |= _fingerprints(tiles, self._ranks)
        self._sums |= {key: bit_sum(tile.values) for key, tile in tiles.items()}
        self.has_begun = True

    def thawed(self, state: Parts, dicts: Mapping[str, Any]) -> dict[Key, bool]:
        """Those that this rank can no longer leave out, each with whether it is still marked as frozen."""
        marked = _frozen_keys(state)
        present = {key: dicts[key[0]][key[1]] for key in self._sums if key[0] in dicts and key[1] in dicts[key[0]]}
        return {
            key: key in marked
            for key, before in self._sums.items()
            if key not in marked or key not in present or bit_sum(local_tile(present[key], key[1]).values) != before
        }

    def forget(self, thawed: Iterable[Mapping[Key, bool]]) -> list[Note]:
        """Store from now on what any rank found thawed."""
        found = {key: is_marked for each in thawed for key, is_marked in each.items()}
        for key in found:
            self._sums.pop(key, None)
            self._fingerprints.pop(key, None)
        changed = ["/".join(key) for key, is_marked in found.items() if is_marked]
        text = f"frozen weights have changed, so trainable_only stores them too: {some(changed)}"
        return [Note("frozen_changed", text)] if changed else []

    def left_out_of(self, dicts: Mapping[str, Any]) -> dict[str, Any]:
        """The state dicts without them."""
        kept = dict(dicts)
        for name, keys in self.table().items():
            kept[name] = copy.copy(dicts[name])
            for key in keys:
                del kept[name][key]
        return kept

    def table(self) -> dict[str, dict[str, str]]:
        """The fingerprints by part and name, as they are stored."""
        table: dict[str, dict[str, str]] = {}
        for (name, key), fingerprint in self._fingerprints.items():
            table.setdefault(name, {})[key] = fingerprint
        return table


def unlike_saved(state: Parts, table: Mapping[str, Mapping[str, str]], ranks: Ranks) -> list[Key]:
    """The live weights that differ from those which a checkpoint left out. Every rank calls it."""
    saved = {(name, key): each for name in table if name in state for key, each in table[name].items()}
    if not saved:
        return []
    tiles: dict[Key, LocalTile] = {}
    ranks.together(lambda: tiles.update(_tiles(state, saved)))
    return [key for key, fingerprint in _fingerprints(tiles, ranks).items() if fingerprint != saved[key]]


def _frozen_keys(state: Parts) -> set[Key]:
    """An average follows the training whatever its flags say."""
    return {
        (name, key)
        for name, part in state.items()
        if not parts.is_average(name, part)
        for key in parts.frozen_names(part)
    }


def _tiles(state: Parts, keys: Collection[Key]) -> dict[Key, LocalTile]:
    """Those that the state has values for."""
    import torch

    tiles, names = {}, {name for name, _ in keys}
    for name in filter(names.__contains__, state):
        for key, value in parts.bare_state_dict(state[name]).items():
            if (name, key) in keys and not (torch.nn.parameter.is_lazy(value) or value.is_meta):
                tiles[name, key] = local_tile(value, f"{name}/{key}")
                require_storable(tiles[name, key].values, f"{name}/{key}")
    return tiles


def _fingerprints(tiles: Mapping[Key, LocalTile], ranks: Ranks) -> dict[Key, str]:
    """The same on any number of ranks. Copies of a tile count once."""
    by_rank = ranks.together(lambda: {key: (tile.corner, crc_share(tile)) for key, tile in tiles.items()})
    found = {}
    for key, tile in tiles.items():
        shares = {each[key] for each in by_rank if key in each}
        checksum = reduce(operator.xor, (share for _, share in shares))
        found[key] = f"{dtype_name(tile.values.dtype)} {list(tile.shape)} crc32:{checksum:08x}"
    return found
