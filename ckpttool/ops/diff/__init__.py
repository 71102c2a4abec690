"""`diff`: whether two checkpoints hold the same values, and what changed if not."""

from ckpttool.ops.diff.operation import diff
from ckpttool.ops.diff.records import Diff, FieldDiff, TensorDiff

__all__ = ["Diff", "FieldDiff", "TensorDiff", "diff"]
