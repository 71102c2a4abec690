"""Which of a diff's tensors most need a look. The screen and the page put them in one order."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ckpttool.model.tensor import ROLES

if TYPE_CHECKING:
    from ckpttool.ops.diff import TensorDiff
    from ckpttool.ops.report.html.content import Mark

# A tensor that was all zeros has moved infinitely far, however small the step, so it follows those that moved.
_WORST_FIRST: tuple[Mark, ...] = ("nonfinite", "structure", "unchecked", "moved", "from_zero", "differs", "same")


def mark_of(entry: TensorDiff) -> Mark:
    if entry.cosine is not None and math.isnan(entry.cosine):  # Some value became, or stopped being, NaN or Inf.
        return "nonfinite"
    if entry.a is None or entry.status in ("removed", "reshaped"):
        return "structure"
    if entry.status == "unchecked":
        return "unchecked"
    if not entry.changed and entry.status != "changed":
        return "same"
    if not entry.rel_l2 or entry.a.dtype.category in ("int", "bool"):  # A step counter would swamp the weights.
        return "differs"
    return "moved" if entry.rel_l2 < math.inf else "from_zero"


def severity(entry: TensorDiff) -> tuple[int, float]:
    """A sort key, worst first."""
    mark = mark_of(entry)
    size = entry.new_nan + entry.new_inf if mark == "nonfinite" else entry.rel_l2 if mark == "moved" else entry.max_abs
    return _WORST_FIRST.index(mark), -(size or 0)


def prominence(entry: TensorDiff) -> tuple[bool, bool, int, int, float]:
    """A sort key for several roles. An optimizer's moments move far more than the weights, and would bury them."""
    rank, size = severity(entry)
    return _WORST_FIRST[rank] == "same", _WORST_FIRST[rank] != "nonfinite", ROLES.index(entry.role), rank, size
