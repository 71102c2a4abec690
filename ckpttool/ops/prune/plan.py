"""`prune`: make a plan, and then carry out exactly that plan."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Entry, Run
from ckpttool.ops.listing import find_runs, notes_of
from ckpttool.ops.prune.policy import Decision, Policy, is_pinned
from ckpttool.ops.prune.verify import Soundness
from ckpttool.runs import ranking
from ckpttool.runs.ranking import Objective
from ckpttool.storage import removal
from ckpttool.storage.files import (
    PathLike,
    as_path,
    files_under,
    forget,
    is_remote,
    lexists,
    os_errors,
    require_answered,
    require_writable,
)
from ckpttool.storage.locking import locked


@dataclass(frozen=True)
class Kept:
    entry: Entry
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Deletion:
    entry: Entry
    files: tuple[Path, ...]  # Without those that a kept checkpoint shares.
    bytes: int  # What deleting them frees: nothing for a file that has a hard link which stays.


@dataclass(frozen=True)
class PrunePlan:
    path: Path
    steps: tuple[Kept | Deletion, ...]  # Every checkpoint, oldest first within each run.
    trash: Path | None = None
    notes: tuple[str, ...] = ()
    applied: bool = False
    relied_on: tuple[Entry, ...] = field(default=(), repr=False)
    unfinished_prunes: tuple[Path, ...] = field(default=(), repr=False)

    @property
    def keep(self) -> list[Kept]:
        return [step for step in self.steps if isinstance(step, Kept)]

    @property
    def delete(self) -> list[Deletion]:
        return [step for step in self.steps if isinstance(step, Deletion)]

    @property
    def bytes(self) -> int:
        return sum(deletion.bytes for deletion in self.delete)

    def to_json(self) -> dict[str, Any]:
        return {
            "keep": [{"path": kept.entry.path, "reasons": kept.reasons} for kept in self.keep],
            "delete": [{"path": each.entry.path, "files": each.files, "bytes": each.bytes} for each in self.delete],
            "bytes": self.bytes,
            "trash": self.trash,
            "applied": self.applied,
            "notes": self.notes,
        }

    def apply(self) -> PrunePlan:
        """Carry out this plan, with no second scan. Nothing is deleted if the checkpoints in it have since changed."""
        folders = {*self.unfinished_prunes, *(deletion.entry.run for deletion in self.delete)}
        with ExitStack() as locks:
            for folder in sorted({folder.resolve() for folder in folders}):  # One order, so that two cannot deadlock.
                locks.enter_context(locked(folder))
            for folder in folders:
                removal.finish_removals(folder)
            self._require_unchanged()
            if self.trash is not None and self.delete:
                _open_trash(self.trash, self.path)
            for deletion in self.delete:
                entry = deletion.entry
                if is_remote(entry.run):
                    self._require_kept()
                    _remove_from_store(deletion)
                    continue
                _require_same(entry)  # Once more, as deleting the ones before may have taken long.
                trash = self.trash and self.trash / entry.run.relative_to(self.path)
                removal.remove(entry.run, (entry.path,) if entry.is_folder else deletion.files, trash)
        return replace(self, applied=True)

    def _require_unchanged(self) -> None:
        if not self.delete:
            return
        self._require_kept()
        for deletion in self.delete:
            _require_same(deletion.entry)

    def _require_kept(self) -> None:
        forget(self.path)
        for kept in self.keep:
            if kept.entry.status == "complete" and not lexists(kept.entry.path):
                raise _changed(kept.entry, "was to stay, but has been deleted")
        for entry in self.relied_on:
            if _stamps_now(entry) != _stamps_then(entry):
                raise _changed(entry, "was to stay as the good copy, but has changed")


def _remove_from_store(deletion: Deletion) -> None:
    from ckpttool.adapters.registry import markers_first
    from ckpttool.storage.remote.deletion import remove_remote

    entry = deletion.entry
    whole, files = (entry.path, markers_first(deletion.files)) if entry.is_folder else (None, list(deletion.files))
    remove_remote(entry.run, whole, files, _stamps_then(entry))


def _stamps_then(entry: Entry) -> set[tuple[Path, int, int]]:
    return {(each.path, each.size, each.modified_ns) for each in entry.stamps}


def _stamps_now(entry: Entry) -> set[tuple[Path, int, int]]:
    is_real_folder = entry.is_folder and entry.path.is_dir() and not entry.path.is_symlink()
    stamps = map(removal.stamp, files_under(entry.path) if is_real_folder else entry.files)
    return {(each.path, each.size, each.modified_ns) for each in stamps if each is not None}


def _require_same(entry: Entry) -> None:
    """Files that are gone are no obstacle: the training job, or another prune, got there first."""
    if not _stamps_now(entry) <= _stamps_then(entry):
        raise _changed(entry, "was to go, but has been written to")


def _changed(entry: Entry, what: str) -> CheckpointError:
    return RefusedError(entry.path, "run_changed", f"it {what} since the plan was made", "Run prune again")


def prune(
    run: PathLike,
    policy: Policy,
    *,
    apply: bool = False,
    recursive: bool = False,
    quick: bool = False,
    trash: PathLike | None = None,
    patterns: Sequence[str] = (),
    metrics_file: PathLike | None = None,
    resources: Resources = DEFAULT_RESOURCES,
) -> PrunePlan:
    """Plan which checkpoints go. Nothing is deleted until `apply=True` or the plan's own `apply()`.

    Unless `quick`, what stays is read in full, newest first, until one has good checksums and no NaN weights.
    `recursive` allows several runs, each pruned by itself. `trash` is a folder to move checkpoints to instead.
    """
    require_writable(root := as_path(run))
    if trash is not None and (is_remote(root) or is_remote(as_path(trash))):
        detail = "--trash moves by renaming, which a store cannot do"
        raise RefusedError(as_path(trash), "bad_trash", detail, "Leave it out; a bucket's versioning allows an undo")
    found = find_runs(run, patterns, metrics_file, resources)
    if not recursive:
        found.only_run("Give the folder of one of them, or --recursive to prune each by itself")
    runs = found.main_runs
    notes, now = notes_of(runs, found.notes), time.time()
    for glob in policy.pin:
        if runs and not any(is_pinned(entry, glob) for each in runs for entry in each.entries):
            notes.append(f"--pin {glob} matches no checkpoint")
    steps: list[Kept | Deletion] = []
    relied_on: list[Entry] = []
    for each in runs:
        objectives = _objectives(found.path, each, runs, policy)
        soundness = Soundness(each, policy, objectives, now, resources)
        decision = soundness.decide(read=not quick)
        steps += _steps(soundness.run, decision)
        relied_on += soundness.relied_on
        notes += [*(o.note for o in objectives if o.note), *decision.warnings, *soundness.warnings]
    require_answered(found.path)
    if found.unfinished_prunes:
        notes.append("an earlier prune was interrupted; applying this one finishes it")
    if is_remote(root) and any(isinstance(step, Deletion) for step in steps):
        notes.append("a store has no lock, so run one prune at a time; a bucket that keeps versions frees no space")
    destination = None if trash is None else _checked_trash(as_path(trash), found.path, runs)
    unique_notes = tuple(dict.fromkeys(notes))
    plan = PrunePlan(
        found.path,
        _with_bytes_freed(steps),
        destination,
        unique_notes,
        False,
        tuple(relied_on),
        found.unfinished_prunes,
    )
    return plan.apply() if apply else plan


def _objectives(path: Path, run: Run, runs: Sequence[Run], policy: Policy) -> list[Objective]:
    """A metric is spelt against all the runs, so that one which has not been evaluated yet does not stop the rest."""
    objectives = []
    metrics: Sequence[str | None] = policy.metrics or (None,)
    for metric in metrics if policy.keep_best else ():
        scope = [run] if metric is None and ranking.scored_metrics([run]) else runs
        objective = ranking.choose_objective(path, scope, metric, policy.mode)
        is_scored = objective is not None and objective.metric in ranking.scored_metrics([run])
        if objective is None or (policy.drop_unscored and not is_scored):
            detail = (
                f"--keep-best has nothing to rank by: no checkpoint has {objective.metric if objective else 'a score'}"
            )
            raise RefusedError(run.path, "no_scores", detail, "Give scores with --metrics-file, or use another rule")
        objectives.append(objective)
    return objectives


def _steps(run: Run, decision: Decision) -> list[Kept | Deletion]:
    shared = {file for entry in run.entries if entry.path in decision.reasons for file in entry.files}
    steps: list[Kept | Deletion] = []
    for entry in run.entries:
        reasons = tuple(dict.fromkeys(decision.reasons.get(entry.path, ())))
        if not reasons and (entry.path in shared or (entry.is_folder and not shared.isdisjoint(entry.files))):
            reasons = ("a checkpoint that stays uses its files",)
        files = tuple(file for file in entry.files if file not in shared)
        steps.append(Kept(entry, reasons) if reasons else Deletion(entry, files, 0))
    return steps


def _with_bytes_freed(steps: Sequence[Kept | Deletion]) -> tuple[Kept | Deletion, ...]:
    """A file's bytes are freed with the last of its hard links, and only if all of them go."""
    unlinked: Counter[tuple[int, int]] = Counter()
    seen: set[Path] = set()
    counted: list[Kept | Deletion] = []
    for step in steps:
        if isinstance(step, Deletion):
            freed, going = 0, set(step.files) - seen
            for each in (each for each in step.entry.stamps if each.path in going):
                unlinked[each.inode] += 1
                freed += each.size if each.links <= unlinked[each.inode] else 0
            seen |= going
            step = replace(step, bytes=freed)
        counted.append(step)
    return tuple(counted)


def _checked_trash(trash: Path, root: Path, runs: Sequence[Run]) -> Path:
    real = trash.resolve()
    for run in runs:
        in_checkpoint = any(entry.is_folder and real.is_relative_to(entry.path.resolve()) for entry in run.entries)
        if in_checkpoint or (run.path.resolve().is_relative_to(real) and real.is_relative_to(root.resolve())):
            detail = f"the trash is part of the run {run.path}"
            raise RefusedError(trash, "bad_trash", detail, "Give a folder of its own")
    if trash.exists() and not trash.is_dir():
        raise RefusedError(trash, "bad_trash", "the trash is not a folder", "Give a folder")
    return trash


def _open_trash(trash: Path, root: Path) -> None:
    with os_errors(trash):
        trash.mkdir(parents=True, exist_ok=True)
        if trash.resolve().is_relative_to(root.resolve()):  # Else the next prune would take it for a run.
            (trash / removal.TRASH_MARK).touch()
