"""Choosing the best checkpoints of some runs, and saying how they were chosen."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.history import Mode
from ckpttool.model.notes import Note
from ckpttool.model.phrases import counter
from ckpttool.model.run import Entry, Run
from ckpttool.runs import ranking
from ckpttool.runs.ranking import Objective


@dataclass(frozen=True)
class Pick:
    entry: Entry
    metric: str | None = None
    mode: Mode | None = None
    value: float | None = None

    @property
    def path(self) -> Path:
        return self.entry.path


Choice = tuple[list[Pick], list[Note]]


def choose_best(
    path: Path, runs: Sequence[Run], metric: str | None, mode: Mode | None, min_step: float | None
) -> Choice:
    """The best first by one metric. If none is asked for or recorded, a run's own best file wins over our guess."""
    if metric is not None or mode is not None or min_step is not None:
        return _by_score(path, runs, metric, mode, min_step)
    chosen = {run.path: ranking.own_choice(run) for run in runs}
    if len(runs) == 1 and len(own := chosen[runs[0].path]) == 1:
        return _with_own_choice_first(path, runs, own[0])
    picks, notes = _by_score(path, runs, None, None, None)
    # Runs are compared by what each chose, where that has a score.
    ranked = {pick.path for pick in picks}
    chosen = {run: own for run, own in chosen.items() if own and all(entry.path in ranked for entry in own)}
    return sorted(picks, key=lambda pick: pick.entry not in chosen.get(pick.entry.run, [pick.entry])), notes


def _with_own_choice_first(path: Path, runs: Sequence[Run], own: Entry) -> Choice:
    picks: list[Pick] = []
    with suppress(RefusedError):  # Which metric, or which way, is not plain; and it need not be.
        picks, notes = _by_score(path, runs, None, None, None)
        if picks and picks[0].path == own.path:
            return picks, notes
    text = "the run does not say which metric to rank by, so its file named best is chosen"
    if picks:
        text += f"; by --metric {picks[0].metric}, it would be {picks[0].entry.name}"
    metric = picks[0].metric if picks else None
    first = next((pick for pick in picks if pick.path == own.path), Pick(own, metric, picks[0].mode if picks else None))
    return [first, *(pick for pick in picks if pick is not first)], [Note("best_by_name", text)]


def _by_score(path: Path, runs: Sequence[Run], metric: str | None, mode: Mode | None, min_step: float | None) -> Choice:
    entries = [entry for run in runs for entry in ranking.contenders(run)]
    if not entries:
        return [], [Note("no_checkpoint", f"{path} has no complete checkpoint")]
    name = metric and ranking.known_metric(path, runs, ranking.split_metric(metric)[0])
    if not any(name in entry.metrics if name else entry.metrics for entry in entries):
        return _by_name(path, runs, name, mode)
    objective = ranking.choose_objective(path, runs, metric, mode)
    if objective is None or not any(objective.metric in entry.metrics for entry in entries):
        return _by_name(path, runs, objective.metric if objective else None, mode)
    picks, notes = _ranked(entries, objective, min_step)
    if picks and (lost := ranking.lost_best(runs, objective, picks[0].entry, min_step)):
        copy = lost.best_file(objective.metric, or_plain=metric is None) if min_step is None else None
        picks[:0] = [Pick(copy, objective.metric, objective.mode)] if copy else []
        notes.append(_lost_note(lost, objective, len(runs) > 1, copy is not None))
    return picks, notes


def _ranked(entries: Sequence[Entry], objective: Objective, min_step: float | None) -> Choice:
    metric = objective.metric
    eligible = [e for e in entries if min_step is None or (e.position is not None and e.position >= min_step)]
    picks = [
        Pick(entry, metric, objective.mode, entry.metrics[metric]) for entry in ranking.ranked(eligible, objective)
    ]
    notes = [objective.note] if objective.note else []
    if not picks:
        since = "" if min_step is None else f" from step {min_step:g} on"
        notes.append(Note("no_scores", f"no checkpoint{since} has a {metric} that is a number"))
    elif unscored := sum(metric not in entry.metrics for entry in eligible):
        notes.append(
            Note("unscored", f"{unscored:,} of {len(eligible):,} checkpoints have no {metric}, and were not ranked")
        )
    return picks, notes


def _lost_note(lost: ranking.LostBest, objective: Objective, names_run: bool, has_copy: bool) -> Note:
    where = f"at {lost.axis} {counter(lost.count)}" + f" of {lost.run.path}" * names_run
    lack = "has no numbered checkpoint, so the file named best is chosen" if has_copy else "has no checkpoint"
    return Note("best_not_saved", f"the best logged {objective.metric}, {lost.value:g} {where}, {lack}")


def _by_name(path: Path, runs: Sequence[Run], metric: str | None, mode: Mode | None) -> Choice:
    """With no score to compare, the word of a best file's name is all there is."""
    watched = metric or next((goal.metric for run in runs for goal in run.goals if goal.metric), None)
    entries = [entry for run in runs for entry in run.entries]
    named = ranking.named_best(entries, watched) or (ranking.named_best(entries, None) if metric is None else [])
    lack = f"no checkpoint in {path} has {f'a score for {metric}' if metric else 'a score'}"
    if len(named) != 1:
        choice = f"; {len(named):,} files are named best, so choose with --metric" if named else ""
        return [], [Note("no_scores", lack + (choice or "; give scores by step or epoch with --metrics-file"))]
    return [Pick(named[0], watched, mode)], [Note("best_by_name", f"{lack}, so the file named best is chosen")]
