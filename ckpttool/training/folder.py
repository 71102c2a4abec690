"""The `step_N` folders of a run: choosing one to resume from, setting some aside, and rotating them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckpttool.adapters.draft import missing_file
from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.compute.checksums import Ledger
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.resources import Resources
from ckpttool.model.run import Run
from ckpttool.ops.listing import find_runs
from ckpttool.ops.prune.plan import Deletion, Kept, PrunePlan
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.verify import Readings, Soundness
from ckpttool.runs.ranking import Objective
from ckpttool.storage import removal, staging
from ckpttool.storage.files import list_folder, os_errors
from ckpttool.storage.locking import locked


class RunFolder:
    def __init__(self, path: Path, resources: Resources) -> None:
        self.path, self._resources = path, resources
        self._readings: Readings = {}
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

    def listed(self) -> Run:
        """As `ls` sees it, without the runs in its subfolders."""
        runs = find_runs(self.path, (), None, self._resources).runs
        return next((each for each in runs if each.path == self.path), Run(self.path, ()))

    def run(self) -> Run:
        """With only what a Checkpointer wrote: nothing else is ours to delete."""
        run = self.listed()
        ours = (each for each in run.entries if each.format == layout.FORMAT and layout.FOLDER.fullmatch(each.name))
        return replace(run, entries=tuple(ours), recorded_best={})  # Today's `best=` decides.

    def first_whole(self, candidates: Sequence[Path]) -> tuple[Path, list[str]]:
        """The first that is good in every byte, and a note on each one before it."""
        notes: list[str] = []
        errors = []
        for path in candidates:
            try:
                self._require_whole(path)
                return path, notes
            except CheckpointError as error:
                # One that merely cannot be read here may be the best there is, and must not be left behind.
                if not isinstance(error, DamagedError) and error.cause not in ("not_a_checkpoint", "not_found"):
                    raise
                errors.append(error)
                notes.append(f"passed over {path}, which is not whole: {_brief(error, path)}")
        detail = f"none of its checkpoints is whole ({candidates[0].name}: {_brief(errors[0], candidates[0])})"
        remedy = "Restore one, or move them away to start afresh; `ckpttool validate` says what is wrong with each"
        raise DamagedError(self.path, "no_checkpoint", detail, remedy) from errors[0]

    def _require_whole(self, path: Path) -> None:
        folder = Probe(path, self._resources.max_memory)
        if layout.FOLDER.fullmatch(path.name) and layout.STATE_FILE not in folder.files:
            raise missing_file(path / layout.STATE_FILE, "resuming")
        checkpoint = read_checkpoint(folder)
        checkpoint.require_whole()
        for error in Ledger().mismatches(checkpoint.tensors, self._resources, checkpoint.checksummed):
            raise error

    def clear_leftovers(self) -> list[str]:
        """What a killed save or rotation left. Done before writing, as it takes room."""
        listing = list_folder(self.path)
        if any(map(removal.is_leftover, listing.folders + listing.files)):
            with locked(self.path):
                removal.finish_removals(self.path)
        return staging.recover(self.path)

    def supersede(self, paths: Sequence[Path]) -> None:
        """Give them oldest first: a kill part of the way then leaves the newest checkpoint as it was."""
        if paths:
            with locked(self.path):
                for path in paths:
                    removal.remove(self.path, [path], self.path / layout.SUPERSEDED)

    def rotate(self, policy: Policy, objectives: Sequence[Objective], *, afresh: bool = False) -> list[str]:
        """Delete as `prune` does, reading what stays until one is found good. Returns its warnings.

        Unless `afresh`, a checkpoint that an earlier rotation read is not read again while its files are unchanged.
        """
        run = self.run()
        unchanged = set() if afresh else {entry.stamps for entry in run.entries}
        self._readings = {stamps: each for stamps, each in self._readings.items() if stamps in unchanged}
        soundness = Soundness(run, policy, objectives, time.time(), self._resources, self._readings)
        decision = soundness.decide(read=True)
        steps = tuple(
            Kept(each, tuple(decision.reasons[each.path]))
            if each.path in decision.reasons
            else Deletion(each, each.files, each.bytes)
            for each in soundness.run.entries
        )
        PrunePlan(self.path, steps, relied_on=tuple(soundness.relied_on)).apply()
        return [*decision.warnings, *soundness.warnings]


def _brief(error: CheckpointError, checkpoint: Path) -> str:
    return error.detail if error.path in (None, checkpoint) else f"{Path(error.path or '').name}: {error.detail}"
