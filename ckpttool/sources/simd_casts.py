"""The casts and sums that numpy does slowly, through numkong's vector kernels where those are found to work."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpttool.model.dtypes import DType
from ckpttool.model.numbers import decode

_NAMES: dict[DType, Any] = {
    DType.BFLOAT16: "bf16",
    DType.FLOAT32: "f32",
    DType.FLOAT16: "f16",
    DType.FLOAT8_E4M3FN: "e4m3",
    DType.FLOAT8_E5M2: "e5m2",
}
# The lower halves of a float32 that lie on and beside each place where rounding to float16 can turn.
_LOWER_HALVES = (0, 1, 0x1000, 0x1001, 0x3000, 0x8000, 0xFFFF)
WORTH_SIMD = 1 << 12  # Elements. For fewer, calling a kernel costs more than it saves.
_VECTOR = 64  # Kernels may treat the elements that do not fill a vector in another way.
_NO_KERNEL = (ImportError, AttributeError, TypeError, ValueError, LookupError)


def widen(raw: memoryview, source: DType, out: NDArray[Any]) -> NDArray[Any]:
    """Fill a flat float32 array with elements of any real type, in the quickest way that there is."""
    if len(out) >= WORTH_SIMD and source is DType.BFLOAT16:
        # A bfloat16 is the upper half of a float32. Stored as 32 bits, two bytes late, it clears the next lower half.
        words, halves = np.frombuffer(raw, "<u2"), out.view("<u2")
        halves[1:-1].view("<u4")[:] = words[:-1]
        halves[0], halves[-1] = 0, words[-1]
    elif len(out) < WORTH_SIMD or not cast(raw, source, out):
        out[:] = decode(raw, source)
    return out


def cast(raw: memoryview, source: DType, out: NDArray[Any]) -> bool:
    """Widen to a float32 `out`, or narrow float32 to a float16 one. False, with nothing done, where it cannot."""
    if source not in _NAMES or out.itemsize != (2 if source is DType.FLOAT32 else 4) or not _is_exact(source):
        return False
    _run(np.frombuffer(raw, np.uint8), source, out)
    return True


def to_bfloat16(values: NDArray[Any], out: NDArray[Any]) -> bool:
    """Round contiguous float32 values into an array of 16-bit words. False, with nothing done, where it cannot."""
    if not _rounds_to_even():
        return False
    _narrow(values, out)
    return True


def _narrow(values: NDArray[Any], out: NDArray[Any]) -> None:
    import numkong

    numkong.astype(values, "bf16", out=numkong.from_pointer(out.ctypes.data, (len(out),), "bf16", owner=out))


@cache
def _rounds_to_even() -> bool:
    """Some processors' instruction flushes tiny values to zero. What becomes of a NaN is left to the caller."""
    bits = (np.arange(0, 1 << 16, 3, dtype="<u4")[:, None] << 16 | np.array([0, 0x7FFF, 0x8000, 0x8001], "<u4")).ravel()
    values, found = bits.view("<f4"), np.empty(len(bits), "<u2")
    try:
        _narrow(values, found)
    except _NO_KERNEL:
        return False
    return bool(((found == rounded_upper_halves(bits)) | np.isnan(values)).all())


def rounded_upper_halves(bits: NDArray[Any]) -> NDArray[Any]:
    """The bits of float32 values, rounded to those of bfloat16 by numpy: to the nearest, and ties to even."""
    upper: NDArray[Any] = bits >> 16
    upper &= 1
    upper += 0x7FFF
    upper += bits
    upper >>= 16
    return upper


def midpoints(a: memoryview, b: memoryview, dtype: DType, out: memoryview) -> bool:
    """(a + b) / 2 in float32, rounded to the 16-bit type of all three. False where it cannot, or one is not finite."""
    if dtype not in (DType.BFLOAT16, DType.FLOAT16) or len(out) % (2 * _VECTOR) or not _blends_exactly(dtype):
        return False
    words = np.frombuffer(out, "<u2")
    _blend(np.frombuffer(a, "<u2"), np.frombuffer(b, "<u2"), dtype, words)
    return _are_finite(words, dtype)


def _blend(a: NDArray[Any], b: NDArray[Any], dtype: DType, out: NDArray[Any]) -> None:
    import numkong

    left, right, result = (numkong.from_pointer(x.ctypes.data, x.shape, _NAMES[dtype], owner=x) for x in (a, b, out))
    numkong.blend(left, right, alpha=0.5, beta=0.5, out=result)


def _infinity(dtype: DType) -> int:
    return 0x7F80 if dtype is DType.BFLOAT16 else 0x7C00


def _are_finite(words: NDArray[Any], dtype: DType) -> bool:
    """Read as signed, the largest word is the largest positive value; as unsigned, the most negative."""
    return int(words.view("<i2").max()) < _infinity(dtype) and int(words.max()) < 0x8000 + _infinity(dtype)


@cache
def _blends_exactly(dtype: DType) -> bool:
    """Each value is tried with itself, its neighbour, its negative and one far away: ties, tiny sums and huge ones."""
    patterns = np.arange(1 << 16, dtype="<u2")
    found = np.empty_like(patterns)
    for other in (patterns, patterns ^ 1, patterns ^ 0x8000, patterns * 40503):
        try:
            _blend(patterns, other, dtype, found)
        except _NO_KERNEL:
            return False
        with np.errstate(all="ignore"):
            a, b = (decode(each.data, dtype).astype("<f4") / 2 for each in (patterns, other))
            exact = a + b
            expected = (
                rounded_upper_halves(exact.view("<u4")) if dtype is DType.BFLOAT16 else exact.astype("<f2").view("<u2")
            )
        if not np.where(np.isnan(exact), found & 0x7FFF >= _infinity(dtype), found == expected).all():
            return False
    return True


def bfloat16_dot(a: memoryview, b: memoryview, block: int) -> float:
    """For a whole number of blocks, once `cast` has taken bfloat16. Each is summed in float32, and those in float64."""
    import numkong

    left, right = (np.frombuffer(each, "<u2").reshape(-1, block) for each in (a, b))
    return float(np.add.reduce(np.asarray(numkong.dot(left, right, "bf16")), axis=None, dtype=np.float64))


def _run(octets: NDArray[np.uint8], source: DType, out: NDArray[Any]) -> None:
    import numkong

    values = numkong.from_pointer(octets.ctypes.data, (len(out),), _NAMES[source], owner=octets)
    numkong.astype(values, "f16" if source is DType.FLOAT32 else "f32", out=out)


@cache
def _is_exact(source: DType) -> bool:
    """The kernel depends on the processor, so it is tried here, against numpy, before it touches a weight."""
    patterns: NDArray[Any]
    if source is DType.FLOAT32:
        patterns = (np.arange(0, 1 << 16, 9, dtype="<u4")[:, None] << 16 | np.array(_LOWER_HALVES, "<u4")).ravel()
    else:
        patterns = np.arange(256**source.itemsize, dtype=f"<u{source.itemsize}")
    with np.errstate(all="ignore"):
        expected = decode(patterns.tobytes(), source).astype("<f2" if source is DType.FLOAT32 else "<f4")
    found = np.empty_like(expected)
    try:
        _run(patterns.view(np.uint8), source, found)
    except _NO_KERNEL:
        return False
    bits = f"u{found.itemsize}"
    return bool(((found.view(bits) == expected.view(bits)) | (np.isnan(found) & np.isnan(expected))).all())
