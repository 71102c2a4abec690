"""The numbers that each dtype's bits stand for."""

from __future__ import annotations

import math
import struct
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from ckpttool.model.dtypes import DType

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Mantissa bits and exponent bias.
FLOAT8_FORMATS = {
    DType.FLOAT8_E4M3FN: (3, 7),
    DType.FLOAT8_E4M3FNUZ: (3, 8),
    DType.FLOAT8_E5M2: (2, 15),
    DType.FLOAT8_E5M2FNUZ: (2, 16),
}
_STRUCT_CODES = {DType.FLOAT64: "<d", DType.FLOAT32: "<f", DType.FLOAT16: "<e"}


def float8_value(dtype: DType, bits: int) -> float:
    if dtype is DType.FLOAT8_E8M0FNU:
        return math.nan if bits == 0xFF else math.ldexp(1.0, bits - 127)
    mantissa_bits, bias = FLOAT8_FORMATS[dtype]
    sign, magnitude = (-1.0 if bits & 0x80 else 1.0), bits & 0x7F
    exponent, mantissa = divmod(magnitude, 1 << mantissa_bits)
    if dtype is DType.FLOAT8_E5M2 and exponent == 31:
        return math.nan if mantissa else sign * math.inf
    if (dtype is DType.FLOAT8_E4M3FN and magnitude == 0x7F) or (dtype.endswith("uz") and bits == 0x80):
        return math.nan
    significand = mantissa + (1 << mantissa_bits if exponent else 0)
    return sign * math.ldexp(significand, max(exponent, 1) - bias - mantissa_bits)


@cache
def float8_table(dtype: DType) -> NDArray[Any]:
    import numpy as np

    return np.array([float8_value(dtype, bits) for bits in range(256)], np.float32)


def decode(raw: bytes | memoryview, dtype: DType) -> NDArray[Any]:
    """Elements as a flat numpy array, exactly: a view of `raw` where numpy has the type, else widened to 32 bits.

    A type that is only bits comes back as its bytes.
    """
    import numpy as np

    if dtype.numpy is not None:
        return np.frombuffer(raw, dtype.numpy)
    if dtype is DType.BFLOAT16:
        widened: NDArray[np.uint32] = np.left_shift(np.frombuffer(raw, "<u2"), 16, dtype=np.uint32)
        return widened.view(np.float32)
    if dtype is DType.COMPLEX32:
        return np.frombuffer(raw, "<f2").astype(np.float32).view(np.complex64)
    octets = np.frombuffer(raw, np.uint8)
    return float8_table(dtype).take(octets) if dtype.category == "float" else octets


def decode_one(raw: bytes, dtype: DType) -> Any:
    """One element as a Python number, without importing numpy. None for a type that is not a plain number."""
    if dtype in _STRUCT_CODES:
        return struct.unpack(_STRUCT_CODES[dtype], raw)[0]
    if dtype is DType.BFLOAT16:
        return struct.unpack("<f", b"\0\0" + raw)[0]
    if dtype.category == "float":
        return float8_value(dtype, raw[0])
    if dtype.category == "int":
        return int.from_bytes(raw, "little", signed=dtype.startswith("int"))
    if dtype.category == "complex":
        return complex(*struct.unpack({4: "<2e", 8: "<2f", 16: "<2d"}[dtype.itemsize], raw))
    return raw != b"\0" if dtype is DType.BOOL else None


class _Readable(Protocol):
    @property
    def dtype(self) -> DType: ...

    def read(self, start: int = 0, stop: int | None = None) -> bytes: ...


def read_numbers(tensor: _Readable, start: int = 0, stop: int | None = None) -> NDArray[Any]:
    return decode(tensor.read(start, stop), tensor.dtype)
