"""The `step_N` folders of a run: choosing one to resume from, setting some aside, and rotating them."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckpttool.adapters.draft import missing_file
from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.model.errors import DamagedError
from ckpttool.model.notes import Note
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry, Run
from ckpttool.ops.listing import find_runs
from ckpttool.ops.prune.decision import Case
from ckpttool.ops.prune.links import links_around, links_into
from ckpttool.ops.prune.plan import PrunePlan, steps_of
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.verify import verified
from ckpttool.ops.soundness import Flaw, Soundness
from ckpttool.runs.ranking import Objective
from ckpttool.runs.samples import Sampler
from ckpttool.runs.trainings import trainings_of
from ckpttool.storage import removal
from ckpttool.storage.files import list_folder, os_errors
from ckpttool.storage.locking import locked
from ckpttool.storage.store import store_of

_NOTHING_THERE = ("not_a_checkpoint", "not_found")
_STRIPPED = Flaw("stripped", "has had its optimizer state taken out")


class RunFolder:
    def __init__(self, path: Path, resources: Resources) -> None:
        self.path, self._resources = path, resources
        self._soundness, self._sampler = Soundness(resources), Sampler(resources.max_memory)
        self._witnessed: set[Path] = set()
        self._said: set[str] = set()
        with os_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            self._real = path.resolve()

    def steps(self) -> list[tuple[int, Path]]:
        """Every `step_N`, whole or not, oldest first. Only the names are read."""
        matches = map(layout.FOLDER.fullmatch, list_folder(self.path).folders)
        return sorted((int(match[1]), self.path / match[0]) for match in matches if match)

    def step_of(self, checkpoint: Path) -> int | None:
        """None for a checkpoint that is not one of this run's."""
        real = checkpoint.resolve()
        return next((step for step, path in self.steps() if real in (self._real / path.name, path.resolve())), None)

    def listed(self, *, read_logs: bool = True) -> Run:
        """As `ls` sees it, without the runs in its subfolders."""
        runs = find_runs(self.path, (), None, self._resources, need="scores" if read_logs else "saves").runs
        return next((each for each in runs if each.path == self.path), Run(self.path, ()))

    def run(self) -> Run:
        """With only what a Checkpointer wrote: nothing else is ours to delete."""
        run = self.listed()
        ours = (each for each in run.entries if each.format == layout.FORMAT and layout.FOLDER.fullmatch(each.name))
        return replace(run, entries=tuple(ours), recorded_best={})  # Today's `best=` decides.

    def first_sound(self, candidates: Sequence[Path], *, needs_optimizer: bool = False) -> tuple[Path, list[Note]]:
        """The first that is sound, and a note on each one before it."""
        saves = {entry.path: entry for entry in self.listed(read_logs=False).entries}
        passed_over: dict[Path, Flaw] = {}
        for path in candidates:
            is_stripped = needs_optimizer and path in saves and saves[path].stripped is not None
            if (flaw := _STRIPPED if is_stripped else self._flaw_of(path, saves.get(path))) is None:
                texts = (f"passed over {each}, which {_brief(why, each)}" for each, why in passed_over.items())
                return path, [Note("passed_over", text) for text in texts]
            # One that merely cannot be read here may be the best there is, and must not be left behind.
            if flaw.error and not isinstance(flaw.error, DamagedError) and flaw.cause not in _NOTHING_THERE:
                raise flaw.error
            passed_over[path] = flaw
        first = passed_over[candidates[0]]
        detail = f"none of its checkpoints is whole and sound ({candidates[0].name} {_brief(first, candidates[0])})"
        remedy = "Restore one, or move them away to start afresh; `ckpttool validate` says what is wrong with each"
        if stripped := [path.name for path, flaw in passed_over.items() if flaw is _STRIPPED]:
            detail = f"none of its checkpoints is sound and has optimizer state ({stripped[0]} has only weights)"
            remedy = "Restore one, or go on without the optimizer's state by resume(strict=False)"
        raise DamagedError(self.path, "no_checkpoint", detail, remedy) from first.error

    def _flaw_of(self, path: Path, save: Entry | None) -> Flaw | None:
        if layout.FOLDER.fullmatch(path.name) and layout.STATE_FILE not in list_folder(path).files:
            error = missing_file(path / layout.STATE_FILE, "resuming")
            return Flaw(error.cause, error.detail, error)
        return self._soundness.read(save or Entry(path=path, run=self.path))

    def witness(self, path: Path) -> None:
        """This training wrote the save, or resumed from it. That is better evidence than its contents could give."""
        self._witnessed.add(path)

    def clear_leftovers(self) -> list[Note]:
        """What a killed save or rotation left. Done before writing, as it takes room."""
        listing = list_folder(self.path)
        if any(map(removal.is_leftover, listing.folders + listing.files)):
            with locked(self.path):
                removal.finish_removals(self.path)
        return self.undo_killed_saves()

    def undo_killed_saves(self) -> list[Note]:
        """On a mount that cannot rename folders, such a save has its name already, and would pass for a damaged one."""
        return store_of(self.path).recover(self.path)

    def supersede(self, paths: Sequence[Path]) -> None:
        """Give them oldest first: a kill part of the way then leaves the newest checkpoint as it was."""
        if paths:
            with locked(self.path):
                for path in filter(os.path.lexists, paths):
                    removal.remove(self.path, [path], self.path / layout.SUPERSEDED)

    def rotate(self, policy: Policy, objectives: Sequence[Objective], *, afresh: bool = False) -> list[Note]:
        """Delete as `prune` does, reading what stays in place of what goes. Returns its warnings.

        Unless `afresh`, a checkpoint that an earlier rotation read is not read again while its files are unchanged.
        """
        run = self.run()
        unchanged = set() if afresh else {entry.stamps for entry in run.entries}
        for cache in (self._soundness.verdicts, self._sampler.taken):
            for stamps in cache.keys() - unchanged:
                del cache[stamps]
        self._witnessed &= {entry.path for entry in run.entries}
        trainings = trainings_of(run, self._sampler, self._witnessed)
        links = links_into([self.path], links_around(self.path))[self.path]
        case = Case(
            run=run, trainings=trainings.of_save, policy=policy, objectives=objectives, now=time.time(), links=links
        )
        case, decision = verified(case, self._soundness)
        plan = PrunePlan(
            self.path, tuple(steps_of(case, decision)), relied_on=tuple(decision.relied_on), resources=self._resources
        )
        plan.apply()
        left = [f"{doubt.path / doubt.entries[0].name} is not rotated: {doubt.reason}" for doubt in trainings.doubts]
        return [*decision.warnings, *(Note("not_rotated", text) for text in left), *self._not_stripped(plan)]

    def _not_stripped(self, plan: PrunePlan) -> list[Note]:
        """Said once for each cause, as every later save would repeat it."""
        refusals = (each.not_stripped for each in plan.keep if each.not_stripped is not None)
        new = {each.cause: each for each in refusals if each.cause not in self._said}
        self._said |= new.keys()
        return [Note("not_stripped", f"{each.path} keeps its optimizer state: {each.why}") for each in new.values()]


def _brief(flaw: Flaw, checkpoint: Path) -> str:
    if flaw is _STRIPPED:
        return flaw.detail
    if flaw.error is None:
        return f"is not sound: {flaw.detail}"
    file = "" if flaw.error.path in (None, checkpoint) else f"{Path(flaw.error.path or '').name}: "
    return f"is not whole: {file}{flaw.detail}"
