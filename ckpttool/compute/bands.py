"""Cutting a wide transposed matrix into bands of columns, so that the work on it grows no faster than its size.

Each chunk of a transposed matrix takes a piece of every stored row. The more of those there are, the shorter each piece
must be to fit in memory, and the number of reads would grow with the square of the size. A band has a fixed number.
"""

from __future__ import annotations

from dataclasses import replace

from ckpttool.model.tensor import CHUNK_BYTES, Tensor

BAND_COLUMNS = 4096


def in_bands(*tensors: Tensor) -> list[tuple[int, tuple[Tensor, ...]]]:
    """Each band's first column, and that part of every tensor. Most tensors are one band, which is all of them."""
    whole = [(0, tensors)]
    width = tensors[0].shape[-1] if tensors[0].shape else 0
    if width <= 2 * BAND_COLUMNS or any(tensor.shape[1:] != (width,) for tensor in tensors):
        return whole
    if not any(tensor.source and tensor.source.chunk_bytes > CHUNK_BYTES for tensor in tensors):
        return whole
    bands = []
    for first in range(0, width, BAND_COLUMNS):
        columns, parts = range(first, min(first + BAND_COLUMNS, width)), []
        for tensor in tensors:
            source = tensor.source and tensor.source.band((tensor.shape[0], width), columns)
            if source is None:
                return whole
            parts.append(replace(tensor, shape=(tensor.shape[0], len(columns)), source=source))
        bands.append((first, tuple(parts)))
    return bands
