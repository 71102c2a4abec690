"""The logs that many frameworks share: a module for each kind, and the search for them around a run."""

from ckpttool.adapters.common.logs.finding import general_history, given_logs
from ckpttool.adapters.common.logs.reader import LogReader

__all__ = ["LogReader", "general_history", "given_logs"]
