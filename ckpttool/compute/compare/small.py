"""How far apart the pairs of a batch are. Imports numpy, so import it only where values are compared."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpttool.compute.batches import Batch
from ckpttool.compute.cast import cast_into
from ckpttool.compute.compare.kernel import FLOAT16_NONFINITE, widen
from ckpttool.compute.compare.records import Comparison, Distance, Tolerance
from ckpttool.model.dtypes import DType
from ckpttool.storage.scratch import scratch

_ELEMENTS_AT_ONCE = 1 << 15  # What the processor's cache holds of them as float64.


def compare_batch(tolerance: Tolerance | None, batch: Batch, data: list[memoryview]) -> list[Comparison | None]:
    """None for a pair that needs the careful way: one with NaN or Inf, or of a type that float32 does not hold."""
    (a, b), (type_a, type_b), count = data, (form.dtype for form in batch.forms), len(batch.indices)
    changed = _differ(a, b, count) if type_a is type_b else np.ones(count, bool)
    if not changed.any() or not (is_narrow_float(type_a) and is_narrow_float(type_b)):
        return [None if each else Comparison() for each in changed.tolist()]
    with np.errstate(all="ignore"):
        figures = _figures(a, type_a, b, type_b, count, tolerance)
        aa, bb = figures[3:5]
        is_finite = np.isfinite(aa + bb)
    for dtype, squares in ((type_a, aa), (type_b, bb)):
        is_finite &= dtype is not DType.FLOAT16 or squares < FLOAT16_NONFINITE**2
    to_b, to_a = _casts_to(a, type_a, b, type_b, count), _casts_to(b, type_b, a, type_a, count)
    distances = map(Distance, figures[0].astype(int).tolist(), figures[1].astype(bool).tolist(), *figures[2:].tolist())
    return [
        Comparison() if not differs else comparison if finite else None
        for differs, finite, comparison in zip(
            changed.tolist(), is_finite.tolist(), map(Comparison, distances, to_b, to_a), strict=True
        )
    ]


def is_narrow_float(dtype: DType) -> bool:
    return dtype.category == "float" and dtype.itemsize <= 4


def _differ(a: memoryview, b: memoryview, count: int) -> NDArray[Any]:
    """For each pair, whether any byte differs."""
    word = "u8" if len(a) // count % 8 == 0 else "u1"
    return np.asarray((np.frombuffer(a, word) != np.frombuffer(b, word)).reshape(count, -1).any(axis=1))


def _figures(
    a: memoryview, type_a: DType, b: memoryview, type_b: DType, count: int, tolerance: Tolerance | None
) -> NDArray[Any]:
    """The first seven fields of each pair's `Distance`, a row for each field. No square of these types is too large
    or too small for float64."""
    numel = len(a) // type_a.itemsize // count
    step = max(_ELEMENTS_AT_ONCE // numel, 1)
    figures = np.empty((7, count))
    narrow = np.frombuffer(scratch("compare rows", 4 * step * numel), "f4")
    wide = np.frombuffer(scratch("compare bounds", 3 * 8 * step * numel), "f8").reshape(3, step, numel)
    for first in range(0, count, step):
        changed, beyond, peak, aa, bb, ab, gaps = figures[:, first : first + step]
        x, y, gap = rows = wide[:, : len(peak)]
        for raw, dtype, out in ((a, type_a, x), (b, type_b, y)):
            size = numel * dtype.itemsize
            widen(raw[first * size : (first + step) * size], dtype, narrow[: out.size], any_order=False)
            out[:] = narrow[: out.size].reshape(out.shape)
        np.subtract(x, y, out=gap)
        aa[:], bb[:], gaps[:] = _dots(rows, rows)
        ab[:] = _dots(x, y)
        np.abs(gap, out=gap).max(axis=1, out=peak)
        changed[:] = (gap != 0).sum(axis=1, dtype=np.uint16)
        beyond[:] = peak > 0 if tolerance is None else (gap > np.abs(y) * tolerance.rtol + tolerance.atol).any(axis=1)
    return figures


def _dots(left: NDArray[Any], right: NDArray[Any]) -> Any:
    return np.matmul(left[..., None, :], right[..., :, None])[..., 0, 0]


def _casts_to(raw: memoryview, source: DType, wanted: memoryview, target: DType, count: int) -> list[bool]:
    """For each pair of finite tensors, whether torch's cast of the one gives the other bit for bit."""
    if source is target:
        return [False] * count
    made = scratch("compare cast", len(wanted))
    cast_into(raw, source, target, made)
    same: list[bool] = (~_differ(made, wanted, count)).tolist()
    return same
