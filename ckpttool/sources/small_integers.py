"""Integers of two or four bits, each in a byte of its own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.tensor import Source

BITS = {DType.INT2: 2, DType.UINT2: 2, DType.INT4: 4, DType.UINT4: 4}
SIGNED = (DType.INT2, DType.INT4)


@dataclass(frozen=True, slots=True)
class _Widened(Source):
    stored: Source
    dtype: DType

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def read_into(self, start: int, out: memoryview) -> None:
        self.stored.read_into(start, out)
        out[:] = bytes(out).translate(_table(self.dtype))


@cache
def _table(dtype: DType) -> bytes:
    count = 1 << BITS[dtype]
    sign = count // 2 if dtype in SIGNED else 0
    return bytes(((byte % count ^ sign) - sign) % 256 for byte in range(256))


def widened(source: Source, dtype: DType) -> Source:
    """Writers differ in what they leave in a byte's upper bits. Here each byte reads as the number that it holds."""
    return _Widened(source, dtype) if dtype in BITS else source
