"""The weighted mean of tensors, worked out in float64 as it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ckpttool.compute.cast import RoundsItself, cast_into, cast_tensor, unrounded
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.limits import MIB
from ckpttool.model.numbers import decode
from ckpttool.model.tensor import CHUNK_BYTES, Source, Tensor
from ckpttool.sources.decoded import buffer
from ckpttool.storage.scratch import scratch

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_BLOCK = 1 << 17  # Elements at a time, so that the temporaries stay in the processor's cache.
_LARGE_CHUNK_BYTES = 16 * MIB  # For terms that are transposed or in tiles.
_HALVES = {DType.COMPLEX32: DType.FLOAT16, DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}


@dataclass(frozen=True, slots=True)
class Mean(RoundsItself):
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
        with np.errstate(all="ignore"):
            for index, (source, dtype, weight) in enumerate(self.terms):
                raw = scratch("mean input", count * dtype.itemsize)
                source.read_into(start, raw)
                real = _HALVES.get(dtype, dtype)
                for first in range(0, len(total), _BLOCK):
                    values = _numbers(raw[first * real.itemsize : (first + _BLOCK) * real.itemsize], real)
                    _accumulate(total[first : first + _BLOCK], values, weight, is_first=not index)
            np.divide(total, math.fsum(weight for _, _, weight in self.terms), result)

    def read_rounded(self, start: int, target: DType, out: memoryview) -> bool:
        """The plain mean of two needs no float64: it is one sum, which rounds to the same float32 by either way."""
        from ckpttool.sources.simd_casts import midpoints

        if [(dtype, weight) for _, dtype, weight in self.terms] not in ([(target, 1)] * 2, [(target, 0.5)] * 2):
            return False
        if target not in (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16):
            return False
        a, b = scratch("mean input", len(out)), scratch("mean other input", len(out))
        for (source, _, _), raw in zip(self.terms, (a, b), strict=True):
            source.read_into(start, raw)
        return midpoints(a, b, target, out) or _midpoints_in_float32(a, b, target, out)


def _numbers(raw: memoryview, dtype: DType) -> Array:
    """numpy is slow with the types narrower than float32."""
    from ckpttool.sources.simd_casts import widen

    if dtype.itemsize >= 4:
        return decode(raw, dtype)
    return widen(raw, dtype, buffer("mean values", (len(raw) // dtype.itemsize,), "<f4"))


def _accumulate(sums: Array, values: Array, weight: float, *, is_first: bool) -> None:
    import numpy as np

    if is_first:
        np.multiply(values, weight, sums, dtype=np.float64)
    elif weight == 1:
        sums += values
    else:
        sums += np.multiply(values, weight, buffer("mean term", sums.shape, "<f8"), dtype=np.float64)


def _midpoints_in_float32(a: memoryview, b: memoryview, dtype: DType, out: memoryview) -> bool:
    """False if a value is not finite, which may be only because a sum overflowed."""
    import numpy as np

    size = dtype.itemsize
    with np.errstate(all="ignore"):
        for first in range(0, len(out), _BLOCK * size):
            part = slice(first, first + _BLOCK * size)
            result = out[part]
            means = np.frombuffer(result if size == 4 else scratch("mean term", 2 * len(result)), "<f4")
            means[:] = _numbers(a[part], dtype)
            means += _numbers(b[part], dtype)
            means *= 0.5
            if not (math.isfinite(means.min()) and math.isfinite(means.max())):
                return False
            if size < 4:
                cast_into(means.data.cast("B"), DType.FLOAT32, dtype, result)
    return True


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
