"""`latest` and `best`: choosing checkpoints from a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.history import Mode
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Entry, Run
from ckpttool.ops.listing import find_runs, notes_of
from ckpttool.runs import ranking
from ckpttool.runs.ordering import written_later
from ckpttool.runs.walk import Survey
from ckpttool.storage.files import PathLike, as_path

ONE_RUN = "Give the folder of one of them"


@dataclass(frozen=True)
class Pick:
    entry: Entry
    metric: str | None = None
    mode: Mode | None = None
    value: float | None = None

    @property
    def path(self) -> Path:
        return self.entry.path


@dataclass(frozen=True)
class Picks:
    """What `latest` or `best` found, the best first for each metric. The notes say why, if that is nothing."""

    checkpoints: tuple[Pick, ...]
    notes: tuple[str, ...] = ()
    found: bool = True  # False if there is no answer, or none for one of several metrics.
    metrics_asked: int = 1
    rivals: tuple[Path, ...] = field(default=(), repr=False)  # Of other series, and just as new.

    @property
    def path(self) -> Path | None:
        return self.checkpoints[0].path if self.checkpoints else None

    def to_json(self) -> dict[str, Any]:
        rows = [
            {"path": pick.path, "run": pick.entry.run, "step": pick.entry.step, "epoch": pick.entry.epoch}
            | {"metric": pick.metric, "mode": pick.mode, "value": pick.value}
            for pick in self.checkpoints
        ]
        return {"checkpoints": rows, "notes": self.notes}


def latest(run: PathLike = ".", *, patterns: Sequence[str] = (), resources: Resources = DEFAULT_RESOURCES) -> Picks:
    """Find a run's newest complete checkpoint, preferring one that can be resumed from. A missing folder has none."""
    if not as_path(run).exists() and not as_path(run).is_symlink():
        return Picks((), (f"{as_path(run)} does not exist",), found=False)
    found = find_runs(run, patterns, None, resources)
    only = found.only_run(ONE_RUN)
    entry = ranking.newest(only) if only else None
    # A log that cannot be read has no bearing on this answer, but a series that was not understood has.
    notes = [*found.notes, *(note for note in (only.notes if only else ()) if "--pattern" in note)]
    notes += _passed_over(only, entry) if only else []
    if entry is None:
        has_whole = only is not None and bool(ranking.contenders(only))
        lack = "checkpoints, but nothing that puts them in order" if has_whole else "no complete checkpoint"
        return Picks((), (*notes, f"{found.path} has {lack}"), found=False)
    rivals = tuple(each.path for each in ranking.rivals_of(only, entry)) if only else ()
    notes += [f"{path} was saved at the same point" for path in rivals[:3]]
    return Picks((Pick(entry),), tuple(notes), rivals=rivals)


def _passed_over(run: Run, chosen: Entry | None) -> Iterator[str]:
    after = run.entries[run.entries.index(chosen) + 1 :] if chosen else run.entries
    for entry in [each for each in after if each.is_own and (not chosen or each.position != chosen.position)][-3:]:
        if entry.status != "complete":
            yield f"passed over {entry.path}, which is {entry.status}: {entry.why}"
        elif chosen is not None and entry.has_weights and entry.position is not None:
            why = "is of a series that ended earlier" if entry.resumable else "is newer but cannot be resumed from"
            yield f"passed over {entry.path}, which {why}"
    if chosen is not None and chosen.is_own:
        line = [entry for entry in run.series()[chosen.series] if entry.status == "complete"]
        if later := written_later(line):
            yield f"{later[-1].path} has a lower step but was written later: another training may have used the folder"


def best(
    run: PathLike = ".",
    *,
    metric: str | Sequence[str] | None = None,
    mode: Mode | None = None,
    top: int = 1,
    min_step: float | None = None,
    patterns: Sequence[str] = (),
    metrics_file: PathLike | None = None,
    resources: Resources = DEFAULT_RESOURCES,
) -> Picks:
    """Find the `top` best checkpoints of a run, or of all the runs under a folder, for each metric.

    A metric is `NAME`, `NAME:min` or `NAME:max`. The default is what the run watched, in the direction it recorded.
    """
    if top < 1 or mode not in (None, "min", "max"):
        raise usage("top must be at least 1, and mode min or max", "Correct the argument")
    found = find_runs(run, patterns, metrics_file, resources)
    runs = found.main_runs
    picks: list[Pick] = []
    notes, all_found = notes_of(runs, found.notes), True
    metrics: Sequence[str | None] = [metric] if metric is None or isinstance(metric, str) else metric
    for each in metrics or [None]:
        winners, remarks = best_picks(found.path, runs, each, mode, min_step)
        picks += winners[:top]
        notes += remarks
        all_found = all_found and bool(winners)
    return Picks(tuple(picks), tuple(notes), all_found, len(metrics) or 1)


def best_picks(
    path: Path, runs: Sequence[Run], metric: str | None, mode: Mode | None, min_step: float | None
) -> tuple[list[Pick], list[str]]:
    """The best first by one metric, with notes on how they were chosen."""
    entries = [entry for run in runs for entry in ranking.contenders(run)]
    if not entries:
        return [], [f"{path} has no complete checkpoint"]
    name = metric and ranking.known_metric(path, runs, ranking.split_metric(metric)[0])
    if not any(name in entry.metrics if name else entry.metrics for entry in entries):
        return _by_name(path, runs, name, mode)
    objective = ranking.choose_objective(path, runs, metric, mode)
    if objective is None or not any(objective.metric in entry.metrics for entry in entries):
        return _by_name(path, runs, objective.metric if objective else None, mode)
    eligible = [e for e in entries if min_step is None or (e.position is not None and e.position >= min_step)]
    winners = ranking.ranked(eligible, objective)
    notes = [objective.note] if objective.note else []
    if not winners:
        since = "" if min_step is None else f" from step {min_step:g} on"
        return [], [*notes, f"no checkpoint{since} has a {objective.metric} that is a number"]
    if unscored := sum(objective.metric not in entry.metrics for entry in eligible):
        notes.append(f"{unscored:,} of {len(eligible):,} checkpoints have no {objective.metric}, and were not ranked")
    picks = [Pick(entry, objective.metric, objective.mode, entry.metrics[objective.metric]) for entry in winners]
    if lost := ranking.lost_best(runs, objective, winners[0], min_step):
        where = f"at {lost.axis} {lost.count:.12g}" + (f" of {lost.run.path}" if len(runs) > 1 else "")
        lack = "has no checkpoint"
        if min_step is None and (copy := lost.best_file(objective.metric, or_plain=metric is None)):
            picks.insert(0, Pick(copy, objective.metric, objective.mode))
            lack = "has no numbered checkpoint, so this goes by the best file's name"
        notes.append(f"the best logged {objective.metric}, {lost.value:g} {where}, {lack}")
    return picks, notes


def _by_name(path: Path, runs: Sequence[Run], metric: str | None, mode: Mode | None) -> tuple[list[Pick], list[str]]:
    """With no score to compare, the word of a best file's name is all there is."""
    watched = metric or next((goal.metric for run in runs for goal in run.goals if goal.metric), None)
    entries = [entry for run in runs for entry in run.entries]
    named = ranking.named_best(entries, watched) or (ranking.named_best(entries, None) if metric is None else [])
    lack = f"no checkpoint in {path} has {f'a score for {metric}' if metric else 'a score'}"
    if len(named) != 1:
        choice = f"; {len(named):,} files are named best, so choose with --metric" if named else ""
        return [], [f"{lack}{choice or '; --metrics-file gives scores by step or epoch'}"]
    return [Pick(named[0], watched, mode)], [f"{lack}, so this goes by the file's name"]


def _one_series(found: Survey) -> tuple[Run, list[Entry]]:
    """The checkpoints to combine: those of the series that the newest one is in."""
    only = found.only_run(ONE_RUN)
    if only is None or (newest := ranking.newest(only)) is None:
        raise RefusedError(found.path, "no_checkpoint", "it has no complete checkpoint", "See `ckpttool ls`")
    return only, [entry for entry in ranking.contenders(only) if entry.series == newest.series]


def _require_count(run: Run, entries: Sequence[Entry], count: int, what: str) -> None:
    if len(entries) < count:
        detail = f"{count:,} checkpoints were asked for, and it has {len(entries):,} {what}"
        raise RefusedError(run.path, "too_few_checkpoints", detail, "Ask for fewer")


def newest_paths(found: Survey, count: int) -> list[Path]:
    """A run's newest checkpoints, oldest first."""
    only, entries = _one_series(found)
    _require_count(only, entries, count, "complete ones in its main series")
    return [entry.path for entry in entries[-count:]]


def best_paths(found: Survey, count: int, metric: str | None, mode: Mode | None) -> list[Path]:
    """A run's best checkpoints, oldest first."""
    only, entries = _one_series(found)
    objective = ranking.choose_objective(only.path, [only], metric, mode)
    winners = ranking.ranked(entries, objective) if objective else []
    _require_count(only, winners, count, "with a score")
    return [entry.path for entry in entries if entry in winners[:count]]
