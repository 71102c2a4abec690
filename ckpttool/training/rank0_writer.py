"""Rank 0's part of saving: every change to the run's folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.run import Entry
from ckpttool.runs.ranking import ranked
from ckpttool.training.background import Writes
from ckpttool.training.folder import RunFolder
from ckpttool.training.rules import Rules
from ckpttool.training.warn import warn


class Rank0Writer:
    """Decides whether a step may be saved, makes room for it, and rotates after it. It knows nothing of ranks."""

    def __init__(self, folder: RunFolder, rules: Rules, writes: Writes) -> None:
        self._folder, self._rules, self._writes = folder, rules, writes
        self._abandoned: list[Path] = []
        self._records: dict[str, float] | None = None  # The best values on disk, once they are needed.

    def abandon(self, later: Sequence[Path]) -> None:
        """What `resume` went back past. The next save sets it aside."""
        self._abandoned, self._records = list(later), None

    def improves(self, metrics: Mapping[str, float]) -> bool:
        if (records := self._records) is None:
            self._writes.wait()
            entries = [entry for entry in self._complete() if entry.path not in self._abandoned]
            winners = {each.metric: ranked(entries, each) for each in self._rules.objectives}
            self._records = records = {name: found[0].metrics[name] for name, found in winners.items() if found}
        return bool(self._rules.improvements(metrics, records))

    def expect(self, metrics: Mapping[str, float]) -> None:
        """The save that is about to be written is the one to beat from now on."""
        if self._records is not None:
            self._records |= self._rules.improvements(metrics, self._records)

    def require_free(self, step: int) -> None:
        if self._in_the_way_of(step):
            warn(self._folder.clear_leftovers())  # On a mount, a killed save leaves its folder.
        for existing, path in self._in_the_way_of(step)[-1:]:
            detail = f"step {step} cannot be saved, as the run already has step {existing}"
            remedy = "Call resume() first, go back past it with resume(source=...), or train in another folder"
            raise RefusedError(path, "step_exists", detail, remedy)
        if (taken := self._folder.path / f"step_{step}").is_file():
            raise RefusedError(taken, "step_exists", f"step {step} cannot be saved, as a file has its name", "Move it")

    def write(self, step: int, write_files: Callable[[Path], None]) -> list[Note]:
        """It runs in the background."""
        path, policy = self._folder.path / f"step_{step}", self._rules.policy
        try:
            notes = self._folder.clear_leftovers()
            self._folder.supersede(self._abandoned)
            self._abandoned = []
            write_files(path)
            self._folder.witness(path)
            return notes if policy is None else notes + self._folder.rotate(policy, self._rules.objectives)
        except BaseException:
            self._records = None  # A failed save must not stand as the one to beat.
            raise

    def finish(self) -> None:
        """Delete what `on_finish` does not keep."""
        rules = self._rules
        if rules.on_finish == "best":
            whole = self._complete()
            if unranked := [each.metric for each in rules.objectives if whole and not ranked(whole, each)]:
                text = f"no checkpoint in {self._folder.path} has a score for {unranked[0]}, so all of them stay"
                warn([Note("no_scores", text)])
                return
        if rules.on_finish != "keep":
            warn(self._folder.rotate(rules.final_policy, rules.objectives, afresh=True))

    def _in_the_way_of(self, step: int) -> list[tuple[int, Path]]:
        return [(each, path) for each, path in self._folder.steps() if each >= step and path not in self._abandoned]

    def _complete(self) -> list[Entry]:
        return [entry for entry in self._folder.run().entries if entry.status == "complete"]
