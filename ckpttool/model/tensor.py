"""A lazy tensor, and the interface to where its values come from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError, UnreadableError
from ckpttool.model.limits import MIB
from ckpttool.model.numbers import decode

Role = Literal["model", "ema", "optimizer", "scheduler", "rng", "other"]
ROLES: tuple[Role, ...] = get_args(Role)
MODEL: tuple[Role, ...] = ("model",)
Layout = Literal[
    "dense", "quantized", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "meta", "opaque"
]

CHUNK_BYTES = MIB


class Source(ABC):
    """Where a tensor's elements come from. Picklable and hashable; equal sources are the same memory."""

    __slots__ = ()

    @abstractmethod
    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out` with whole elements from number `start` on, in C order, little-endian."""

    @abstractmethod
    def blobs(self) -> tuple[Blob, ...]:
        """The stored bytes that the elements are made from."""

    def verbatim(self) -> tuple[Blob, int] | None:
        """The blob and offset at which the elements lie exactly as `read_into` gives them, if they do."""
        return None

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        """Taking the elements as a matrix: these columns of it, if they can be read without the others."""
        return None

    def decoded(self, tensor: Tensor) -> Source | None:
        """The float32 values that `tensor`, whose source this is, stands for. None unless it holds codes for them."""
        return None

    @property
    def scheme(self) -> str | None:
        """The quantization that the elements are stored in, such as "GPTQ 4-bit"."""
        return None

    @property
    def chunk_bytes(self) -> int:
        """How much is best asked for at once."""
        return CHUNK_BYTES

    @property
    def stored_bytes(self) -> int:
        return sum(blob.size for blob in self.blobs())


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A named array whose values stay in the file until they are read.

    A sparse tensor reads as its dense values and a quantized one as its integers or blocks. A `meta` tensor has no
    values, and an `opaque` one keeps them in a form that only its own class understands.
    """

    dtype: DType
    shape: tuple[int, ...]
    source: Source | None = field(repr=False)
    layout: Layout = "dense"
    role: Role = "other"
    name: str = ""
    where: tuple[Any, ...] = field(default=(), repr=False)  # The keys that lead to it in `Checkpoint.state`.
    attributes: Mapping[str, Any] | None = field(default=None, repr=False)  # What the format adds, such as need_grad.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements as read. A sparse or broadcast tensor takes less room in its file."""
        return math.prod(self.shape) // self.dtype.block * self.dtype.itemsize

    @property
    def has_data(self) -> bool:
        return self.source is not None

    @property
    def memory(self) -> Hashable | None:
        """Equal for tied tensors, which are one array under several names. None where there is nothing to share."""
        if self.source is None or 0 in self.shape:
            return None
        return self.source, self.dtype, self.shape

    @property
    def scheme(self) -> str | None:
        """The quantization that its values are stored in, such as "Q4_K"."""
        return (self.source.scheme if self.source else None) or (self.attributes or {}).get("scheme")

    @property
    def stored_as(self) -> str:
        """Its dtype, or its scheme where the dtype does not say that it is quantized."""
        return str(self.dtype) if self.dtype.category == "quantized" else self.scheme or str(self.dtype)

    def dequantized(self) -> Tensor:
        """A quantized tensor as the float32 values that it stands for. What cannot be decoded stays as it is."""
        values = self.source.decoded(self) if self.source else None
        if values is None:
            return self
        return Tensor(DType.FLOAT32, self.shape, values, "dense", self.role, self.name, self.where, self.attributes)

    def placed(self, role: Role, name: str, where: tuple[Any, ...]) -> Tensor:
        return Tensor(self.dtype, self.shape, self.source, self.layout, role, name, where, self.attributes)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Elements `start` to `stop` in C order, little-endian. Checksums cover whole records and are not checked."""
        stop = self.numel if stop is None else stop
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside {self.name!r}, which has {self.numel}")
        if start % self.dtype.block or stop % self.dtype.block:
            raise IndexError(f"{self.name!r} is read in blocks of {self.dtype.block}, not from {start} to {stop}")
        out = bytearray((stop - start) // self.dtype.block * self.dtype.itemsize)
        self.read_into(start, memoryview(out))
        return bytes(out)

    def numpy(self) -> Any:
        """All its values as a new numpy array, with the file's checksums checked.

        bfloat16, the float8 types and complex32, which numpy lacks, are widened exactly to 32-bit floats.
        """
        import numpy as np

        if self.dtype.category == "bits":
            raise no_such_type(self, "numpy")
        octets = np.empty(self.nbytes if self.has_data else 0, np.uint8)
        read_whole(self, octets.data)
        verify_checksums([self])
        return decode(octets.data, self.dtype).reshape(self.shape)

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out`, a writable view of bytes, with the elements from number `start` on."""
        if self.source is None:
            detail = f"{self.name} has no values that can be read (it is {self.layout})"
            raise UnreadableError(None, "no_data", detail, "Leave it out with --exclude")
        if len(out):
            self.source.read_into(start, out)


def no_such_type(tensor: Tensor, library: str) -> RefusedError:
    detail = f"{tensor.name} is {tensor.dtype}, which cannot be given to {library}"
    remedy = "Take its values with Tensor.dequantized()" if tensor.scheme else "Take its bytes with Tensor.read()"
    return RefusedError(None, "cannot_hold", detail, remedy)


def read_whole(tensor: Tensor, out: memoryview) -> None:
    itemsize = tensor.dtype.itemsize
    step = max(8 * CHUNK_BYTES, tensor.source.chunk_bytes if tensor.source else 0) // itemsize
    for start in range(0, max(tensor.numel, 1), step):
        tensor.read_into(start, out[start * itemsize : (start + step) * itemsize])


def verify_checksums(tensors: Iterable[Tensor]) -> None:
    records: dict[Blob, str] = {}
    for tensor in tensors:
        for blob in tensor.source.blobs() if tensor.source else ():
            records.setdefault(blob.enclosing()[0], tensor.name)
    for record, name in records.items():
        record.verify(name)


def tied_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The groups of two or more tensors that are the same memory."""
    groups: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        if (memory := tensor.memory) is not None:
            groups.setdefault(memory, []).append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def untied(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors, with each tied group counted once, under its first name."""
    first: dict[Hashable, Tensor] = {}
    for tensor in tensors:
        first.setdefault(tensor.memory or tensor, tensor)
    return list(first.values())
