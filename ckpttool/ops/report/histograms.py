"""A tensor's values before and after, counted in the same bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ckpttool.compute.checksums import Ledger
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.compute.statistics import Statistics, describe, merge
from ckpttool.model.numbers import decode
from ckpttool.model.resources import Resources
from ckpttool.ops.diff import TensorDiff
from ckpttool.ops.diff.wording import percent
from ckpttool.ops.report.html.content import Histogram
from ckpttool.ops.report.layers import qualified

_FEWEST_BINS, _MOST_BINS = 9, 51
_ELEMENTS_AT_ONCE = 1 << 16


def histogram_of(entry: TensorDiff, resources: Resources) -> Histogram | None:
    """For a pair of one shape. None if it has no finite, real values."""
    assert entry.a is not None and entry.b is not None
    pair = entry.a.dequantized(), entry.b.dequantized()
    if any(tensor.dtype.category in ("complex", "bits") for tensor in pair):
        return None
    before, after = (each or Statistics() for each in describe([(tensor,) for tensor in pair], resources))
    both = merge(before, after)
    if both.min is None or both.max is None:
        return None
    low, high = float(both.min), float(both.max)
    if low == high:
        low, high = (0, high) if high > 0 else (low, 0) if low < 0 else (-1, 1)
    reach = float(entry.max_abs) if entry.max_abs and entry.max_abs < math.inf else 0.0
    bins = min(max(math.isqrt(2 * entry.compared), _FEWEST_BINS), _MOST_BINS) | 1  # Odd, to centre one on no change.
    # The diff has checked the CRCs, so this ledger is thrown away.
    parts = map_spans(_count, [Row(pair, (low, high, reach, bins))], resources, "counting", ledger=Ledger())
    a, b, gaps = sum(counts for _, counts in parts).tolist()  # type: ignore[union-attr]
    title, caption = qualified(entry.role, entry.name), _caption(entry, before, after)
    return Histogram(title, caption, low, high, a, b, reach, gaps if reach else ())


def _count(span: Span) -> Any:
    import numpy as np

    low, high, reach, bins = span.row.context
    counts = np.zeros((3, bins), np.int64)
    for _, chunks in span.chunks(_ELEMENTS_AT_ONCE):
        with np.errstate(all="ignore"):
            a, b = (decode(c, t.dtype).astype(np.float64) for c, t in zip(chunks, span.row.tensors, strict=True))
            for line, (values, start, end) in enumerate(((a, low, high), (b, low, high), (b - a, -reach, reach))):
                # In halves, since the full range may overflow.
                shares = (values[np.isfinite(values)] / 2 - start / 2) / ((end / 2 - start / 2) or 1)
                counts[line] += np.bincount(np.clip(shares * bins, 0, bins - 1).astype(np.intp), minlength=bins)
    return counts


def _caption(entry: TensorDiff, before: Statistics, after: Statistics) -> str:
    parts = [f"moved {percent(entry.rel_l2)}"] if entry.rel_l2 and entry.rel_l2 < math.inf else []
    pairs: Sequence[tuple[str, float | None, float | None]] = (
        ("mean", before.mean, after.mean),
        ("std", before.std, after.std),
    )
    parts += [f"{name} {a:.3g} \u2192 {b:.3g}" for name, a, b in pairs if a is not None and b is not None]
    for name, a, b in ("NaN", before.nan, after.nan), ("Inf", before.inf, after.inf):
        if a or b:
            parts.append(f"{name} {a:,} \u2192 {b:,} (not drawn)")
    return "; ".join(parts)
