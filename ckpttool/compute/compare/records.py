"""What comparing two tensors finds, in a form that adds up over their chunks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import Context, Decimal

# A sum of squares of float64 values can lie far outside float64's range, and is then a decimal.
Sum = float | Decimal
WIDE = Context(prec=20, Emin=-9999, Emax=9999, traps=[])
_TINY, _HUGE = 1e-140, 1e140


def _plus(x: Sum, y: Sum) -> Sum:
    if isinstance(x, float) and isinstance(y, float) and math.isfinite(x + y):
        return x + y
    return WIDE.add(Decimal(x), Decimal(y))


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Two floats are close if |a - b| <= atol + rtol * |b|."""

    atol: float
    rtol: float


@dataclass(slots=True)
class Distance:
    """`max_abs` and the sums are over the places where both sides are finite."""

    changed: int = 0
    beyond: bool = False  # Some change is outside the tolerance.
    max_abs: int | float = 0
    aa: Sum = 0.0
    bb: Sum = 0.0
    ab: Sum = 0.0
    gaps: Sum = 0.0  # The sum of |a - b| squared.
    nan_changes: int = 0  # Changes to or from NaN.
    inf_changes: int = 0  # The other changes to or from Inf.
    new_nan: int = 0
    new_inf: int = 0

    def add(self, other: Distance) -> None:
        self.changed += other.changed
        self.beyond |= other.beyond
        self.max_abs = max(self.max_abs, other.max_abs)
        self.aa, self.bb = _plus(self.aa, other.aa), _plus(self.bb, other.bb)
        self.ab, self.gaps = _plus(self.ab, other.ab), _plus(self.gaps, other.gaps)
        self.nan_changes += other.nan_changes
        self.inf_changes += other.inf_changes
        self.new_nan += other.new_nan
        self.new_inf += other.new_inf

    @property
    def is_ordinary(self) -> bool:
        """Whether finite floats have changed, and no product of its sums leaves float64's range."""
        aa, bb, gaps = self.aa, self.bb, self.gaps
        if not self.changed or not type(aa) is type(bb) is type(gaps) is type(self.ab) is type(self.max_abs) is float:
            return False
        is_finite = not (self.nan_changes or self.inf_changes)
        return is_finite and _TINY < aa < _HUGE and _TINY < bb < _HUGE and _TINY < gaps < _HUGE

    def statistics(self) -> tuple[int | float, float, float | None]:
        """The largest |a - b|, the relative L2 distance and the cosine, which a zero vector does not have."""
        if not self.changed:
            return self.max_abs, 0.0, 1.0
        if self.nan_changes or self.inf_changes:
            size = math.nan if self.nan_changes else math.inf
            return size, size, math.nan
        if self.is_ordinary:
            squares = float(self.aa)
            relative, cosine = (
                math.sqrt(float(self.gaps) / squares),
                float(self.ab) / math.sqrt(squares * float(self.bb)),
            )
            return self.max_abs, relative, max(-1.0, min(cosine, 1.0))
        aa, bb, ab, gaps = map(Decimal, (self.aa, self.bb, self.ab, self.gaps))
        rel_l2 = float(WIDE.sqrt(WIDE.divide(gaps, aa))) if gaps else 0.0
        if not (aa and bb):
            return self.max_abs, rel_l2, None
        cosine = float(WIDE.divide(ab, WIDE.sqrt(WIDE.multiply(aa, bb))))
        return self.max_abs, rel_l2, max(-1.0, min(cosine, 1.0))


@dataclass(slots=True)
class Comparison:
    distance: Distance | None = None  # None while every byte is the same.
    cast_to_b: bool = False  # Casting A's values to B's dtype gives B's.
    cast_to_a: bool = False
    complete: bool = True  # False if it stopped at the first difference.

    @property
    def is_cast(self) -> bool:
        return self.cast_to_a or self.cast_to_b

    @property
    def differs(self) -> bool:
        """Neither the tolerance nor a cast explains it. More chunks never make this false again."""
        return self.distance is not None and self.distance.beyond and not self.is_cast

    def add(self, other: Comparison) -> None:
        if self.distance is None:
            self.distance = other.distance
        elif other.distance is not None:
            self.distance.add(other.distance)
        self.cast_to_b &= other.cast_to_b
        self.cast_to_a &= other.cast_to_a
        self.complete &= other.complete
