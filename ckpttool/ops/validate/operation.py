"""From the paths given to the checks of every checkpoint under them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ckpttool.compute.selection import DEFAULT_SELECTION, Selection
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, RefusedError, UnreadableError, usage
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.ops.opening import load_checkpoint, load_target, locate
from ckpttool.ops.validate.given_config import read_given_config
from ckpttool.ops.validate.other_files import Covered, check_the_rest
from ckpttool.ops.validate.plan import Plan
from ckpttool.ops.validate.results import NOT_APPLICABLE, Check, Outcomes, RunHealth, Validation, is_outage
from ckpttool.ops.validate.whole_run import Outcome, checks_and_notes, validate_run
from ckpttool.storage.files import PathLike, as_path
from ckpttool.storage.outages import stops_at_outage

Input = TypeVar("Input")
Target = PathLike | Checkpoint


@stops_at_outage
def validate(
    paths: Target | Iterable[Target] = ".",
    *,
    config: Target | Mapping[str, Any] | None = None,
    require: Sequence[str] = (),
    against: Target | None = None,
    model: str | Callable[[], Any] | None = None,
    base: Target | None = None,
    merge_lora: bool = False,
    resumable: bool = False,
    fingerprint: str | None = None,
    weights_only: bool = False,
    quick: bool = False,
    strict: bool = False,
    allow_nonfinite: Sequence[str] = (),
    selection: Selection = DEFAULT_SELECTION,
    resources: Resources = DEFAULT_RESOURCES,
) -> Validation:
    """Check checkpoints and run folders. The result is true if nothing failed.

    Damage is a failed check, as is a check that was asked for and could not run. `CheckpointError` is raised only
    for a mistake in the call, such as a path that does not exist. `model` is a function that builds a torch module,
    or its name as "module:function". A LoRA adapter is checked as merged into `base`, or with `merge_lora` into the
    base that it names.
    """
    targets = [paths] if isinstance(paths, (str, os.PathLike, Checkpoint)) else list(paths)
    if not targets:
        raise usage("no path was given", "Give at least one checkpoint or run folder")
    if require and config is None:
        raise usage("--require needs a config to compare with", "Add --config FILE")
    if fingerprint is not None and not fingerprint.strip():
        raise usage("the fingerprint is an empty string", "Check that the variable is set")
    from ckpttool.ops.validate.user_model import build_model

    plan = Plan(
        config=_prepared(config, lambda source: read_given_config(source, resources)),
        require=_several(require),
        against=_prepared(against, partial(_opened, resources=resources)),
        base=_prepared(base, partial(_opened, resources=resources)),
        merge_lora=merge_lora,
        model=_prepared(model, build_model),
        resumable=resumable,
        fingerprint=fingerprint,
        weights_only=weights_only,
        quick=quick,
        allow_nonfinite=_several(allow_nonfinite),
        selection=selection,
        resources=resources,
    )
    given = {each.path if isinstance(each, Checkpoint) else as_path(each) for each in targets}
    outcomes = [outcome for target in targets for outcome in _validate_target(target, plan, given)]
    checks = [_strictly(each) if strict else each for each in outcomes if isinstance(each, Check)]
    notes = tuple(each for each in outcomes if isinstance(each, Note))
    return Validation(tuple(checks), notes, tuple(each for each in outcomes if isinstance(each, RunHealth)))


def _opened(target: Target, resources: Resources) -> Checkpoint:
    return target if isinstance(target, Checkpoint) else load_checkpoint(target, resources)


def _several(texts: Sequence[str]) -> Sequence[str]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _prepared(source: Any, read: Callable[[Any], Input]) -> Input | CheckpointError | None:
    try:
        return None if source is None else read(source)
    except CheckpointError as error:
        if _is_mistake(error, source):
            raise
        return error


def _is_mistake(error: CheckpointError, source: Any) -> bool:
    """Whether the fault is in the call or on this machine, and says nothing about any checkpoint."""
    if error.cause in ("not_found", "permission_denied"):
        return (
            error.path is None
            or not isinstance(source, (str, os.PathLike))
            or as_path(source) not in error.path.parents
        )
    if error.cause == "missing_dependency":  # A store's package is needed to read at all; torch only for one check.
        return isinstance(error, UnreadableError)
    return error.cause in ("usage", "plugin_failed") or is_outage(error)


def _strictly(check: Check) -> Check:
    if check.status != "skipped" or check.cause == NOT_APPLICABLE:
        return check
    return replace(check, status="fail", message=f"skipped, which --strict does not allow: {check.message}")


def _validate_target(target: Target, plan: Plan, given: set[Path]) -> Iterator[Outcome]:
    """`given` has the path of every target. One that lies under this target is checked in its own turn."""
    if isinstance(target, Checkpoint):
        yield from checks_and_notes(target, plan)
        return
    outcomes = Outcomes(as_path(target), "structure")
    try:
        found = load_target(target, plan.resources)
    except CheckpointError as error:
        if _is_mistake(error, target) or isinstance(error, RefusedError):
            raise
        yield outcomes.error(error)
        return
    if isinstance(found, Checkpoint):
        yield from checks_and_notes(found, plan)
        covered = Covered(set(given))
        covered.add(found)
        if outcomes.path in found.path.parents:  # The folder holds this one checkpoint.
            covered.runs.add(outcomes.path)
            yield from check_the_rest(outcomes.path, covered, plan.resources)
        elif found.path in covered.models:
            yield from check_the_rest(found.path, covered, plan.resources)
        return
    top = locate(target, plan.resources)
    covered = Covered(set(given), runs={top, *(run.path for run in found)})
    results = [outcome for run in found for outcome in validate_run(run, plan, covered)]
    results += check_the_rest(top, covered, plan.resources)
    yield from results
    if not any(isinstance(outcome, Check) for outcome in results):
        what = "finished checkpoint" if any(run.entries for run in found) else "checkpoint"
        yield outcomes.failed("no_checkpoint", f"there is no {what} in this folder")
