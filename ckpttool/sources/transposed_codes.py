"""Packed weights that are stored with their inputs first, so that a row of the weight is a column of the file."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpttool.model.dtypes import DType
from ckpttool.model.limits import MIB
from ckpttool.model.numbers import float8_table
from ckpttool.model.tensor import Tensor
from ckpttool.sources.decoded import Decoded, buffer, read_columns
from ckpttool.sources.scaled import fields, fp4_pairs, misfit, spread

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word keeps each of its eight outputs.


@dataclass(frozen=True, eq=False)
class _ByColumns(Decoded):
    @property
    def tile_rows(self) -> int:
        """A multiple of 32, which begins at a whole word whatever the number of bits."""
        return max(self.tile_values // self.width // 32, 1) * 32

    @property
    def chunk_bytes(self) -> int:
        """A large chunk makes the pool run fewer threads, which leaves room for the bands that each one holds."""
        return 5 * MIB


def _columns(matrix: Tensor, start: int, stop: int) -> Array:
    return read_columns(matrix, matrix.shape[1], range(matrix.shape[0]), range(start, stop))


def _octets(words: Array) -> Array:
    import numpy as np

    return np.ascontiguousarray(words).view(np.uint8)


@dataclass(frozen=True, eq=False)
class Turned(_ByColumns):
    """The transpose of a decoded matrix."""

    matrix: Tensor

    def inputs(self) -> Iterable[Tensor]:
        return (self.matrix,)

    def fill(self, first: int, out: Array) -> None:
        out[:] = _columns(self.matrix, first, first + len(out)).T


@dataclass(frozen=True, eq=False)
class _Grouped(_ByColumns):
    """(code - zero point) * scale, where the grids have a row for each group of inputs."""

    codes: Tensor
    zero_points: Tensor
    scales: Tensor
    group_size: int

    def inputs(self) -> Iterable[Tensor]:
        return self.codes, self.zero_points, self.scales

    def _scale(self, first: int, out: Array, zero_points: Array, column_groups: Tensor | None = None) -> None:
        import numpy as np

        scales = _columns(self.scales, first, first + len(out))
        for operation, grid in ((np.subtract, zero_points), (np.multiply, scales)):
            operation(*spread(out, grid.T.astype("<f4", order="C"), self.group_size, column_groups))


@dataclass(frozen=True, eq=False)
class PackedAlongInputs(_Grouped):
    """GPTQ's layout."""

    bits: int
    column_groups: Tensor | None
    zero_points_less_one: bool
    symmetric: bool

    def inputs(self) -> Iterable[Tensor]:
        return *super().inputs(), *filter(None, [self.column_groups])

    def fill(self, first: int, out: Array) -> None:
        words = _columns(self.codes, first, first + len(out))
        out[:] = fields(_octets(words.T), self.bits)[:, : self.width]
        self._scale(first, out, self._zero_points(first, len(out)), self.column_groups)

    def _zero_points(self, first: int, count: int) -> Array:
        import numpy as np

        words = _columns(self.zero_points, first * self.bits // 32, -(-(first + count) * self.bits // 32)).view("<u4")
        fits_words = 32 % self.bits == 0
        if self.zero_points_less_one and fits_words:  # On whole words: a zero point of 0 borrowed from its neighbour.
            words = words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        points = fields(_octets(words), self.bits)[:, :count]
        if self.zero_points_less_one and not fits_words:
            points = (points + 1) & ((1 << self.bits) - 1)
        middle, found = 1 << (self.bits - 1), int(points[0, 0])
        if self.symmetric and abs(found - middle) == 1 and (points == found).all():
            detail = (
                f"the config says that the weights are symmetric, and {self.zero_points.name} gives {found}, not"
                f" {middle}: its checkpoint_format (gptq or gptq_v2) is not the one that the weights were saved in"
            )
            raise misfit(self.zero_points, detail, "config_mismatch")
        return points


@dataclass(frozen=True, eq=False)
class PackedAlongOutputs(_Grouped):
    """AWQ's GEMM layout, of 4 bits."""

    def fill(self, first: int, out: Array) -> None:
        import numpy as np

        words = np.ascontiguousarray(_columns(self.codes, first // 8, (first + len(out)) // 8).T)
        codes = buffer("awq codes", (len(words), 8, self.width), "<u4")
        np.right_shift(words.view("<u4")[:, None], 4 * np.array(_AWQ_NIBBLES, "<u4")[:, None], out=codes)
        codes &= 15
        out[:] = codes.view("<i4").reshape(out.shape)
        points = fields(_octets(_columns(self.zero_points, first // 8, (first + len(out)) // 8)), 4)
        self._scale(first, out, points.reshape(len(points), -1, 8)[:, :, _AWQ_NIBBLES].reshape(len(points), -1))


@dataclass(frozen=True, eq=False)
class TransposedFp4(_ByColumns):
    """Matrices [inputs, outputs] that are stored as [outputs, inputs], in blocks of 32 with a power of two each."""

    blocks: Tensor
    exponents: Tensor

    def inputs(self) -> Iterable[Tensor]:
        return self.blocks, self.exponents

    def fill(self, first: int, out: Array) -> None:
        height, done = self.shape[-2], 0
        while done < len(out):
            matrix, row = divmod(first + done, height)
            count = min(height - row, len(out) - done)
            self._fill_within(matrix, row, out[done : done + count])
            done += count

    def _fill_within(self, matrix: int, row: int, out: Array) -> None:
        import numpy as np

        height, stop = self.shape[-2], row + len(out)
        stored = range(matrix * self.width, (matrix + 1) * self.width)
        octets = np.ascontiguousarray(read_columns(self.blocks, height // 2, stored, range(row // 2, stop // 2)).T)
        pairs = fp4_pairs().take(octets, out=buffer("fp4 pairs", octets.shape, "<u8"), mode="clip")
        out.reshape(len(octets), 2, -1)[:] = pairs.view("<f4").reshape(len(octets), -1, 2).swapaxes(1, 2)
        exponents = read_columns(self.exponents, height // 32, stored, range(row // 32, stop // 32))
        blocks = out.reshape(-1, 32, self.width)
        blocks *= float8_table(DType.FLOAT8_E8M0FNU).take(exponents.T)[:, None, :]
