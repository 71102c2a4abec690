"""How a file's many tensors are kept small: what they have alike is shared, and their places are in arrays."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType

Layout = Literal[
    "dense", "quantized", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "meta", "opaque"
]

SMALL_ELEMENTS = 1 << 15  # The most that a small tensor has. Above this, its values cost more than the interpreter.

_NUMBERS: list[int] = []


def row_numbers(count: int) -> Sequence[int]:
    """At least so many, from 0. Every table uses the same objects, as each takes 32 bytes."""
    if (known := len(_NUMBERS)) < count:
        _NUMBERS[known : count + 1024] = range(known, count + 1024)  # The same, whichever thread is first.
    return _NUMBERS


class Table(ABC):
    """Runs of bytes in one file, by row. Each is all of a dense tensor, in C order and little-endian."""

    file: Blob
    positions: Sequence[int]  # The `position` of each row's blob, less that of the file.
    has_checksums = False
    has_repeats = False  # Whether two rows may be the same memory, as when they are computed from tied tensors.

    @property
    def files(self) -> tuple[Blob, ...]:
        """All that its rows are read from. A table that computes its rows may have several."""
        return (self.file,)

    @property
    def is_checked(self) -> bool:
        """Whether a CRC covers its rows: their own, or that of a record around the whole file."""
        return self.has_checksums or self.file.enclosing()[0].crc is not None

    @abstractmethod
    def blob(self, row: int) -> Blob:
        """Made anew for each call, and equal each time."""

    @abstractmethod
    def source(self, row: int, dtype: DType) -> Any:
        """The `Source` of a tensor in this row."""

    @abstractmethod
    def read_rows(self, rows: Sequence[int], out: memoryview) -> Sequence[int]:
        """Fill `out` with these rows, which are of one size. Gives those that were seen to match their CRC."""


class Form:
    """What tensors can have alike. A model has many tensors and few forms."""

    __slots__ = ("attributes", "dtype", "kind", "layout", "nbytes", "numel", "shape", "table")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        layout: Layout = "dense",
        attributes: Mapping[str, Any] | None = None,
        table: Table | None = None,
    ) -> None:
        self.dtype, self.shape, self.layout, self.attributes, self.table = dtype, shape, layout, attributes, table
        self.kind = dtype, shape, layout  # Equal for like tensors in other files.
        self.numel = math.prod(shape)
        self.nbytes = self.numel // dtype.block * dtype.itemsize
