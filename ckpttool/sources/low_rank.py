"""A weight with a low-rank update added to it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpttool.model.tensor import Tensor
from ckpttool.sources.decoded import Decoded, all_floats, buffer, held, read_columns, read_floats

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_PRODUCT_VALUES = 1 << 17


@dataclass(frozen=True, eq=False)
class Updated(Decoded):
    """weight + scale * up @ down. All three are taken as matrices, by flattening every axis after the first."""

    weight: Tensor
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    transposed: bool = False  # The weight is [inputs, outputs].
    magnitudes: Tensor | None = None  # The length that each output's weights are then given.

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def tile_rows(self) -> int:
        return self._product_rows * 2

    @property
    def _product_rows(self) -> int:
        """The last bits of a product depend on how many rows BLAS is given, so another count would give other files."""
        return self.rows_within(min(self.tile_values, _PRODUCT_VALUES))

    def inputs(self) -> Iterable[Tensor]:
        return self.weight, self.down, self.up, *filter(None, [self.magnitudes])

    def fill(self, first: int, out: Array) -> None:
        import numpy as np

        if self.magnitudes is None:
            self._add(first, out)
        elif self.transposed:
            factors = held((self, "factors"), None, self._column_factors)
            self._add(first, out)
            out *= factors
        else:
            self._add(first, out)
            wanted = read_floats(self.magnitudes, first, np.empty(len(out), "<f4"))
            out *= (wanted / np.sqrt(_squares(out).sum(axis=1)))[:, None]

    def _add(self, first: int, out: Array) -> None:
        import numpy as np

        rank, rows = self.down.shape[0], range(first, first + len(out))
        read_floats(self.weight, first * self.width, out)  # First: it may be an update too, with the same buffers.
        if self.transposed:
            left = read_columns(self.down, self.shape[0], range(rank), rows).T.astype("<f4", order="C")
            right = held((self.up, "floats"), None, lambda: all_floats(self.up)).reshape(-1, rank).T
        else:
            left = read_floats(self.up, first * rank, np.empty((len(out), rank), "<f4"))
            right = held((self.down, "floats"), None, lambda: all_floats(self.down)).reshape(rank, -1)
        update = buffer("low-rank update", out.shape, "<f4")
        if math.frexp(self.scale)[0] == 0.5:  # A power of two rounds alike wherever it is applied.
            self._multiply(left * np.float32(self.scale), right, update)
        else:
            self._multiply(left, right, update)
            update *= np.float32(self.scale)
        out += update

    def _multiply(self, left: Array, right: Array, out: Array) -> None:
        import numpy as np

        step = self._product_rows
        if len(out) % step:
            for first in range(0, len(out), step):
                np.matmul(left[first : first + step], right, out=out[first : first + step])
        else:
            np.matmul(left.reshape(-1, step, left.shape[1]), right, out=out.reshape(-1, step, self.width))

    def _column_factors(self) -> Array:
        """An output is a column here, so its length takes a pass over all rows."""
        import numpy as np

        assert self.magnitudes is not None
        sums, tile = np.zeros(self.width), np.empty((self._product_rows, self.width), "<f4")
        for first in range(0, self.shape[0], len(tile)):
            rows = tile[: self.shape[0] - first]
            self._add(first, rows)
            sums += _squares(rows).sum(axis=0, dtype=np.float64)
        factors: Array = all_floats(self.magnitudes).ravel() / np.sqrt(sums).astype("<f4")
        return factors


def _squares(values: Array) -> Array:
    import numpy as np

    squares = buffer("low-rank update", values.shape, "<f4")
    np.square(values, out=squares)
    return squares


@dataclass(frozen=True, eq=False)
class Shifted(Decoded):
    """values + scale * shift, for two tensors of one shape."""

    values: Tensor
    shift: Tensor
    scale: float

    def inputs(self) -> Iterable[Tensor]:
        return self.values, self.shift

    def fill(self, first: int, out: Array) -> None:
        import numpy as np

        read_floats(self.values, first * self.width, out)
        out += read_floats(self.shift, first * self.width, np.empty_like(out)) * np.float32(self.scale)
