"""The CRCs that formats record. Each can be computed in pieces, which are joined afterwards."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from zlib_ng import zlib_ng

# Polynomials are written with their lowest power in the highest bit.
_CASTAGNOLI, _ONE = 0x82F63B78, 1 << 31


class CrcKind(NamedTuple):
    name: str
    extend: Callable[[bytes | memoryview, int], int]  # From more bytes and the CRC of those before them.
    combine: Callable[[int, int, int], int]  # From the CRCs of two runs of bytes, and the size of the second.


def crc32c(data: bytes | memoryview, start: int = 0) -> int:
    import google_crc32c

    return int(google_crc32c.extend(start, bytes(data)))


def _combine_crc32c(first: int, second: int, second_size: int) -> int:
    """The library has no such function. Appending n bytes multiplies a CRC by x to the power 8n."""
    return second ^ (_multiply(first, _power_of_x(8 * second_size)) if first else 0)


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        product ^= b if a & (_ONE >> bit) else 0
        b = (b >> 1) ^ (_CASTAGNOLI if b & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    half = _power_of_x(exponent // 2)
    return _multiply(_multiply(half, half), _ONE >> exponent % 2)


CRC32 = CrcKind("CRC-32", zlib_ng.crc32, zlib_ng.crc32_combine)  # type: ignore[arg-type, unused-ignore]
CRC32C = CrcKind("CRC-32C", crc32c, _combine_crc32c)
