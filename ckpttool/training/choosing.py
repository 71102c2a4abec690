"""Which checkpoint `resume` loads."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.resources import Resources
from ckpttool.ops import latest_best
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike
from ckpttool.training.folder import RunFolder
from ckpttool.training.rules import Rules, whole_number


@dataclass(frozen=True)
class Choice:
    path: Path | None  # None for a run that has not begun.
    is_own: bool = False
    later: Sequence[Path] = ()  # The run's checkpoints that going on from here leaves behind, oldest first.
    notes: Sequence[Note] = ()


def choose(
    folder: RunFolder, source: PathLike | int | None, rules: Rules, resources: Resources, *, needs_optimizer: bool
) -> Choice:
    undone = folder.undo_killed_saves()
    steps = folder.steps()
    notes: Sequence[Note] = ()
    if source is None or source == "latest":
        if not steps:
            return Choice(None, notes=[*undone, *_others_in(folder)])
        path, notes = folder.first_sound([path for _, path in reversed(steps)], needs_optimizer=needs_optimizer)
    elif isinstance(source, str) and source.partition(":")[0] == "best":
        path, notes = folder.first_sound(_best_first(folder, source.partition(":")[2], rules, resources))
    else:
        is_path = isinstance(source, (str, os.PathLike))
        named = str(source) if is_path else f"{folder.path}@{whole_number('source', source, 0)}"
        path = load_checkpoint(named, resources).path.absolute()
    step = folder.step_of(path)
    if step is not None:
        folder.witness(folder.path / path.name)
    later = [each for number, each in steps if step is not None and number > step]
    return Choice(path, step is not None, later, [*undone, *notes])


def _best_first(folder: RunFolder, metric: str, rules: Rules, resources: Resources) -> list[Path]:
    """The default is the first metric of `best`, or else what the run recorded."""
    name = metric or next(iter(rules.best), None)
    picks = latest_best.best(
        folder.path, metric=name, mode=rules.best.get(name or ""), top=sys.maxsize, resources=resources
    )
    paths = [pick.path for pick in picks.checkpoints if pick.entry.run == folder.path]
    if not paths:
        why = "only the runs in its subfolders have one" if picks.checkpoints else picks.notes[-1]
        detail = f"there is no best checkpoint: {why}"
        raise RefusedError(
            folder.path,
            "no_checkpoint",
            detail,
            "Leave out source= to resume from the newest, or to start afresh if there is none",
        )
    return paths


def _others_in(folder: RunFolder) -> list[Note]:
    others = [entry for entry in folder.listed().entries if entry.is_own]
    texts = (f"starting afresh, though there is {entry.path}; source= starts from it" for entry in others[-1:])
    return [Note("starting_afresh", text) for text in texts]
