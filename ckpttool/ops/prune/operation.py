"""`prune`: from a folder and a policy to a plan. The rule for what may be deleted at all is in runs/evidence.py."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ckpttool.adapters.probe import sharing_folders
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Doubt, Entry, Run
from ckpttool.model.stripped import cannot_strip
from ckpttool.ops.listing import find_runs, notes_of
from ckpttool.ops.prune import objectives
from ckpttool.ops.prune.decision import Case, Decision, decide
from ckpttool.ops.prune.links import links_around, links_into
from ckpttool.ops.prune.plan import Deletion, Kept, PrunePlan, StripPlanner, steps_of, with_bytes_freed
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.protection import is_pinned
from ckpttool.ops.prune.strip import Strip, has_empty_optimizer, plan_strip
from ckpttool.ops.prune.verify import verified
from ckpttool.ops.soundness import Soundness
from ckpttool.runs.ranking import Objective
from ckpttool.runs.samples import Sampler
from ckpttool.runs.survey import Need, Survey
from ckpttool.runs.trainings import trainings_of
from ckpttool.storage.files import PathLike, as_path, require_writable
from ckpttool.storage.local import replacing
from ckpttool.storage.outages import stops_at_outage
from ckpttool.storage.store import store_of


@stops_at_outage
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
    """Plan which checkpoints go or are stripped. Nothing changes until `apply=True` or the plan's own `apply()`.

    The rules apply to each training by itself, and a series that may not be one is left in `skipped`. Unless `quick`,
    what stays in place of a deleted save is read in full. `recursive` allows several runs. `trash` is a folder to move
    checkpoints to instead.
    """
    require_writable(root := as_path(run))
    if trash is not None and not (store_of(root).can_rename and store_of(as_path(trash)).can_rename):
        detail = "--trash cannot be used on remote storage, which cannot rename files"
        raise RefusedError(
            as_path(trash),
            "bad_trash",
            detail,
            "Leave it out. To be able to undo a prune, turn on the bucket's versioning",
        )
    sampler = Sampler(resources.max_memory)
    need: Need = "scores" if policy.keep_best else "records"
    found = find_runs(run, patterns, metrics_file, resources, need=need, on_read=sampler.see)
    if not recursive:
        found.only_run("Give the folder of one of them, or --recursive to prune each by itself")
    trash_path = None if trash is None else _checked_trash(as_path(trash), found.path, found.main_runs)

    obstacle_in = cache(replacing.mount_obstacle)

    def strip_of(save: Entry) -> Strip | None:
        strip = plan_strip(save, trash_path and trash_path / save.run.relative_to(found.path), resources.max_memory)
        if strip and (obstacle := obstacle_in(save.run)):
            raise cannot_strip(save.path, "on_a_mount", f"this file system cannot {obstacle}, which stripping needs")
        return strip

    with sharing_folders():
        planner = Planner(found, resources, sampler, strip_of, None if quick else Soundness(resources))
        plan = replace(planner.plan(policy, recursive=recursive), trash=trash_path)
    return plan.apply() if apply else plan


class Planner:
    """Makes plans for one survey. What does not depend on the policy is read once."""

    def __init__(
        self, found: Survey, resources: Resources, sampler: Sampler, strip_of: StripPlanner, soundness: Soundness | None
    ):
        self._found, self._resources, self._strip_of, self._soundness = found, resources, strip_of, soundness
        self._links = links_into([run.path for run in found.main_runs], links_around(found.path))
        self._trainings = {run.path: trainings_of(run, replace(sampler, taken={})) for run in found.main_runs}
        self._empty: dict[Path, bool] = {}
        self._doubted = frozenset(entry.path for doubt in found.doubts for entry in doubt.entries)

    def plan(self, policy: Policy, *, recursive: bool) -> PrunePlan:
        found, runs = self._found, self._found.main_runs
        ranked_by = (
            objectives.of_a_tree(found.path, runs, policy)
            if recursive
            else {run.path: objectives.of_one_run(run, policy) for run in runs}
        )
        parts = [self._of_run(run, policy, ranked_by[run.path]) for run in runs]
        steps = [step for part in parts for step in part.steps]
        notes = notes_of(runs, (*found.notes, *found.doubt_notes))
        notes += [*(note for part in parts for note in part.notes), *_general_notes(found, policy, steps)]
        return PrunePlan(
            found.path,
            with_bytes_freed(steps),
            notes=tuple(dict.fromkeys(notes)),
            relied_on=tuple(entry for part in parts for entry in part.relied_on),
            unfinished_prunes=found.unfinished_prunes,
            skipped=(*found.doubts, *(doubt for part in parts for doubt in part.skipped)),
            resources=self._resources,
        )

    def _of_run(self, run: Run, policy: Policy, ranked_by: Sequence[Objective] | RefusedError) -> PrunePlan:
        if isinstance(ranked_by, RefusedError):
            return _left_alone(run, ranked_by)
        trainings = self._trainings[run.path]
        case = Case(
            run=run,
            trainings=trainings.of_save,
            policy=policy,
            objectives=ranked_by,
            now=time.time(),
            links=self._links[run.path],
            doubted=self._doubted,
        )
        case, decision = (case, decide(case)) if self._soundness is None else verified(case, self._soundness)
        steps = tuple(steps_of(case, decision, self._sparing_the_last_state(decision)))
        doubts = (doubt for doubt in trainings.doubts if doubt.entries[0].path not in self._doubted)
        unstripped = (step.not_stripped for step in steps if isinstance(step, Kept) and step.not_stripped)
        notes = (*(each.note for each in ranked_by if each.note), *trainings.warnings, *decision.warnings)
        return PrunePlan(
            run.path, steps, notes=notes, relied_on=tuple(decision.relied_on), skipped=(*doubts, *unstripped)
        )

    def _sparing_the_last_state(self, decision: Decision) -> StripPlanner:
        def strip_of(save: Entry) -> Strip | None:
            strip, newest = self._strip_of(save), decision.optimizers.losing[save.path]
            if strip and newest and all(map(self._is_empty, newest)):
                detail = f"the optimizer of {newest[0].name}, which was to be resumed from, has no state"
                raise cannot_strip(save.path, "newest_is_empty", detail)
            return strip

        return strip_of

    def _is_empty(self, save: Entry) -> bool:
        if save.path not in self._empty:
            self._empty[save.path] = has_empty_optimizer(save, self._resources.max_memory)
        return self._empty[save.path]


def _left_alone(run: Run, why: RefusedError) -> PrunePlan:
    """One run whose best cannot be told does not stop the rest of a tree."""
    steps = tuple(Kept(entry, ("its run's best checkpoint is not known",)) for entry in run.entries)
    doubt = Doubt(run.path, "", run.entries, why.cause, f"{why.detail}. {why.remedy}")
    has_a_series = any(entry.kind == "numbered" for entry in run.entries)  # Else nothing could have gone anyway.
    return PrunePlan(run.path, steps, skipped=(doubt,) * has_a_series)


def _general_notes(found: Survey, policy: Policy, steps: Sequence[Kept | Deletion]) -> Iterator[Note]:
    for glob in policy.pin:
        if steps and not any(is_pinned(step.entry, glob) for step in steps):
            yield Note("pin_unmatched", f"--pin {glob} matches no checkpoint")
    if found.unfinished_prunes:
        yield Note("prune_interrupted", "an earlier prune was interrupted; applying this one finishes it")
    if not store_of(found.path).can_lock and any(isinstance(step, Deletion) for step in steps):
        text = "remote storage has no lock, so run one prune at a time; if the bucket keeps versions, no space is freed"
        yield Note("no_lock", text)


def _checked_trash(trash: Path, root: Path, runs: Sequence[Run]) -> Path:
    real = trash.resolve()
    for run in runs:
        in_checkpoint = any(real.is_relative_to(each.resolve()) for entry in run.entries for each in entry.folders)
        if in_checkpoint or (run.path.resolve().is_relative_to(real) and real.is_relative_to(root.resolve())):
            detail = f"the trash is part of the run {run.path}"
            raise RefusedError(trash, "bad_trash", detail, "Give --trash a folder that holds no checkpoints")
    if trash.exists() and not trash.is_dir():
        raise RefusedError(trash, "bad_trash", "the trash is not a folder", "Give a folder")
    return trash
