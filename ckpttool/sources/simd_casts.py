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
    except (ImportError, AttributeError, TypeError, ValueError, LookupError):
        return False
    return bool(((found == (bits + 0x7FFF + (bits >> 16 & 1)) >> 16) | np.isnan(values)).all())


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
    except (ImportError, AttributeError, TypeError, ValueError, LookupError):
        return False
    bits = f"u{found.itemsize}"
    return bool(((found.view(bits) == expected.view(bits)) | (np.isnan(found) & np.isnan(expected))).all())
