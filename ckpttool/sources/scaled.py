"""The common form of quantization: codes, less a zero point, times a scale that a row or a block of them shares."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal

from ckpttool.model.errors import DamagedError
from ckpttool.model.numbers import read_numbers
from ckpttool.model.tensor import Tensor
from ckpttool.sources.decoded import Decoded, buffer, held, read_bytes, read_floats

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = (*_FP4_SIZES, *(-size for size in _FP4_SIZES))


def fields(octets: Array, bits: int) -> Array:
    """Each row of bytes as a stream of unsigned numbers, lowest bits first. It may reuse the last call's buffer."""
    import numpy as np

    rows, size = octets.shape
    if bits == 8:
        return octets
    if bits == 4:
        wide = buffer("nibbles", octets.shape, "<u2")
        np.copyto(wide, octets)
        wide |= np.left_shift(wide, 4, out=buffer("high nibbles", octets.shape, "<u2"))
        wide &= 0x0F0F
        return wide.view(np.uint8)
    # Every run of `bits` bytes holds eight numbers.
    runs = np.pad(octets, ((0, 0), (0, -size % bits))).reshape(rows, -1, bits)
    numbers = np.empty((*runs.shape[:2], 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        numbers[..., index] = runs[..., byte] >> shift
        if shift + bits > 8:
            numbers[..., index] |= runs[..., byte + 1] << (8 - shift)
    numbers &= (1 << bits) - 1
    return numbers.reshape(rows, -1)


def pair_table(values: Iterable[float], *, high_first: bool = False) -> Array:
    """For each byte, the two float32 values of its nibbles as one 8-byte number, so that one look-up gives both."""
    import numpy as np

    table, octets = np.array(list(values), "<f4"), np.arange(256)
    halves = [table[octets & 15], table[octets >> 4]]
    return np.stack(halves[::-1] if high_first else halves, axis=1).view("<u8").ravel()


@cache
def fp4_pairs() -> Array:
    return pair_table(FP4)


@dataclass(frozen=True, eq=False)
class PackedIntegers(Decoded):
    """Rows of unsigned numbers of `bits` each. A stored row may be padded at its end."""

    packed: Tensor
    bits: int

    def inputs(self) -> Iterable[Tensor]:
        return (self.packed,)

    def fill(self, first: int, out: Array) -> None:
        size = self.packed.shape[-1] * self.packed.dtype.itemsize
        octets = read_bytes(self.packed, first * size, len(out) * size).reshape(-1, size)
        out[:] = fields(octets, self.bits)[:, : self.width]


@dataclass(frozen=True, eq=False)
class PackedFp4(Decoded):
    """Two 4-bit floats a byte, the low nibble first."""

    packed: Tensor

    def inputs(self) -> Iterable[Tensor]:
        return (self.packed,)

    def fill(self, first: int, out: Array) -> None:
        octets = read_bytes(self.packed, first * self.width // 2, out.size // 2)
        fp4_pairs().take(octets, out=out.reshape(-1).view("<u8"), mode="clip")


@dataclass(frozen=True, slots=True)
class Step:
    """One operation on every value, with a number or with a grid that has an entry for each block of values."""

    operation: Literal["subtract", "multiply", "divide", "add"]
    operand: Tensor | float
    block: tuple[int, int] = (1, 1)  # The rows and columns that share an entry. Blocks at the edges may be short.
    column_groups: Tensor | None = None  # Each column's place in the grid, where they are not in order.


@dataclass(frozen=True, eq=False, slots=True)
class Scaled(Decoded):
    """`codes` reads as numbers, and has this shape. Axes before the last two stack matrices, each with its own grid."""

    codes: Tensor
    steps: tuple[Step, ...]

    def inputs(self) -> Iterable[Tensor]:
        others = (each for step in self.steps for each in (step.operand, step.column_groups))
        return self.codes, *(each for each in others if isinstance(each, Tensor))

    def fill(self, first: int, out: Array) -> None:
        import numpy as np

        read_floats(self.codes, first * self.width, out)
        for step in self.steps:
            operation = getattr(np, step.operation)
            if not isinstance(step.operand, Tensor):
                operation(out, np.float32(step.operand), out=out)
            elif step.operand.numel == 1:
                operation(out, read_floats(step.operand, 0, np.empty(1, "<f4"))[0], out=out)
            else:
                grid = self._grid_rows(step.operand, step.block, first, len(out))
                operation(*spread(out, grid, step.block[1], step.column_groups))

    def _grid_rows(self, grid: Tensor, block: tuple[int, int], first: int, count: int) -> Array:
        """The grid's row for each of these rows of values."""
        import numpy as np

        across = -(-self.width // block[1])
        if block[0] == 1:
            return read_floats(grid, first * across, np.empty((count, across), "<f4"))
        height = self.shape[-2]
        matrix, row = np.divmod(np.arange(first, first + count), height)
        wanted = matrix * -(-height // block[0]) + row // block[0]
        low, high = int(wanted[0]), int(wanted[-1])
        rows: Array = read_floats(grid, low * across, np.empty((high - low + 1, across), "<f4"))[wanted - low]
        return rows


def spread(values: Array, grid: Array, group: int, column_groups: Tensor | None = None) -> tuple[Array, Array, Array]:
    """The arguments of a ufunc that combines, in place, each row of `values` with its row of `grid`."""
    import numpy as np

    if column_groups is not None and (order := _disordered(column_groups, group, grid.shape[1])) is not None:
        return values, grid.take(order, axis=1, out=buffer("spread grid", values.shape, "<f4"), mode="clip"), values
    rows, width = values.shape
    if grid.shape[1] == 1:
        return values, grid, values
    if width % group:
        return values, np.repeat(grid, group, axis=1)[:, :width], values
    groups = values.reshape(rows, -1, group)
    return groups, grid[:, :, None], groups


def _disordered(column_groups: Tensor, group: int, count: int) -> Array | None:
    """Each column's group, unless they simply come in order."""
    import numpy as np

    def make() -> Array:
        order = read_numbers(column_groups).astype(np.intp)
        if order.min() < 0 or order.max() >= count:
            detail = f"{column_groups.name} names groups from {order.min()} to {order.max()}, and there are {count:,}"
            raise misfit(column_groups, detail)
        return order[:0] if (order == np.arange(len(order)) // group).all() else order

    order = held((column_groups, "order"), (group, count), make)
    return order if len(order) else None


def misfit(part: Tensor, detail: str, cause: str = "quantization_mismatch") -> DamagedError:
    """The error for parts of a quantized weight that contradict each other or the config."""
    path = next((blob.path for blob in part.source.blobs()), None) if part.source else None
    return DamagedError(path, cause, detail, "Copy the weights and their config again, from one export")
