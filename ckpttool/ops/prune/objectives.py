"""What `--keep-best` ranks each run by."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.run import Run
from ckpttool.ops.prune.policy import Policy
from ckpttool.runs import ranking
from ckpttool.runs.ranking import Objective


def of_one_run(run: Run, policy: Policy) -> list[Objective]:
    metrics: Sequence[str | None] = policy.metrics or (None,)
    return [_objective(run, metric, policy) for metric in metrics] if policy.keep_best else []


def _objective(run: Run, metric: str | None, policy: Policy) -> Objective:
    objective = ranking.choose_objective(run.path, [run], metric, policy.mode)
    if objective is None or (policy.drop_unscored and objective.metric not in ranking.scored_metrics([run])):
        raise _no_scores(run, objective.metric if objective else "a score")
    return objective


def _no_scores(run: Run, what: str) -> RefusedError:
    detail = f"--keep-best has nothing to rank by: no checkpoint has {what}"
    return RefusedError(run.path, "no_scores", detail, "Give scores with --metrics-file, or use another rule")


def of_a_tree(path: Path, runs: Sequence[Run], policy: Policy) -> dict[Path, list[Objective] | RefusedError]:
    """By run, or why its best cannot be told.

    Where every scored run has all of the metrics given, each counts. Otherwise they are names for one thing, and a run
    takes the first that it has.
    """
    held = {run.path: [metric for metric in policy.metrics if _has(run, metric)] for run in runs}
    if policy.metrics and not any(held.values()):  # A misspelling is an error, and no reason to skip every run.
        ranking.known_metric(path, runs, ranking.split_metric(policy.metrics[0])[0])
    each_counts = all(len(metrics) in (0, len(policy.metrics)) for metrics in held.values())
    found: dict[Path, list[Objective] | RefusedError] = {}
    for run in runs:
        try:
            found[run.path] = _of_a_run_among_others(run, held[run.path][: None if each_counts else 1], policy)
        except RefusedError as error:
            found[run.path] = error
    return found


def _of_a_run_among_others(run: Run, metrics: Sequence[str], policy: Policy) -> list[Objective]:
    if not policy.metrics:
        return of_one_run(run, policy)
    if not metrics:
        raise _no_scores(run, " or ".join(ranking.split_metric(each)[0] for each in policy.metrics))
    return [_objective(run, metric, policy) for metric in metrics]


def _has(run: Run, metric: str) -> bool:
    with suppress(RefusedError):
        return ranking.known_metric(run.path, [run], ranking.split_metric(metric)[0]) in ranking.scored_metrics([run])
    return False
