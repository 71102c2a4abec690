"""Rank 0's part of saving: one write at a time, each followed by a rotation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ckpttool.model.errors import RefusedError
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry
from ckpttool.runs.ranking import ranked
from ckpttool.training import saving
from ckpttool.training.background import Job
from ckpttool.training.folder import RunFolder
from ckpttool.training.parts import State
from ckpttool.training.rules import Rules
from ckpttool.training.snapshot import Snapshot
from ckpttool.training.warn import warn


class Keeper:
    """Makes every change to the run's folder. It knows nothing of ranks."""

    def __init__(
        self, folder: RunFolder, rules: Rules, config: Mapping[str, Any], resources: Resources, *, background: bool
    ) -> None:
        self._folder, self._rules, self._config, self._resources = folder, rules, config, resources
        self._background = background
        self._job: Job[list[str]] | None = None
        self._snapshot: Snapshot | None = None
        self._abandoned: list[Path] = []
        self._records: dict[str, float] | None = None  # The best values on disk, once they are needed.

    def abandon(self, later: Sequence[Path]) -> None:
        """What `resume` went back past. The next save sets it aside."""
        self._abandoned, self._records = list(later), None

    def improves(self, metrics: Mapping[str, float]) -> bool:
        if self._records is None:
            self.wait()
            entries = [entry for entry in self._complete() if entry.path not in self._abandoned]
            winners = {each.metric: ranked(entries, each) for each in self._rules.objectives}
            self._records = {metric: found[0].metrics[metric] for metric, found in winners.items() if found}
        return bool(self._rules.improvements(metrics, self._records))

    def capture(self, step: int, state: State, dicts: Mapping[str, Any]) -> saving.Contents:
        """Waits for the save before, whose memory the snapshot takes over."""
        self.wait()
        for existing, path in reversed(self._folder.steps()):
            if existing >= step and path not in self._abandoned:
                detail = f"step {step} cannot be saved, as the run already has step {existing}"
                remedy = "Call resume() first, go back past it with resume(source=...), or train in another folder"
                raise RefusedError(path, "step_exists", detail, remedy)
        if (taken := self._folder.path / f"step_{step}").is_file():
            raise RefusedError(taken, "step_exists", f"step {step} cannot be saved, as a file has its name", "Move it")
        self._snapshot = Snapshot(copy=self._background, previous=self._snapshot)
        return saving.capture(state, dicts, self._snapshot)

    def write(
        self, step: int, metrics: Mapping[str, float], contents: saving.Contents, more: Mapping[str, Any]
    ) -> None:
        """`more` has the rest of the state file's entries."""
        tree = {"step": step, "metrics": metrics, "best": self._rules.best, **contents.state, **more}
        write = partial(self._write, self._folder.path / f"step_{step}", contents.weights, tree)
        if self._records is not None:
            self._records |= self._rules.improvements(metrics, self._records)
        if self._background:
            self._job = Job(write)
        else:
            self._conclude(write)

    def poll(self) -> None:
        """Raise the failure of a save that has ended."""
        if self._job is not None and self._job.is_done:
            self.wait()

    def wait(self) -> None:
        if self._job is not None:
            self._job.join()  # Interrupted here, the job is still there to be waited for.
            job, self._job = self._job, None
            self._conclude(job.result)

    def finish(self) -> None:
        """Delete what `on_finish` does not keep."""
        rules = self._rules
        if rules.on_finish == "best":
            whole = self._complete()
            if unranked := [each.metric for each in rules.objectives if whole and not ranked(whole, each)]:
                warn([f"no checkpoint in {self._folder.path} has a score for {unranked[0]}, so all of them stay"])
                return
        if rules.on_finish != "keep":
            warn(self._folder.rotate(rules.final_policy, rules.objectives, afresh=True))

    def free_snapshot(self) -> None:
        self._snapshot = None

    def _complete(self) -> list[Entry]:
        return [entry for entry in self._folder.run().entries if entry.status == "complete"]

    def _write(self, path: Path, weights: Mapping[str, Any], tree: Mapping[str, Any]) -> list[str]:
        notes = self._folder.clear_leftovers()
        self._folder.supersede(self._abandoned)
        self._abandoned = []
        saving.write(path, weights, tree, self._config, self._resources)
        self._folder.witness(path)
        policy = self._rules.policy
        return notes if policy is None else notes + self._folder.rotate(policy, self._rules.objectives)

    def _conclude(self, outcome: Callable[[], list[str]]) -> None:
        records, self._records = self._records, None  # A failed save must not stand as the one to beat.
        notes = outcome()
        self._records = records
        warn(notes)
