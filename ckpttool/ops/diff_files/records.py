"""The result of comparing two folders file by file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ckpttool.model.notes import Note

# missing: only A has it. extra: only B has it. unchecked: one side could not be read.
Status = Literal["missing", "extra", "different", "unchecked"]


@dataclass(frozen=True)
class TensorDifference:
    role: str
    name: str
    status: Status


@dataclass(frozen=True)
class FileDifference:
    name: str  # Relative to both folders.
    status: Status
    why: str = ""
    checkpoint: str | None = None  # The save that it is a file of, relative to both folders.
    tensors: tuple[TensorDifference, ...] = ()


@dataclass(frozen=True)
class FilesDiff:
    a: Path
    b: Path
    same: int  # The files that are equal in every byte.
    bytes: int  # Their size.
    files: tuple[FileDifference, ...]  # All the others.
    notes: tuple[Note, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.files

    @property
    def verdict(self) -> str:
        return "identical" if self.ok else "different"

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "ok": self.ok,
            "a": {"path": self.a},
            "b": {"path": self.b},
            "same": self.same,
            "bytes": self.bytes,
            "files": [{**vars(each), "tensors": list(map(vars, each.tensors))} for each in self.files],
            "notes": self.notes,
        }
