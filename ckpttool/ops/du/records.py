"""The result of `du`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.model.notes import Note

SHARES = ("model", "optimizer", "ema", "other")  # `other` is all the rest: schedulers, headers, tokenizers, logs.


@dataclass(frozen=True)
class RunUsage:
    path: Path
    checkpoints: int
    bytes: int  # Of every file in its folder that is not in a run further down.
    bytes_by_role: Mapping[str, int]  # They add up to `bytes`.
    modified: float  # When its newest checkpoint was written, in seconds since 1970.


@dataclass(frozen=True)
class BrokenSave:
    path: Path
    status: str
    bytes: int
    why: str | None


@dataclass(frozen=True)
class Saving:
    """What one policy would free."""

    rules: str
    bytes: int
    commands: tuple[str, ...]  # One for each path in which it frees anything.


@dataclass(frozen=True)
class Duplicates:
    paths: tuple[Path, ...]
    bytes: int  # What all but the largest of them take.


@dataclass(frozen=True)
class DiskUsage:
    paths: tuple[Path, ...]
    bytes: int  # Every file under the paths, a hard-linked one once.
    files: int
    runs: tuple[RunUsage, ...]  # Largest first.
    broken: tuple[BrokenSave, ...]
    policies: tuple[Saving, ...]
    duplicates: tuple[Duplicates, ...] | None  # None unless they were asked for.
    notes: tuple[Note, ...]

    @property
    def bytes_outside_runs(self) -> int:
        return self.bytes - sum(run.bytes for run in self.runs)

    def to_json(self) -> dict[str, Any]:
        return {
            "paths": self.paths,
            "bytes": self.bytes,
            "files": self.files,
            "runs": list(map(_fields, self.runs)),
            "bytes_outside_runs": self.bytes_outside_runs,
            "broken": list(map(_fields, self.broken)),
            "policies": list(map(_fields, self.policies)),
            "duplicates": list(map(_fields, self.duplicates or ())),
            "notes": self.notes,
        }


def _fields(record: object) -> dict[str, Any]:
    return dict(vars(record))
