"""Quantized tensors: integers, with the scales and zero points that give them their values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.numbers import decode, read_numbers
from ckpttool.model.tensor import Source, Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Unpacked(Source):
    """Values of 2 or 4 bits, lowest bits first, read as one a byte."""

    blob: Blob
    bits: int

    def blobs(self) -> tuple[Blob, ...]:
        return (self.blob,)

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        per_byte = 8 // self.bits
        first, skip = divmod(start, per_byte)
        packed = np.frombuffer(self.blob.read(first, -(-(skip + len(out)) // per_byte)), np.uint8)
        values = (packed[:, None] >> np.arange(0, 8, self.bits, dtype=np.uint8)) & ((1 << self.bits) - 1)
        np.frombuffer(out, np.uint8)[:] = values.ravel()[skip : skip + len(out)]


@dataclass(frozen=True, slots=True)
class Quantized(Source):
    """Reads as the stored integers. The scale and zero point are numbers, or tensors along `axis`."""

    integers: Source
    scale: float | Tensor
    zero_point: int | Tensor
    axis: int | None = None

    def blobs(self) -> tuple[Blob, ...]:
        sources = [each.source for each in (self.scale, self.zero_point) if isinstance(each, Tensor)]
        return tuple(blob for source in (self.integers, *sources) if source for blob in source.blobs())

    def read_into(self, start: int, out: memoryview) -> None:
        self.integers.read_into(start, out)

    def verbatim(self) -> tuple[Blob, int] | None:
        return self.integers.verbatim()

    def decoded(self, tensor: Tensor) -> Source:
        return _Dequantized(self, tensor.dtype, tensor.shape)

    @property
    def scheme(self) -> str:
        return f"affine per {'tensor' if self.axis is None else 'channel'}"


@dataclass(frozen=True, slots=True)
class _Dequantized(Source):
    stored: Quantized
    dtype: DType
    shape: tuple[int, ...]

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        values = np.frombuffer(out, "<f4")
        raw = memoryview(bytearray(len(values) * self.dtype.itemsize))
        self.stored.read_into(start, raw)
        scale = self._each(self.stored.scale, start, len(values))
        zero_point = self._each(self.stored.zero_point, start, len(values))
        # Rounding as torch's kernels do: per tensor the scale is a float32, per channel it keeps its own width.
        centred = decode(raw, self.dtype).astype(np.float32) - np.asarray(zero_point, np.float32)
        with np.errstate(all="ignore"):
            values[:] = centred * (np.float32(scale) if self.stored.axis is None else scale)

    def _each(self, parameter: float | Tensor, start: int, count: int) -> Any:
        """A parameter's value for each of the elements being read."""
        import numpy as np

        if not isinstance(parameter, Tensor) or self.stored.axis is None:
            return parameter
        inner = math.prod(self.shape[self.stored.axis + 1 :])
        channels: NDArray[np.int64] = np.arange(start, start + count) // inner % self.shape[self.stored.axis]
        first = int(channels.min())
        return read_numbers(parameter, first, int(channels.max()) + 1)[channels - first]


dequantized = Tensor.dequantized
