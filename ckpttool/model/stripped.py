"""What is known of a save whose optimizer state `prune --keep-optimizer` has taken out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.errors import RefusedError


@dataclass(frozen=True)
class Stripped:
    mark: Path | None = None  # The file that says so. None where the save is one file, which says so itself.
    removed: tuple[Path, ...] = ()
    pending: tuple[Path, ...] = ()  # What an interrupted prune has yet to remove or write again.
    has_all_other_files: bool = True  # So it is finished, whatever its framework's layout would say.
    updates: float | None = None  # How many steps its optimizer had taken.


def cannot_strip(path: Path, cause: str, detail: str) -> RefusedError:
    return RefusedError(path, cause, detail, "Convert its weights to a file of their own, and then delete it")
