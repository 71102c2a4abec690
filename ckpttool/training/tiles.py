"""DTensors: the tile of one that this rank holds, and reading just that tile from a checkpoint."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpttool.model.blob import Blob
from ckpttool.model.errors import RefusedError
from ckpttool.model.limits import MIB
from ckpttool.model.tensor import Tensor, no_such_type
from ckpttool.sources.sharded import Tiled
from ckpttool.sources.strided import c_strides

_BYTES_PER_READ = 8 * MIB


class LocalTile(NamedTuple):
    """A rectangular part of a tensor. For a tensor that is not sharded, it is the whole."""

    values: Any
    corner: tuple[int, ...]
    shape: tuple[int, ...]  # Of the whole tensor.


class Spread(NamedTuple):
    """How a tensor is to lie on the ranks."""

    mesh: Any
    placements: tuple[Any, ...]


def may_be_sharded() -> bool:
    """There is no DTensor without a process group."""
    import torch.distributed as dist

    return bool(dist.is_available() and dist.is_initialized())


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import, and there is no DTensor without it.
    return module is not None and isinstance(value, module.DTensor)


def local_tile(value: Any, where: str) -> LocalTile:
    shape = tuple(value.shape)
    if not is_sharded(value):
        return LocalTile(value.detach(), (0,) * len(shape), shape)
    if any(each.is_partial() for each in value.placements):
        detail = f"{where} is a DTensor of partial sums, which no rank holds the values of"
        raise RefusedError(None, "cannot_hold", detail, "Have state_dict() redistribute it first")
    return LocalTile(
        value._local_tensor.detach(), _box_of(shape, Spread(value.device_mesh, value.placements))[0], shape
    )


def _box_of(shape: tuple[int, ...], spread: Spread) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """This rank's corner and extent, by the function that torch.distributed.checkpoint uses."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    extent, corner = compute_local_shape_and_global_offset(shape, spread.mesh, spread.placements)
    return tuple(corner), tuple(extent)


def spread_like(live: Any, shape: Sequence[int]) -> Spread | None:
    """For a tensor of this shape that goes with `live`. It may have size 1 where `live` has more, as a mean does."""
    if not is_sharded(live) or len(shape) != live.dim():
        return None
    if any(size not in (1, whole) for size, whole in zip(shape, live.shape, strict=True)):
        return None
    from torch.distributed.tensor import Replicate

    def fits(placement: Any) -> bool:
        return hasattr(placement, "dim") and shape[placement.dim] == live.shape[placement.dim]

    return Spread(live.device_mesh, tuple(each if fits(each) else Replicate() for each in live.placements))


def read_sharded(tensor: Tensor, spread: Spread, verified: set[Blob]) -> Any:
    """A DTensor of which only this rank's tile is read. Checksums are checked, but for the records in `verified`."""
    import torch
    from torch.distributed.tensor import DTensor

    if tensor.layout == "quantized" or not hasattr(torch, str(tensor.dtype)):
        raise no_such_type(tensor, "torch")
    corner, extent = _box_of(tensor.shape, spread)
    local = torch.empty(extent, dtype=getattr(torch, str(tensor.dtype)), device="cpu")
    if local.numel():
        _read_box(tensor, corner, local)
        for record in {blob.enclosing()[0] for blob in _blobs_under(tensor, corner, extent)} - verified:
            record.verify(tensor.name)
            verified.add(record)
    shape, stride = torch.Size(tensor.shape), c_strides(tensor.shape)
    return DTensor.from_local(local, spread.mesh, spread.placements, run_check=False, shape=shape, stride=stride)


def _read_box(tensor: Tensor, corner: tuple[int, ...], out: Any) -> None:
    """A few whole rows at a time, of which the box's columns are kept."""
    import torch

    if not tensor.shape:
        tensor.read_into(0, out.view(-1).view(torch.uint8).numpy().data)
        return
    width = math.prod(tensor.shape[1:])
    count = max(1, _BYTES_PER_READ // (width * tensor.dtype.itemsize))
    columns = [slice(start, start + size) for start, size in zip(corner[1:], out.shape[1:], strict=True)]
    has_whole_rows = out.shape[1:] == tensor.shape[1:]
    for first in range(0, len(out), count):
        wanted = out[first : first + count]
        rows = wanted if has_whole_rows else wanted.new_empty((len(wanted), *tensor.shape[1:]))
        tensor.read_into((corner[0] + first) * width, rows.view(-1).view(torch.uint8).numpy().data)
        if not has_whole_rows:
            wanted.copy_(rows[(slice(None), *columns)])


def _blobs_under(tensor: Tensor, corner: tuple[int, ...], extent: tuple[int, ...]) -> list[Blob]:
    if not isinstance(tensor.source, Tiled):
        return list(tensor.source.blobs()) if tensor.source else []
    return [
        blob
        for tile in tensor.source.tiles
        if all(a < b + m and b < a + n for a, n, b, m in zip(corner, extent, tile.corner, tile.extent, strict=True))
        for blob in tile.source.blobs()
    ]
