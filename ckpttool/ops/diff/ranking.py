"""Which of a diff's tensors most need a look. The screen and the page put them in one order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ckpttool.model.tensor import ROLES

if TYPE_CHECKING:
    from ckpttool.ops.diff import TensorDiff
    from ckpttool.ops.report.html.content import Mark

# A tensor that was all zeros has moved infinitely far, however small the step, so it follows those that moved.
_WORST_FIRST: tuple[Mark, ...] = ("nonfinite", "structure", "unchecked", "moved", "from_zero", "differs", "same")


def mark_of(entry: TensorDiff) -> Mark:
    return _marked(entry)[0]


def _marked(entry: TensorDiff) -> tuple[Mark, float | None]:
    """With the figure that orders those of one mark."""
    changed, max_abs, rel_l2, cosine = entry.figures[:4]
    if cosine is not None and math.isnan(cosine):  # Some value became, or stopped being, NaN or Inf.
        return "nonfinite", entry.new_nan + entry.new_inf
    if entry.a is None or entry.status in ("removed", "reshaped"):
        return "structure", max_abs
    if entry.status == "unchecked":
        return "unchecked", max_abs
    if not changed and entry.status != "changed":
        return "same", max_abs
    if not rel_l2 or entry.a.dtype.category in ("int", "bool"):  # A step counter would swamp the weights.
        return "differs", max_abs
    return ("moved", rel_l2) if rel_l2 < math.inf else ("from_zero", max_abs)


def severity(entry: TensorDiff) -> tuple[int, float]:
    """A sort key, worst first."""
    mark, size = _marked(entry)
    return _WORST_FIRST.index(mark), -(size or 0)


def prominence(entry: TensorDiff) -> tuple[bool, bool, int, int, float]:
    """A sort key for several roles. An optimizer's moments move far more than the weights, and would bury them."""
    rank, size = severity(entry)
    return _WORST_FIRST[rank] == "same", _WORST_FIRST[rank] != "nonfinite", ROLES.index(entry.role), rank, size


def by_prominence(entries: Iterable[TensorDiff]) -> list[TensorDiff]:
    """Sorted by `prominence`, a class at a time, so that no long key is held for each."""
    classes: dict[tuple[int, ...], list[TensorDiff]] = {}
    for entry in entries:
        classes.setdefault(prominence(entry)[:-1], []).append(entry)
    return [entry for key in sorted(classes) for entry in sorted(classes[key], key=lambda each: severity(each)[1])]
