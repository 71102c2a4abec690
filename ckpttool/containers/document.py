"""What reading one file gives."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import PickleUse
from ckpttool.model.errors import MalformedError


@dataclass(frozen=True)
class Document:
    """One file's tree of values and unnamed tensors, before any framework's conventions are applied."""

    path: Path
    encoding: str
    tree: Any
    metadata: Mapping[str, str] = field(default_factory=dict)
    pickle: PickleUse | None = None
    checksummed: Sequence[Blob] = ()
    notes: tuple[str, ...] = ()


@contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    """A value of the wrong type or shape in a file is damage to that file, not a crash."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        detail = f"the file is corrupt: {what} is malformed ({str(error)[:200] or type(error).__name__})"
        raise MalformedError(path, "corrupt", detail, "Restore it from another copy") from error
