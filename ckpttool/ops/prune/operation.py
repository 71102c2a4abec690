"""`prune`: from a folder and a policy to a plan. The rule for what may be deleted at all is in runs/evidence.py."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Entry, Run
from ckpttool.ops.listing import find_runs, notes_of
from ckpttool.ops.prune.decision import Case, decide
from ckpttool.ops.prune.links import links_around, links_into
from ckpttool.ops.prune.plan import Deletion, Kept, PrunePlan, steps_of, with_bytes_freed
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.protection import is_pinned
from ckpttool.ops.prune.verify import verified
from ckpttool.ops.soundness import Soundness
from ckpttool.runs import ranking
from ckpttool.runs.ranking import Objective
from ckpttool.runs.samples import Sampler
from ckpttool.runs.survey import Survey
from ckpttool.runs.trainings import trainings_of
from ckpttool.storage.files import PathLike, as_path, require_writable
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
    """Plan which checkpoints go. Nothing is deleted until `apply=True` or the plan's own `apply()`.

    The rules apply to each training by itself, and a series that may not be one is left in `skipped`. Unless `quick`,
    what stays in place of a deleted save is read in full. `recursive` allows several runs. `trash` is a folder to move
    checkpoints to instead.
    """
    require_writable(root := as_path(run))
    if trash is not None and not (store_of(root).can_rename and store_of(as_path(trash)).can_rename):
        detail = "--trash moves by renaming, which a store cannot do"
        raise RefusedError(as_path(trash), "bad_trash", detail, "Leave it out; a bucket's versioning allows an undo")
    found = find_runs(run, patterns, metrics_file, resources)
    if not recursive:
        found.only_run("Give the folder of one of them, or --recursive to prune each by itself")
    runs, links, now = found.main_runs, links_around(found.path), time.time()
    notes, skipped = notes_of(runs, (*found.notes, *found.doubt_notes)), list(found.doubts)
    doubted = frozenset(entry.path for doubt in found.doubts for entry in doubt.entries)
    steps: list[Kept | Deletion] = []
    relied_on: list[Entry] = []
    for each in runs:
        objectives = _objectives(found.path, each, runs, policy)
        trainings = trainings_of(each, Sampler(resources.max_memory))
        case = Case(
            run=each,
            trainings=trainings.of_save,
            policy=policy,
            objectives=objectives,
            now=now,
            links=links_into(each.path, links),
            doubted=doubted,
        )
        case, decision = (case, decide(case)) if quick else verified(case, Soundness(resources))
        steps += steps_of(case, decision)
        relied_on += decision.relied_on
        skipped += [doubt for doubt in trainings.doubts if doubt.entries[0].path not in doubted]
        notes += [*(o.note for o in objectives if o.note), *trainings.warnings, *decision.warnings]
    plan = PrunePlan(
        found.path,
        with_bytes_freed(steps),
        None if trash is None else _checked_trash(as_path(trash), found.path, runs),
        tuple(dict.fromkeys([*notes, *_general_notes(found, policy, steps)])),
        relied_on=tuple(relied_on),
        unfinished_prunes=found.unfinished_prunes,
        skipped=tuple(skipped),
    )
    return plan.apply() if apply else plan


def _general_notes(found: Survey, policy: Policy, steps: Sequence[Kept | Deletion]) -> Iterator[Note]:
    for glob in policy.pin:
        if steps and not any(is_pinned(step.entry, glob) for step in steps):
            yield Note("pin_unmatched", f"--pin {glob} matches no checkpoint")
    if found.unfinished_prunes:
        yield Note("prune_interrupted", "an earlier prune was interrupted; applying this one finishes it")
    if not store_of(found.path).can_lock and any(isinstance(step, Deletion) for step in steps):
        text = "a store has no lock, so run one prune at a time; a bucket that keeps versions frees no space"
        yield Note("no_lock", text)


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


def _checked_trash(trash: Path, root: Path, runs: Sequence[Run]) -> Path:
    real = trash.resolve()
    for run in runs:
        in_checkpoint = any(real.is_relative_to(each.resolve()) for entry in run.entries for each in entry.folders)
        if in_checkpoint or (run.path.resolve().is_relative_to(real) and real.is_relative_to(root.resolve())):
            detail = f"the trash is part of the run {run.path}"
            raise RefusedError(trash, "bad_trash", detail, "Give a folder of its own")
    if trash.exists() and not trash.is_dir():
        raise RefusedError(trash, "bad_trash", "the trash is not a folder", "Give a folder")
    return trash
