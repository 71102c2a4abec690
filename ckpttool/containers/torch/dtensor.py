"""DTensors as `torch.save` leaves them in each rank's file, joined by their placements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ckpttool.containers.document import parsing
from ckpttool.model.errors import DamagedError, unsupported
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import OrderedState, children, key_text, lookup, resolve
from ckpttool.sources.sharded import Tile, Tiled, coverage_fault

_GATHER = "Wait if it is still being saved; otherwise put the files of every rank, from one save, in one folder"


class _Cut(NamedTuple):
    """How one dimension of the device mesh divides a tensor."""

    mesh_axis: int
    dimension: int
    stride: int = 1  # Above 1 where later dimensions of the mesh cut first, as with FSDP over tensor parallelism.


class _Piece(NamedTuple):
    local: Tensor
    cuts: tuple[_Cut, ...]
    coordinate: tuple[int, ...]


def _state_of(node: Any) -> dict[str, Any] | None:
    state = (node.attributes or {}).get("state") if isinstance(node, Tensor) else None
    halves = state if isinstance(state, tuple) else (state,)  # Its dict, then its slots.
    return next((half for half in halves if isinstance(half, dict) and {"_local_tensor", "_spec"} <= half.keys()), None)


@dataclass
class RankJoiner:
    """Makes one tree of the trees that the ranks saved. A value that is no DTensor is the lowest rank's."""

    path: Path
    unjoined: list[str] = field(default_factory=list)  # The arrays that several ranks saved and that are no DTensors.
    _done: dict[int, Any] = field(default_factory=dict)

    def join(self, trees: Sequence[Any]) -> Any:
        with parsing(self.path, "a DTensor"):
            return self._join(list(trees), "the tensor")

    def _join(self, nodes: list[Any], name: str) -> Any:
        first = nodes[0]
        if id(first) in self._done:
            return self._done[id(first)]
        if _state_of(first) is not None:
            return self._done.setdefault(id(first), self._tensor(nodes, name))
        if isinstance(first, dict):
            return self._dict([node for node in nodes if isinstance(node, dict)])
        if type(first) in (list, tuple) and all(type(n) is type(first) and len(n) == len(first) for n in nodes):
            joined = type(first)(self._join(list(row), name) for row in zip(*nodes, strict=True))
            return self._done.setdefault(id(first), joined)
        if isinstance(first, Tensor) and first.numel > 1 and len(nodes) > 1:
            self.unjoined.append(name)
        return first

    def _dict(self, nodes: list[dict[Any, Any]]) -> dict[Any, Any]:
        joined: dict[Any, Any] = {}
        if isinstance(nodes[0], OrderedState):
            joined = OrderedState()
            joined.attributes = nodes[0].attributes
        self._done[id(nodes[0])] = joined
        for key in dict.fromkeys(key for node in nodes for key in node):  # Pipeline stages have different keys.
            joined[key] = self._join([node[key] for node in nodes if key in node], key_text(key))
        return joined

    def _tensor(self, nodes: list[Any], name: str) -> Tensor:
        whole: Tensor = nodes[0]
        if any(_state_of(node) is None or (node.dtype, node.shape) != (whole.dtype, whole.shape) for node in nodes):
            raise DamagedError(self.path, "index_mismatch", f"the ranks disagree on what {name} is", _GATHER)
        pieces = [self._piece(node, rank, name) for rank, node in enumerate(nodes)]
        mesh = [max(axis) + 1 for axis in zip(*(piece.coordinate for piece in pieces), strict=True)]
        tiles: dict[tuple[int, ...], Tile] = {}
        for piece in pieces:
            corner, extent = self._box(whole.shape, piece, mesh, name)
            if piece.local.shape != extent or piece.local.dtype != whole.dtype:
                detail = f"the pieces of {name} do not make up its shape {list(whole.shape)}: a rank's file is missing"
                raise DamagedError(self.path, "missing_shard", detail, _GATHER)
            if piece.local.source is not None and 0 not in extent:
                tiles.setdefault(corner, Tile(corner, extent, piece.local.source))  # Replicas have one corner.
        if fault := coverage_fault(self.path, whole.shape, list(tiles.values())):
            raise DamagedError(self.path, "missing_shard", f"the ranks' pieces of {name} {fault}", _GATHER)
        return Tensor(whole.dtype, whole.shape, Tiled.of(whole.shape, whole.dtype.itemsize, list(tiles.values())))

    def _piece(self, node: Tensor, rank: int, name: str) -> _Piece:
        state = _state_of(node) or {}
        local, cuts = resolve(state["_local_tensor"]), []
        if not isinstance(local, Tensor) or local.layout != "dense":
            raise unsupported(self.path, f"a rank's piece of {name} is not a plain tensor")
        placements = [placement for _, placement in children(lookup(state["_spec"], "placements"))]
        for axis, placement in enumerate(placements):
            kind = placement.class_name.rpartition(".")[2]
            if kind in ("Shard", "_StridedShard"):
                dimension = range(len(node.shape))[lookup(placement, "dim")]
                cuts.append(_Cut(axis, dimension, int(lookup(placement, "split_factor") or 1)))
            elif kind != "Replicate":
                raise unsupported(self.path, f"{name} has the placement {kind}, whose pieces cannot be joined")
        coordinate = tuple(map(int, lookup(state["_spec"], "mesh", "_coordinate_on_dim") or (rank,)))
        if len(coordinate) != len(placements) or min(coordinate) < 0:
            raise unsupported(self.path, f"{name} does not record its rank's place in the device mesh")
        return _Piece(local, tuple(cuts), coordinate)

    def _box(
        self, shape: tuple[int, ...], piece: _Piece, mesh: Sequence[int], name: str
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The corner and extent of a piece. Each cut is `torch.chunk`'s: the last parts may be short, or empty."""
        corner, extent = [0] * len(shape), list(shape)
        for cut in sorted(piece.cuts, key=lambda cut: cut.stride):
            later = [mesh[c.mesh_axis] for c in piece.cuts if c.dimension == cut.dimension and c > cut]
            if cut.stride > 1 and later and math.prod(later) < cut.stride:
                raise DamagedError(self.path, "missing_shard", f"some ranks' pieces of {name} are missing", _GATHER)
            if cut.stride not in (1, math.prod(later)):
                raise unsupported(self.path, f"{name} is sharded in strides, in an order that is not known")
            size = extent[cut.dimension]
            step = -(-size // mesh[cut.mesh_axis])
            start = min(step * piece.coordinate[cut.mesh_axis], size)
            corner[cut.dimension] += start
            extent[cut.dimension] = min(step, size - start)
        return tuple(corner), tuple(extent)
