"""Casting between float types, rounding exactly as `torch.Tensor.to` does on a CPU."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError
from ckpttool.model.numbers import decode, float8_table
from ckpttool.model.tensor import CHUNK_BYTES, Source, Tensor
from ckpttool.storage.scratch import scratch

if TYPE_CHECKING:
    from numpy.typing import NDArray

# What becomes of a finite value too large for the target. "inf" is whatever torch makes of it: types without an
# infinity give NaN or their largest value.
Overflow = Literal["refuse", "clamp", "inf"]

LARGEST = {
    DType.FLOAT64: 1.7976931348623157e308, DType.FLOAT32: 3.4028234663852886e38, DType.FLOAT16: 65504.0,
    DType.BFLOAT16: 3.3895313892515355e38, DType.FLOAT8_E4M3FN: 448.0, DType.FLOAT8_E4M3FNUZ: 240.0,
    DType.FLOAT8_E5M2: 57344.0, DType.FLOAT8_E5M2FNUZ: 57344.0, DType.FLOAT8_E8M0FNU: 2.0**127,
}  # fmt: skip
# Halfway to the value that would follow the largest. A tie rounds up, except in e4m3fn, whose largest is even.
_FIRST_TOO_LARGE = {
    DType.FLOAT32: float("inf"), DType.FLOAT16: 65520.0, DType.BFLOAT16: 2.0**128 - 2.0**119,
    DType.FLOAT8_E4M3FN: 464.0 + 2.0**-15, DType.FLOAT8_E4M3FNUZ: 248.0, DType.FLOAT8_E5M2: 61440.0,
    DType.FLOAT8_E5M2FNUZ: 61440.0, DType.FLOAT8_E8M0FNU: 1.5 * 2.0**127,
}  # fmt: skip
_BLOCK = 1 << 18  # Elements at a time, so that the temporaries stay in the processor's cache.


class Overflowed(RefusedError):
    """Raised by a cast that refuses overflow, on reading the first value that does not fit."""


class RoundsItself(Source):
    """Computed values that may have a shorter way to a narrow type than through their own."""

    __slots__ = ()

    @abstractmethod
    def read_rounded(self, start: int, target: DType, out: memoryview) -> bool:
        """Fill `out` with exactly what a cast would. False if there is no such way, or a value is not finite."""


def cast_into(raw: memoryview, source: DType, target: DType, out: memoryview) -> None:
    """Fill `out` with the elements of `raw` as another float type. Only a NaN's payload may differ from torch's."""
    if source is target:
        out[:] = raw
        return
    wide, narrow = source.itemsize, target.itemsize
    for first in range(0, len(raw) // wide, _BLOCK):
        last = first + _BLOCK
        block, result = raw[first * wide : last * wide], out[first * narrow : last * narrow]
        if not _cast_in_range(block, source, target, result):
            _encode(decode(block, source), target, result)


def cast_tensor(tensor: Tensor, dtype: DType, *, on_overflow: Overflow = "inf") -> Tensor:
    """A float tensor as another float type, cast as it is read. Tied tensors stay tied."""
    if tensor.dtype.category != "float" or dtype.category != "float":
        raise ValueError(f"only floats are cast, not {tensor.dtype} to {dtype}")
    if tensor.dtype is dtype:
        return tensor
    if tensor.source is None:
        return replace(tensor, dtype=dtype)
    on_overflow = on_overflow if can_overflow(tensor.dtype, dtype) else "inf"
    return replace(tensor, dtype=dtype, source=Cast(tensor.source, tensor.dtype, dtype, on_overflow), layout="dense")


def unrounded(tensor: Tensor) -> Tensor:
    """A computed tensor, such as a mean, before it was rounded, so that a cast does not round it twice."""
    if isinstance(tensor.source, Cast):
        return replace(tensor, dtype=tensor.source.source, source=tensor.source.stored)
    return tensor


def can_overflow(source: DType, target: DType) -> bool:
    return LARGEST[source] > LARGEST[target]


def too_large(values: NDArray[Any], target: DType) -> NDArray[Any] | None:
    """A mask of the finite values that round to more than the target holds, or None if there are none."""
    import numpy as np

    with np.errstate(all="ignore"):
        if not len(values) or max(float(values.max()), -float(values.min())) <= LARGEST[target]:
            return None  # A NaN makes that comparison false, and so takes the longer way.
        mask: NDArray[Any] = (np.abs(values.astype(np.float32)) >= _FIRST_TOO_LARGE[target]) & np.isfinite(values)
    return mask if mask.any() else None


@dataclass(frozen=True, slots=True)
class Cast(Source):
    stored: Source
    source: DType
    target: DType
    on_overflow: Overflow = "inf"

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        stored = self.stored.band(shape, columns)
        return stored and replace(self, stored=stored)

    @property
    def chunk_bytes(self) -> int:
        wanted = self.stored.chunk_bytes
        if wanted == CHUNK_BYTES:  # Which several reads may fill, so that writes are no smaller than others.
            return wanted
        return max(wanted * self.target.itemsize // max(self.source.itemsize, self.target.itemsize), 8)

    def read_into(self, start: int, out: memoryview) -> None:
        if isinstance(self.stored, RoundsItself) and self.stored.read_rounded(start, self.target, out):
            return
        wide, narrow = self.source.itemsize, self.target.itemsize
        count, step = len(out) // narrow, max(self.stored.chunk_bytes // wide, 1)
        for first in range(0, count, step):
            size = min(step, count - first)
            # Named by the types, so that a cast of a cast does not read into the buffer that it is filling.
            raw = scratch(f"cast {self.source} {self.target}", size * wide)
            self.stored.read_into(start + first, raw)
            for begin in range(0, size, _BLOCK):
                end = min(begin + _BLOCK, size)
                block, result = raw[begin * wide : end * wide], out[(first + begin) * narrow : (first + end) * narrow]
                if not _cast_in_range(block, self.source, self.target, result):
                    _encode(self._fitted(decode(block, self.source)), self.target, result)

    def _fitted(self, values: NDArray[Any]) -> NDArray[Any]:
        import numpy as np

        mask = None if self.on_overflow == "inf" else too_large(values, self.target)
        if mask is None:
            return values
        if self.on_overflow == "refuse":
            path: Path | None = next((blob.path for blob in self.blobs()), None)
            detail = f"{values[mask][0]:g} is too large for {self.target}"
            raise Overflowed(path, "overflow", detail, "Choose a wider dtype")
        values = values.astype(np.float64)
        values[mask] = np.copysign(LARGEST[self.target], values[mask])
        return values


def _cast_in_range(raw: memoryview, source: DType, target: DType, out: memoryview) -> bool:
    """The usual case, which allocates nothing. False if a value is NaN or too large, or there are only a few."""
    import numpy as np

    from ckpttool.sources import simd_casts

    count = len(raw) // source.itemsize
    if count < simd_casts.WORTH_SIMD:
        return False
    with np.errstate(all="ignore"):
        if source is DType.FLOAT32:
            values = np.frombuffer(raw, "<f4")
        else:
            room = out if target is DType.FLOAT32 else scratch("cast values", 4 * count)
            values = simd_casts.widen(raw, source, np.frombuffer(room, "<f4"))
        if not -LARGEST[target] <= float(values.min()) <= float(values.max()) <= LARGEST[target]:
            return False
    if target is not DType.FLOAT32:
        _encode(values, target, out, may_be_nan=False)
    return True


def _encode(values: NDArray[Any], target: DType, out: memoryview, *, may_be_nan: bool = True) -> None:
    import numpy as np

    from ckpttool.sources import simd_casts

    with np.errstate(all="ignore"):
        if target is not DType.FLOAT64:  # torch narrows a float64 by way of float32, and so rounds it twice.
            values = values.astype(np.float32, copy=False)
        if target.numpy is not None:
            narrowed = np.frombuffer(out, target.numpy)
            if target is not DType.FLOAT16 or not simd_casts.cast(values.data, DType.FLOAT32, narrowed):
                narrowed[:] = values
            return
        if target is DType.BFLOAT16:
            words = np.frombuffer(out, "<u2")
            if len(values) < simd_casts.WORTH_SIMD or not simd_casts.to_bfloat16(values, words):
                words[:] = simd_casts.rounded_upper_halves(values.view(np.uint32))
            if may_be_nan and np.isnan(values.max()):
                words[np.isnan(values)] = 0x7FC0
            return
        bits = values.view(np.uint32)
        upper = bits >> 16
        upper |= (bits & 0xFFFF) != 0  # The lower half matters only in whether it is zero, which this bit can say.
        np.frombuffer(out, np.uint8)[:] = _float8_codes(target).take(upper)


@cache
def _float8_codes(target: DType) -> NDArray[Any]:
    """The code for each value that the upper half of a float32 can have."""
    import numpy as np

    upper = np.arange(1 << 16, dtype=np.uint32)
    if target is DType.FLOAT8_E8M0FNU:  # An exponent alone: the sign is dropped, and a tie rounds up.
        exponent, fraction = (upper >> 7) & 0xFF, upper & 0x7F
        rounds_up = (fraction > 0x40) | ((fraction == 0x40) & (exponent > 0))
        return np.asarray(np.minimum(exponent + rounds_up, 0xFF), np.uint8)
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs((upper << 16).view(np.float32).astype(np.float64))
    steps = float8_table(target)[:0x80].astype(np.float64)
    steps = steps[np.isfinite(steps)]
    halfway = (steps[:-1] + steps[1:]) / 2
    below, above = (np.searchsorted(halfway, magnitudes, side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above)
    sign, is_nan, is_large = (upper >> 8) & 0x80, np.isnan(magnitudes), magnitudes >= _FIRST_TOO_LARGE[target]
    if target.endswith("uz"):  # No infinity and no negative zero, whose code is the only NaN.
        return np.where(is_nan | is_large, 0x80, np.where(codes == 0, 0, codes | sign)).astype(np.uint8)
    if target is DType.FLOAT8_E5M2:
        codes[is_large] = 0x7C
    return np.asarray(np.where(is_nan, 0x7F, codes) | sign, np.uint8)
