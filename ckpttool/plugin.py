"""What another package needs to add a format. docs/architecture.md walks through it.

Subclass `Adapter`, and name the class in the entry-point group `ckpttool.adapters`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ckpttool.adapters.base import Adapter, Pointer, Save
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Finding
from ckpttool.model.dtypes import BY_NAME
from ckpttool.model.errors import corrupt, truncated, unsupported
from ckpttool.model.history import Goal, History, Log
from ckpttool.model.notes import Note
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous, checked_sizes
from ckpttool.storage.blobs import slice_of

__all__ = [
    "Adapter",
    "Blob",
    "Document",
    "Draft",
    "Finding",
    "Goal",
    "History",
    "Log",
    "Note",
    "Pointer",
    "Probe",
    "Save",
    "corrupt",
    "general_history",
    "parsing",
    "tensor_at",
    "truncated",
    "unsupported",
]


def tensor_at(file: Blob, offset: int, dtype: str, shape: Sequence[int]) -> Tensor:
    """A lazy tensor whose elements lie from `offset` on, in C order and little-endian. `dtype` is as torch spells it.

    Raises if the file is too short to hold them.
    """
    kind = BY_NAME.get(dtype)
    if kind is None or kind.category == "bits":
        raise unsupported(file.path, f"the dtype {dtype} is not known")
    checked, (start,) = checked_sizes(file.path, tuple(shape)), checked_sizes(file.path, (offset,), "offset")
    values = slice_of(file, start, math.prod(checked) * kind.itemsize, "a tensor")
    return Tensor(kind, checked, Contiguous(values, 0, kind.itemsize))
