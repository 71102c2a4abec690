"""`diff --files`: whether one folder is a faithful copy of another."""

from ckpttool.ops.diff_files.operation import diff_files
from ckpttool.ops.diff_files.records import FilesDiff

__all__ = ["FilesDiff", "diff_files"]
