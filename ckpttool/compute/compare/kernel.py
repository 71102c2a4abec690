"""How far apart two chunks of numbers are. Imports numpy, so import it only where values are compared."""

from __future__ import annotations

import math
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpttool.compute.cast import cast_into
from ckpttool.compute.compare.records import WIDE, Distance, Tolerance
from ckpttool.model.dtypes import DType, word_size
from ckpttool.model.numbers import decode, float8_table
from ckpttool.sources import simd_casts
from ckpttool.storage.scratch import scratch

Array = NDArray[Any]

# Products are summed this many at a time and the sums added in float64, which bounds the rounding of float32.
_BLOCK = 512
_PLAIN_ELEMENTS = 1 << 18
_CAREFUL_ELEMENTS = 1 << 15
_FEW_ELEMENTS = 1 << 12  # Below this, float64 costs no more than float32.
# A sum of squares above this has lost nothing that matters to the squares that vanished.
_SMALLEST_SUM = {4: 1e-28, 8: 1e-280}
FLOAT16_NONFINITE = 65536.0
_WHOLE = ("int", "bool")


def same_bytes(a: memoryview, b: memoryview) -> bool:
    words = len(a) // 8
    mask = np.frombuffer(scratch("compare mask", words), bool)
    np.not_equal(np.frombuffer(a, "u8", words), np.frombuffer(b, "u8", words), out=mask)
    return not mask.any() and a[words * 8 :] == b[words * 8 :]


def distance(a: memoryview, type_a: DType, b: memoryview, type_b: DType, tolerance: Tolerance | None) -> Distance:
    """By the cheapest way that is accurate for these values. Without a tolerance, any change is beyond it."""
    count = len(a) // type_a.itemsize
    if "bits" in (type_a.category, type_b.category):
        unequal = (decode(a, type_a) != decode(b, type_b)).reshape(count, -1).any(axis=1)
        changed = int(np.count_nonzero(unequal))
        return Distance(changed=changed, beyond=changed > 0)
    size = max(_exact_size(type_a), _exact_size(type_b), 8 if count < _FEW_ELEMENTS else 4)
    with np.errstate(all="ignore"):
        if type_a is type_b is DType.BFLOAT16 and tolerance is None and (found := _bfloat16(a, b)) is not None:
            return found
        if count > _PLAIN_ELEMENTS:
            total = Distance()
            for first in range(0, count, _PLAIN_ELEMENTS):
                sides = ((a, type_a.itemsize), (b, type_b.itemsize))
                part_a, part_b = (raw[first * n : (first + _PLAIN_ELEMENTS) * n] for raw, n in sides)
                total.add(distance(part_a, type_a, part_b, type_b, tolerance))
            return total
        for each in (4, 8):
            if size <= each and (found := _plain(a, type_a, b, type_b, each, tolerance)) is not None:
                return found
        total = Distance()
        for first in range(0, count, _CAREFUL_ELEMENTS):
            total.add(_careful(_numbers(a, type_a, first), _numbers(b, type_b, first), tolerance))
        return total


def _exact_size(dtype: DType) -> int:
    """The bytes of the smallest real float that holds every value, or more than 8 if none does."""
    if dtype.category == "complex":
        return 16
    return max(dtype.itemsize if dtype.category == "float" else 2 * dtype.itemsize, 4)


def _bfloat16(a: memoryview, b: memoryview) -> Distance | None:
    """The commonest case in the fewest passes: the lengths come from the stored bits, and only the gap is widened.

    None for what `_plain` must look at. The library's own squared distance loses near neighbours to cancellation.
    """
    count = len(a) // 2
    if count < _FEW_ELEMENTS or count % _BLOCK:
        return None
    gap, y = np.frombuffer(scratch("compare rows", 8 * count), "f4").reshape(2, count)
    if not (simd_casts.cast(a, DType.BFLOAT16, gap) and simd_casts.cast(b, DType.BFLOAT16, y)):
        return None
    gap -= y
    xx, yy = (simd_casts.bfloat16_dot(each, each, _BLOCK) for each in (a, b))
    (gaps,) = _dots(gap[None], gap[None], _BLOCK)
    if not math.isfinite(xx + yy + gaps) or min(xx, yy, gaps) < _SMALLEST_SUM[4]:
        return None
    xy = (xx - gaps) / 2 + yy / 2 if gaps <= min(xx, yy) / 2 else simd_casts.bfloat16_dot(a, b, _BLOCK)
    changed = int(np.count_nonzero(np.not_equal(gap, 0, out=y.view(bool)[:count])))
    peak = max(float(gap.max()), -float(gap.min()))
    return Distance(changed, True, peak, xx, yy, xy, gaps)


def _plain(
    a: memoryview, type_a: DType, b: memoryview, type_b: DType, size: int, tolerance: Tolerance | None
) -> Distance | None:
    """In reused buffers of floats of `size` bytes. None if a value is not finite, or its square would not be."""
    count = len(a) // type_a.itemsize
    block = min(count, _BLOCK)
    padded = -(-count // block) * block
    rows = np.frombuffer(scratch("compare rows", 3 * padded * size), f"f{size}").reshape(3, padded)
    if padded > count:
        rows[:, count:] = 0
    x, y, gap = rows[0, :count], rows[1, :count], rows[2, :count]
    widen(a, type_a, x, any_order=type_a is type_b)
    widen(b, type_b, y, any_order=type_a is type_b)
    np.subtract(x, y, out=gap)
    xx, yy, gaps = _dots(rows, rows, block)
    if not math.isfinite(xx + yy + gaps):
        return None
    for values, dtype, total in ((x, type_a, xx), (y, type_b, yy), (gap, None, gaps)):
        if total < _SMALLEST_SUM[size] and values.any():
            return None
        if dtype is DType.FLOAT16 and size == 4 and total >= FLOAT16_NONFINITE**2:
            return None
    # Between near neighbours the product follows from the three lengths, and more exactly than by summing it.
    xy = (xx - gaps) / 2 + yy / 2 if gaps <= min(xx, yy) / 2 else _dots(rows[:1], rows[1:2], block)[0]
    found = Distance(aa=xx, bb=yy, ab=xy, gaps=gaps)
    if gaps:
        mask = np.frombuffer(scratch("compare mask", count), bool)
        found.changed = int(np.count_nonzero(np.not_equal(gap, 0, out=mask)))
        peak = max(float(gap.max()), -float(gap.min()))
        found.max_abs = int(peak) if type_a.category in _WHOLE and type_b.category in _WHOLE else peak
        found.beyond = tolerance is None or (peak > tolerance.atol * 0.999 and _exceeds(x, y, tolerance))
    return found


def _dots(left: Array, right: Array, block: int) -> list[float]:
    sums = np.matmul(left.reshape(len(left), -1, 1, block), right.reshape(len(left), -1, block, 1))
    totals: list[float] = np.add.reduce(sums.reshape(len(left), -1), axis=1, dtype=np.float64).tolist()
    return totals


def _exceeds(x: Array, y: Array, tolerance: Tolerance) -> bool:
    """In float64, so that a value on the edge falls on the side that `torch.isclose` puts it in float64."""
    gap, bound = np.frombuffer(scratch("compare bounds", 16 * len(x)), "f8").reshape(2, -1)
    np.abs(np.subtract(x, y, out=gap, dtype=np.float64), out=gap)
    np.abs(y, out=bound)
    bound *= tolerance.rtol
    bound += tolerance.atol
    return bool((gap > bound).any())


def widen(raw: memoryview, dtype: DType, out: Array, any_order: bool) -> None:
    """Into float32, a float16 that is not finite comes out as `FLOAT16_NONFINITE` or more."""
    narrow, in_pairs = out.itemsize == 4, len(out) % 2 == 0
    if narrow and dtype is not DType.BFLOAT16 and simd_casts.cast(raw, dtype, out):
        return
    if narrow and dtype is DType.BFLOAT16 and any_order and in_pairs:
        pairs, bits = np.frombuffer(raw, "<u4"), out.view(np.uint32)
        np.left_shift(pairs, 16, out=bits[: len(pairs)])
        np.bitwise_and(pairs, 0xFFFF0000, out=bits[len(pairs) :])
    elif narrow and dtype is DType.BFLOAT16:
        np.left_shift(np.frombuffer(raw, "<u2"), 16, out=out.view(np.uint32), dtype=np.uint32)
    elif narrow and dtype is DType.FLOAT16:  # Move the fields, then mend the bias: several times numpy's speed.
        np.left_shift(np.frombuffer(raw, "<i2"), 13, out=out.view(np.int32), dtype=np.int32)
        np.bitwise_and(out.view(np.uint32), 0x8FFFE000, out=out.view(np.uint32))
        out *= np.float32(2.0**112)
    elif narrow and dtype.category == "float" and dtype.itemsize == 1 and in_pairs:
        _float8_pairs(dtype).take(np.frombuffer(raw, "<u2"), out=out.view(np.uint64), mode="clip")
    else:
        out[:] = decode(raw, dtype)


@cache
def _float8_pairs(dtype: DType) -> Array:
    """The two float32 values of every two bytes, which halves the look-ups."""
    return np.asarray(float8_table(dtype)[np.arange(1 << 16, dtype="<u2").view(np.uint8)].view(np.uint64))


def _numbers(raw: memoryview, dtype: DType, first: int) -> Array:
    return decode(raw[first * dtype.itemsize : (first + _CAREFUL_ELEMENTS) * dtype.itemsize], dtype)


def _careful(a: Array, b: Array, tolerance: Tolerance | None) -> Distance:
    """For NaN, Inf, complex numbers, 64-bit integers and values at the ends of float64's range."""
    work = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    x, y = a.astype(work), b.astype(work)
    rest = _lost_to_rounding(a) - _lost_to_rounding(b)
    found = Distance()
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        found = _nonfinite(x[~finite], y[~finite])
        x, y, rest = x[finite], y[finite], rest[finite]
    gap = x - y + rest
    sizes = np.abs(gap)
    changed = int(np.count_nonzero(sizes))
    (unit_x, scale_x), (unit_y, scale_y) = _scaled(x), _scaled(y)
    found.aa, found.bb = _dot(unit_x, scale_x, unit_x, scale_x), _dot(unit_y, scale_y, unit_y, scale_y)
    found.ab = _dot(unit_x, scale_x, unit_y, scale_y)
    if changed:
        peak = float(sizes.max())
        unit, scale = _scaled(gap) if math.isfinite(peak) else _scaled(x / 4 - y / 4, times=4)
        found.gaps = _dot(unit, scale, unit, scale)
        found.changed += changed
        found.beyond |= tolerance is None or bool((sizes > tolerance.atol + tolerance.rtol * np.abs(y)).any())
        if a.dtype.kind in "iub" and b.dtype.kind in "iub":
            near = sizes >= peak * (1 - 2**-50) if peak >= 2**53 else sizes.argmax(keepdims=True)
            found.max_abs = max(abs(i - j) for i, j in zip(a[near].tolist(), b[near].tolist(), strict=True))
        else:
            found.max_abs = max(found.max_abs, peak)
    return found


def _lost_to_rounding(values: Array) -> Array:
    """What float64 leaves out of each value, exactly. It is zero but for integers beyond 2^53."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return np.zeros(len(values))
    low = values & values.dtype.type(0xFFFFFFFF)
    return np.asarray((values - low).astype(np.float64) - values.astype(np.float64) + low.astype(np.float64))


def _nonfinite(x: Array, y: Array) -> Distance:
    """For the places where either side is NaN or Inf. Those where both have the same count for nothing."""
    nan_x, nan_y = np.isnan(x), np.isnan(y)
    same = (x == y) | (nan_x & nan_y)
    if x.dtype.kind == "c":
        parts_x, parts_y = x.view(np.float64), y.view(np.float64)
        same = ((parts_x == parts_y) | (np.isnan(parts_x) & np.isnan(parts_y))).reshape(-1, 2).all(axis=1)
    changed = int(np.count_nonzero(~same))
    return Distance(
        changed=changed,
        beyond=changed > 0,
        nan_changes=int(np.count_nonzero(~same & (nan_x | nan_y))),
        inf_changes=int(np.count_nonzero(~same & ~nan_x & ~nan_y)),
        new_nan=int(np.count_nonzero(nan_y & ~nan_x)),
        new_inf=int(np.count_nonzero(~same & ~nan_y & np.isinf(y))),
    )


def _scaled(values: Array, times: int = 1) -> tuple[Array, Decimal]:
    """Real components of at most 1, and the factor that restores them."""
    parts = values.view(np.float64)
    scale = float(np.abs(parts).max(initial=0)) or 1.0
    return parts / scale, WIDE.multiply(Decimal(scale), times)


def _dot(x: Array, scale_x: Decimal, y: Array, scale_y: Decimal) -> Decimal:
    return WIDE.multiply(Decimal(float((x * y).sum())), WIDE.multiply(scale_x, scale_y))


def casts_to(raw: memoryview, source: DType, wanted: memoryview, target: DType) -> bool:
    """Whether torch's cast of `raw` gives `wanted` bit for bit. Any NaN stands for any other, as payloads vary."""
    if source.category == target.category == "complex":
        source, target = (DType(f"float{8 * word_size(dtype)}") for dtype in (source, target))
    if source.category in _WHOLE:
        via = DType.FLOAT64 if target is DType.FLOAT64 else DType.FLOAT32
        raw, source = decode(raw, source).astype(via.numpy).data.cast("B"), via
    made = scratch("compare cast", len(wanted))
    cast_into(raw, source, target, made)
    if same_bytes(made, wanted):
        return True
    unequal = np.frombuffer(made, f"u{target.itemsize}") != np.frombuffer(wanted, f"u{target.itemsize}")
    return bool(np.isnan(decode(made, target)[unequal]).all() and np.isnan(decode(wanted, target)[unequal]).all())
