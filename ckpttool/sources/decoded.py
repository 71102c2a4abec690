"""Float32 values that are worked out from stored tensors as they are read, a tile at a time."""

from __future__ import annotations

import math
import threading
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.limits import MIB
from ckpttool.model.numbers import decode
from ckpttool.model.tensor import Source, Tensor
from ckpttool.storage.scratch import scratch

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

TILE_VALUES = 1 << 18  # A tile and its temporaries stay in the processor's cache.
_HELD_BYTES = 10 * MIB
_ALWAYS_HELD = 6  # All that one tile needs, whatever its size.
_BAND_BYTES = 4 * MIB


@dataclass(frozen=True, eq=False, slots=True)
class Decoded(Source):
    """Tiles always begin at the same places, so a value does not depend on the range that was asked for."""

    shape: tuple[int, ...]
    label: str | None = field(default=None, kw_only=True)  # The scheme's name.

    @abstractmethod
    def inputs(self) -> Iterable[Tensor]:
        """The tensors that the values are made from."""

    @abstractmethod
    def fill(self, first: int, out: Array) -> None:
        """Fill a tile: rows of `width` values from row number `first` on."""

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def tile_values(self) -> int:
        return TILE_VALUES

    @property
    def tile_rows(self) -> int:
        return self.rows_within(self.tile_values)

    def rows_within(self, values: int) -> int:
        """A multiple of 8, so that a tile of packed columns begins at a whole word."""
        return max(values // self.width // 8, 1) * 8 if self.width <= values else 1

    @property
    def scheme(self) -> str | None:
        return self.label

    def blobs(self) -> tuple[Blob, ...]:
        sources = [each.source for each in self.inputs()]
        return tuple(dict.fromkeys([blob for source in sources if source for blob in source.blobs()]))

    def first_blob(self) -> Blob | None:
        source = next(iter(self.inputs())).source
        return source.first_blob() if source else None

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        values, width, step = np.frombuffer(out, "<f4"), self.width, self.tile_rows
        all_rows, stop = -(-math.prod(self.shape) // width), start + len(values)
        with np.errstate(all="ignore"):
            for first in range(start // (step * width) * step, -(-stop // width), step):
                rows = min(step, all_rows - first)
                begin, end = first * width, (first + rows) * width
                if start <= begin and end <= stop:
                    self.fill(first, values[begin - start : end - start].reshape(rows, width))
                else:
                    low, high = max(begin, start), min(end, stop)
                    values[low - start : high - start] = self._cut_tile(first, rows)[low - begin : high - begin]

    def _cut_tile(self, first: int, rows: int) -> Array:
        """The next read usually wants the rest of it."""
        import numpy as np

        def make() -> Array:
            tile = np.empty(rows * self.width, "<f4")
            self.fill(first, tile.reshape(rows, self.width))
            return tile

        return held((self, "tile"), first, make)

    def as_tensor(self) -> Tensor:
        return Tensor(DType.FLOAT32, self.shape, self)


class _Held(threading.local):
    def __init__(self) -> None:
        self.arrays: OrderedDict[Hashable, tuple[Hashable, Array]] = OrderedDict()


_held = _Held()
_held_by_any_thread: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


def held(owner: Hashable, which: Hashable, make: Callable[[], Array]) -> Array:
    """What `make` gives, kept for the next tiles. A thread keeps one array for each owner, and only its latest few."""
    arrays = _held.arrays
    known, array = arrays.pop(owner, (None, None))
    if array is None or known != which:
        del array  # Its room is needed.
        array = _held_by_any_thread.get((owner, which))
        if array is None:
            array = _held_by_any_thread[owner, which] = make()
        total = array.nbytes + sum(each.nbytes for _, each in arrays.values())
        while len(arrays) >= _ALWAYS_HELD * 8 or (total > _HELD_BYTES and len(arrays) >= _ALWAYS_HELD):
            total -= arrays.popitem(last=False)[1][1].nbytes
    arrays[owner] = which, array
    return array


def buffer(purpose: str, shape: tuple[int, ...], dtype: str) -> Array:
    """This thread's array for `purpose`, as for `scratch`. `dtype` is a numpy code such as "<f4"."""
    import numpy as np

    return np.ndarray(shape, dtype, scratch(purpose, math.prod(shape) * int(dtype[2:])))


def read_bytes(tensor: Tensor, start: int, count: int) -> Array:
    """Bytes of a tensor of any dtype, in a buffer that the next call reuses."""
    import numpy as np

    size = tensor.dtype.itemsize
    first, skip = divmod(start, size)
    raw = scratch("stored bytes", -(-(skip + count) // size) * size)
    tensor.read_into(first, raw)
    return np.frombuffer(raw, np.uint8, count, skip)


def read_floats(tensor: Tensor, start: int, out: Array) -> Array:
    """Fill a contiguous float32 array with a tensor's elements from number `start` on."""
    from ckpttool.sources import simd_casts

    flat = out.reshape(-1)
    if tensor.dtype is DType.FLOAT32:
        tensor.read_into(start, flat.data.cast("B"))
        return out
    raw = scratch("stored numbers", len(flat) * tensor.dtype.itemsize)
    tensor.read_into(start, raw)
    simd_casts.widen(raw, tensor.dtype, flat)
    return out


def all_floats(tensor: Tensor) -> Array:
    import numpy as np

    return read_floats(tensor, 0, np.empty(tensor.shape, "<f4"))


def read_columns(tensor: Tensor, width: int, rows: range, columns: range) -> Array:
    """Part of a tensor taken as a matrix `width` wide. A band of columns is read once and serves many tiles."""
    import numpy as np

    step = max(_BAND_BYTES // (len(rows) * tensor.dtype.itemsize), 1)
    pieces = []
    for first in range(columns.start // step * step, columns.stop, step):
        band = _held_band(tensor, width, rows, range(first, min(first + step, width)))
        pieces.append(band[:, max(columns.start - first, 0) : columns.stop - first])
    stored = np.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]
    if tensor.dtype.numpy is not None:
        return stored.view(tensor.dtype.numpy)
    return decode(stored.tobytes(), tensor.dtype).reshape(len(rows), len(columns))


def _held_band(tensor: Tensor, width: int, rows: range, columns: range) -> Array:
    return held((tensor, "band"), (rows, columns), lambda: _read_band(tensor, width, rows, columns))


def _read_band(tensor: Tensor, width: int, rows: range, columns: range) -> Array:
    import numpy as np

    band = np.empty((len(rows), len(columns)), f"<u{tensor.dtype.itemsize}")
    is_narrow = tensor.source is not None and 3 * len(columns) < width
    if is_narrow and tensor.source and (alone := tensor.source.band((tensor.numel // width, width), columns)):
        alone.read_into(rows.start * len(columns), band.reshape(-1).data.cast("B"))
        return band
    step = max(MIB // (width * band.itemsize), 1)
    for first in range(0, len(rows), step):
        whole = np.empty((min(step, len(rows) - first), width), band.dtype)
        tensor.read_into((rows.start + first) * width, whole.reshape(-1).data.cast("B"))
        band[first : first + step] = whole[:, columns.start : columns.stop]
    return band
