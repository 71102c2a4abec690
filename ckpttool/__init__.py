"""Inspect, compare, validate, convert and prune model checkpoints of any framework, without running their code.

The names in `__all__` are the public API, with those of `ckpttool.plugin`. Every other module is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ckpttool._version import __version__

if TYPE_CHECKING:
    from ckpttool.compute.renaming import Renaming
    from ckpttool.compute.selection import Selection
    from ckpttool.compute.transforms import Transform
    from ckpttool.model.checkpoint import Checkpoint
    from ckpttool.model.dtypes import DType
    from ckpttool.model.errors import CheckpointError, DamagedError, RefusedError, UnreadableError
    from ckpttool.model.resources import Resources
    from ckpttool.model.run import Entry, Run
    from ckpttool.model.tensor import Tensor
    from ckpttool.ops.convert.average import average
    from ckpttool.ops.convert.extract import Extraction, extract
    from ckpttool.ops.convert.operation import Conversion, convert
    from ckpttool.ops.diff import Diff, diff
    from ckpttool.ops.diff_files.operation import diff_files
    from ckpttool.ops.diff_files.records import FilesDiff
    from ckpttool.ops.du.operation import du
    from ckpttool.ops.du.records import DiskUsage
    from ckpttool.ops.inspect import Inspection, inspect
    from ckpttool.ops.latest_best import Picks, best, latest
    from ckpttool.ops.listing import RunListing, ls
    from ckpttool.ops.opening import open
    from ckpttool.ops.prune.operation import prune
    from ckpttool.ops.prune.plan import PrunePlan
    from ckpttool.ops.prune.policy import Policy
    from ckpttool.ops.report import Report, report
    from ckpttool.ops.validate import Validation, validate
    from ckpttool.training.checkpointer import Checkpointer
    from ckpttool.writers.bundle import Packaging

# Each name is imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "compute.renaming": ("Renaming",),
    "compute.selection": ("Selection",),
    "compute.transforms": ("Transform",),
    "model.checkpoint": ("Checkpoint",),
    "model.dtypes": ("DType",),
    "model.errors": ("CheckpointError", "DamagedError", "RefusedError", "UnreadableError"),
    "model.resources": ("Resources",),
    "model.run": ("Entry", "Run"),
    "model.tensor": ("Tensor",),
    "ops.convert.average": ("average",),
    "ops.convert.operation": ("Conversion", "convert"),
    "ops.diff": ("Diff", "diff"),
    "ops.convert.extract": ("Extraction", "extract"),
    "ops.diff_files.operation": ("diff_files",),
    "ops.diff_files.records": ("FilesDiff",),
    "ops.du.operation": ("du",),
    "ops.du.records": ("DiskUsage",),
    "ops.inspect": ("Inspection", "inspect"),
    "ops.listing": ("RunListing", "ls"),
    "ops.opening": ("open",),
    "ops.latest_best": ("Picks", "best", "latest"),
    "ops.prune.operation": ("prune",),
    "ops.prune.plan": ("PrunePlan",),
    "ops.report": ("Report", "report"),
    "ops.prune.policy": ("Policy",),
    "ops.validate": ("Validation", "validate"),
    "training.checkpointer": ("Checkpointer",),
    "writers.bundle": ("Packaging",),
}

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Checkpointer",
    "Conversion",
    "DType",
    "DamagedError",
    "Diff",
    "DiskUsage",
    "Entry",
    "Extraction",
    "FilesDiff",
    "Inspection",
    "Packaging",
    "Picks",
    "Policy",
    "PrunePlan",
    "RefusedError",
    "Renaming",
    "Report",
    "Resources",
    "Run",
    "RunListing",
    "Selection",
    "Tensor",
    "Transform",
    "UnreadableError",
    "Validation",
    "__version__",
    "average",
    "best",
    "convert",
    "diff",
    "diff_files",
    "du",
    "extract",
    "inspect",
    "latest",
    "ls",
    "open",
    "prune",
    "report",
    "validate",
]

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
