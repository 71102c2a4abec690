"""Which of a checkpoint folder's files other tools take as the sign that it is complete."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

# The strongest first. Where a framework writes no mark, the weights are what a loader misses soonest.
_MARKS = (
    r"trainer_state\.json",
    r"(__\d+)?\.metadata|model_index\.json",
    r".*\.index(\.[\w-]+)?\.json",
    r"(\w+_)?model\.(safetensors|bin)|.*model_states\.pt",
)


def marks_first(files: Iterable[Path]) -> list[Path]:
    """The order in which to delete a folder's files where the folder cannot first be renamed."""

    def rank(file: Path) -> tuple[int, int]:
        matches = (rank for rank, mark in enumerate(_MARKS) if re.fullmatch(mark, file.name))
        return len(file.parts), next(matches, len(_MARKS))

    return sorted(files, key=rank)
