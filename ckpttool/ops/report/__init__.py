"""`report`: a run, or the difference between two checkpoints, as one HTML page."""

from ckpttool.ops.report.operation import report
from ckpttool.ops.report.records import LeftOut, Report

__all__ = ["LeftOut", "Report", "report"]
