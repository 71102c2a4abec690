"""The weighted mean of tensors, worked out in float64 as it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpttool.compute.cast import cast_tensor, unrounded
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.limits import MIB
from ckpttool.model.numbers import decode
from ckpttool.model.tensor import CHUNK_BYTES, Source, Tensor
from ckpttool.storage.scratch import scratch

_BLOCK = 1 << 16  # Elements at a time, so that the temporaries stay in the processor's cache.
_LARGE_CHUNK_BYTES = 16 * MIB  # For terms that are transposed or in tiles.
_HALVES = {DType.COMPLEX32: DType.FLOAT16, DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}


@dataclass(frozen=True, slots=True)
class Mean(Source):
    """Reads as `dtype`, which is float64 or complex. The mean of tensors that are tied in every input is tied."""

    terms: tuple[tuple[Source, DType, float], ...]
    dtype: DType

    def blobs(self) -> tuple[Blob, ...]:
        return tuple(blob for source, _, _ in self.terms for blob in source.blobs())

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        terms = tuple((part, dtype, w) for source, dtype, w in self.terms if (part := source.band(shape, columns)))
        return replace(self, terms=terms) if len(terms) == len(self.terms) else None

    @property
    def chunk_bytes(self) -> int:
        wanted = max(source.chunk_bytes for source, _, _ in self.terms)
        return CHUNK_BYTES if wanted <= CHUNK_BYTES else _LARGE_CHUNK_BYTES

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        count = len(out) // self.dtype.itemsize
        result = np.frombuffer(out, _HALVES.get(self.dtype, self.dtype).numpy)
        total = result if result.itemsize == 8 else np.frombuffer(scratch("mean total", 8 * len(result)), np.float64)
        term = np.frombuffer(scratch("mean term", 8 * _BLOCK), np.float64)
        with np.errstate(all="ignore"):
            for index, (source, dtype, weight) in enumerate(self.terms):
                raw = scratch("mean input", count * dtype.itemsize)
                source.read_into(start, raw)
                real = _HALVES.get(dtype, dtype)
                for first in range(0, len(total), _BLOCK):
                    values = decode(raw[first * real.itemsize : (first + _BLOCK) * real.itemsize], real)
                    sums = total[first : first + _BLOCK]
                    if index:
                        sums += np.multiply(values, weight, term[: len(sums)], dtype=np.float64)
                    else:
                        np.multiply(values, weight, sums, dtype=np.float64)
            np.divide(total, math.fsum(weight for _, _, weight in self.terms), result)


def mean_of(tensors: Sequence[Tensor], weights: Sequence[float], like: Tensor) -> Tensor:
    """The mean of float or complex tensors of one shape, with the name and dtype of `like`."""
    # A weight of zero leaves its tensor out, where multiplying would let a NaN or an Inf through.
    terms = tuple(
        (t.source, t.dtype, w) for t, w in zip(map(unrounded, tensors), weights, strict=True) if t.source and w
    )
    if like.dtype.category == "complex":
        return replace(like, source=Mean(terms, like.dtype))
    exact = replace(like, dtype=DType.FLOAT64, source=Mean(terms, DType.FLOAT64))
    return cast_tensor(exact, like.dtype, on_overflow="refuse")
