"""The same elements in another order: transposed, with permuted axes, or reshaped."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ckpttool.model.blob import Blob
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.dense import view
from ckpttool.sources.strided import Strided, c_strides

Shape = tuple[int, ...]
Kind = Literal["transposed", "permuted", "reshaped"]


@dataclass(frozen=True, slots=True)
class Arrangement:
    """In numpy's words, `array.reshape(split).transpose(axes).reshape(shape)`."""

    split: Shape
    axes: tuple[int, ...]
    shape: Shape

    @classmethod
    def permutation(cls, shape: Shape, axes: tuple[int, ...]) -> Arrangement:
        return cls(shape, axes, tuple(shape[axis] for axis in axes))

    @classmethod
    def reshaping(cls, shape: Shape, to: Shape) -> Arrangement:
        return cls(shape, tuple(range(len(shape))), to)

    @property
    def turned(self) -> Shape:
        """The shape before the last reshape."""
        return tuple(self.split[axis] for axis in self.axes)

    @property
    def walk(self) -> tuple[tuple[int, int], ...]:
        """The size and stride of each axis of the result. Arrangements that give the same order have the same walk."""
        strides, steps = c_strides(self.split), list[tuple[int, int]]()
        for size, stride in ((self.split[axis], strides[axis]) for axis in self.axes if self.split[axis] > 1):
            if steps and steps[-1][1] == size * stride:
                size *= steps.pop()[0]
            steps.append((size, stride))
        return tuple(steps)

    @property
    def keeps_order(self) -> bool:
        return len(self.walk) <= 1

    def inverse(self, original: Shape) -> Arrangement:
        """What leads back to a tensor of the `original` shape."""
        return Arrangement(self.turned, tuple(map(self.axes.index, range(len(self.axes)))), original)

    def kind(self, original: Shape) -> Kind | None:
        """None if it changes nothing."""
        if self.keeps_order:
            return None if original == self.shape else "reshaped"
        return "transposed" if len(self.walk) == 2 else "permuted"

    def describe(self, original: Shape) -> str:
        """Such as "transposed", or "axes (3, 2, 0, 1)"."""
        if self.keeps_order:
            return self.kind(original) or ""
        steps = [f"split as {list(self.split)}"] * (self.split != original)
        steps.append("transposed" if self.axes == (1, 0) else f"axes {self.axes}")
        return ", ".join([*steps, *["reshaped"] * (self.turned != self.shape)])


def rearranged(tensor: Tensor, arrangement: Arrangement, max_memory: int) -> Tensor:
    """A lazy view of a tensor whose elements are whole bytes."""
    source = tensor.source
    if source is None or arrangement.keeps_order or not math.prod(arrangement.shape):
        return replace(tensor, shape=arrangement.shape)
    if isinstance(source, Strided) and source.shape == arrangement.split:
        strides = tuple(source.strides[axis] for axis in arrangement.axes)
        source = replace(source, shape=arrangement.turned, strides=strides)
    else:
        path = next((blob.path for blob in source.blobs()), Path(tensor.name))
        blob, offset = source.verbatim() or (_Elements(path, tensor.nbytes, source, tensor.dtype.itemsize), 0)
        sizes, strides = zip(*arrangement.walk, strict=True)
        turned = view(blob, tensor.dtype, sizes, strides, 0, max_memory)
        assert isinstance(turned, Strided)
        source = _Rearranged(replace(turned, offset=offset), source)
    return replace(tensor, shape=arrangement.shape, source=source)


@dataclass(frozen=True, slots=True)
class _Rearranged(Source):
    turned: Strided
    stored: Source

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        turned = self.turned.band(shape, columns)
        return turned and replace(self, turned=turned)

    @property
    def chunk_bytes(self) -> int:
        return self.turned.chunk_bytes

    def read_into(self, start: int, out: memoryview) -> None:
        self.turned.read_into(start, out)


@dataclass(frozen=True, slots=True)
class _Elements(Blob):
    """Elements that exist only as they are read, such as dequantized ones, as if they were stored."""

    path: Path
    size: int
    source: Source
    itemsize: int

    @property
    def sequential(self) -> bool:
        return any(blob.sequential for blob in self.source.blobs())

    def read_into(self, offset: int, out: memoryview) -> None:
        self.gather((offset,), len(out), out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        own = memoryview(bytearray(len(out)))  # `out` may be the very window that a strided source reads through.
        for index, offset in enumerate(offsets):
            self.source.read_into(offset // self.itemsize, own[index * size : (index + 1) * size])
        out[:] = own
