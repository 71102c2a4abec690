"""Short numbers that stand for the values of live tensors."""

from __future__ import annotations

import itertools
import math
from typing import Any

from ckpttool.sources.strided import c_strides
from ckpttool.storage import crc
from ckpttool.training.tiles import LocalTile

_WORD_BYTES = 8


def crc_share(tile: LocalTile) -> int:
    """The CRC-32 of a whole tensor is the exclusive or of its tiles' shares, however it is sharded."""
    extent, itemsize = tuple(tile.values.shape), tile.values.element_size()
    if not tile.values.numel():
        return 0
    data, strides = _octets(tile.values.cpu()).numpy().data, c_strides(tile.shape)
    # From the last dimension that is split, the tile's elements are neighbours in the whole tensor too.
    split = max((axis for axis, size in enumerate(extent) if size != tile.shape[axis]), default=0)
    length, total, share = math.prod(extent[split:]) * itemsize, math.prod(tile.shape) * itemsize, 0
    first = sum(start * stride for start, stride in zip(tile.corner, strides, strict=True))
    for number, index in enumerate(itertools.product(*map(range, extent[:split]))):
        start = first + sum(each * stride for each, stride in zip(index, strides, strict=False))
        share ^= crc.share(data[number * length : (number + 1) * length], total - start * itemsize - length)
    return share


def bit_sum(values: Any) -> tuple[int, ...]:
    """Changes when training changes the values. Unlike a CRC it is taken on their device, so it costs a save little."""
    import torch

    if not values.numel():
        return ()
    octets = _octets(values)
    if octets.storage_offset() % _WORD_BYTES:
        octets = octets.clone()
    whole = len(octets) - len(octets) % _WORD_BYTES
    return int(octets[:whole].view(torch.int64).sum()), *octets[whole:].tolist()


def _octets(values: Any) -> Any:
    import torch

    flat = values.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # A lone element may have any stride.
