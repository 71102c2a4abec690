"""Which metric and direction are meant, and which checkpoints win by them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpttool.adapters.common.filenames import names_only_a_checkpoint, parse_name, stem_of
from ckpttool.adapters.common.vocabulary import HELD_OUT, direction_of, words
from ckpttool.model.errors import RefusedError
from ckpttool.model.history import Mode
from ckpttool.model.notes import Note
from ckpttool.model.run import Entry, Run
from ckpttool.runs.ordering import REUSE_SECONDS

_VALIDATION = HELD_OUT - {"test"}  # Nobody chooses a best by the test set.
_MAY_BE_NEGATIVE = {"loss", "losses", "nll", "bpd", "kid"}


@dataclass(frozen=True)
class Objective:
    metric: str
    mode: Mode
    note: Note | None = None  # What was inferred, for the user to see.


def split_metric(text: str) -> tuple[str, Mode | None]:
    """`NAME`, `NAME:min` or `NAME:max`."""
    name, _, mode = text.rpartition(":")
    return (name, "min") if name and mode == "min" else (name, "max") if name and mode == "max" else (text, None)


def contenders(run: Run) -> list[Entry]:
    """The whole checkpoints with weights. A final or unnumbered model stands only where there is no other, or where
    the run's records show that it is one of its saves under another name."""
    whole = [entry for entry in run.entries if entry.status == "complete" and entry.has_weights]
    steps = {entry.step for entry in whole if entry.is_own}
    return [e for e in whole if e.is_own or (e.step not in steps and _is_on_record(e, run))] if steps else whole


def _is_on_record(entry: Entry, run: Run) -> bool:
    """Whether it is the recorded best, or holds the very score that the run logged at its step."""
    if entry.step is None or entry.copy_of is not None:
        return False
    if run.recorded_best.get(entry.path):
        return True
    step = entry.step if entry.log_step is None else entry.log_step
    rows = (log.rows.get(step, {}) for log in run.logs if log.axis == "step" and entry.kind == "unnumbered")
    return any(math.isclose(v, row.get(k, math.nan), rel_tol=1e-6) for row in rows for k, v in entry.metrics.items())


def ranked(entries: Iterable[Entry], objective: Objective) -> list[Entry]:
    """Best first. NaN and no score do not rank, and of equals the earliest wins."""
    scored = [entry for entry in entries if not math.isnan(entry.metrics.get(objective.metric, math.nan))]
    return sorted(scored, key=lambda entry: entry.metrics[objective.metric], reverse=objective.mode == "max")


def _squashed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def named_best(entries: Iterable[Entry], metric: str | None) -> list[Entry]:
    """The `best_model_<metric>` files of a metric, or all best files. The name loses a metric's slashes."""
    best = [entry for entry in entries if entry.kind == "best" and entry.status == "complete"]
    if metric is None:
        return best
    names = {_squashed(f"best{word}{metric}{ending}") for word in ("model", "") for ending in ("", "model")}
    return [entry for entry in best if _squashed(stem_of(entry.name)) in names]


@dataclass(frozen=True)
class LostBest:
    """A logged score that no checkpoint has."""

    run: Run
    axis: str
    count: float
    value: float

    def best_file(self, metric: str, or_plain: bool) -> Entry | None:
        """A best file often records no step, and outlives the checkpoint that it was a copy of."""
        unscored = [entry for entry in self.run.entries if entry.is_own and not entry.metrics]
        plain = [entry for entry in unscored if or_plain and names_only_a_checkpoint(entry.name)]
        named = named_best(unscored, metric) or named_best(plain, None)
        return named[0] if len(named) == 1 else None


def lost_best(
    runs: Sequence[Run], objective: Objective, winner: Entry, min_step: float | None = None
) -> LostBest | None:
    """The best of the logged scores that beat the winner's."""
    sign, top = (1 if objective.mode == "min" else -1), winner.metrics[objective.metric]
    rows = []
    for run in runs:
        entries = contenders(run)
        saved = {(axis, getattr(entry, axis)) for entry in entries for axis in ("step", "epoch")}
        saved |= {("step", entry.log_step) for entry in entries}
        log = next((log for log in run.logs if any(objective.metric in row for row in log.rows.values())), None)
        for count, row in log.rows.items() if log else ():
            value = row.get(objective.metric, math.nan)
            is_better = sign * value < sign * top and not math.isclose(value, top, rel_tol=1e-5)
            if log and is_better and count >= (min_step or 0) and (log.axis, count) not in saved:
                rows.append(LostBest(run, log.axis, count, value))
    return min(rows, key=lambda each: (sign * each.value, each.count), default=None)


def scored_metrics(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for entry in contenders(run) for name in entry.metrics))


def main_metrics(runs: Sequence[Run]) -> list[str]:
    """The scored metrics, the most telling first: those watched, then held-out ones, then training ones."""
    watched = [goal.metric for run in runs for goal in run.goals]

    def rank(name: str) -> tuple[int, bool, bool, bool, bool]:
        found = words(name)
        place = watched.index(name) if name in watched else len(watched)
        return (
            place,
            "best" in found,
            not _VALIDATION.intersection(found),
            direction_of(name) is None,
            "loss" not in found,
        )

    return sorted(scored_metrics(runs), key=rank)


def choose_objective(path: Path, runs: Sequence[Run], metric: str | None, mode: Mode | None) -> Objective | None:
    """None if no metric was asked for and no checkpoint has a score."""
    notes = []
    if metric is None:
        metric = _default_metric(path, runs)
        if metric is None:
            return None
        if all(goal.metric != metric for run in runs for goal in run.goals):
            notes.append(
                f"the run does not say which metric to rank by, so {metric} is used (choose another with --metric)"
            )
    else:
        metric, suffix = split_metric(metric)
        metric, mode = known_metric(path, runs, metric), suffix or mode
    recorded = {goal.mode for run in runs for goal in run.goals if goal.metric == metric and goal.mode}
    if mode is None and len(recorded) == 1:
        mode = recorded.pop()
    elif mode is None:
        mode, why = _inferred_mode(path, runs, metric, is_disputed=bool(recorded))
        notes.append(f"{'lower' if mode == 'min' else 'higher'} {metric} is taken to be better, {why}")
    return Objective(metric, mode, Note("objective_inferred", "; ".join(notes)) if notes else None)


def _inferred_mode(path: Path, runs: Sequence[Run], metric: str, is_disputed: bool) -> tuple[Mode, str]:
    mode, detail = direction_of(metric), f"nothing says whether a low or a high {metric} is better"
    scored = [entry for run in runs for entry in contenders(run) if metric in entry.metrics]
    # Savers that can only keep the highest score are given the loss with a minus sign, and write that into the name.
    if (
        mode == "min"
        and scored
        and all(e.metrics[metric] == parse_name(e.name).metrics.get(metric, 0) < 0 for e in scored)
    ):
        if _MAY_BE_NEGATIVE.isdisjoint(words(metric)):
            return "max", "because the file names give it with a minus sign"
        mode, detail = None, f"the file names give a negative {metric}, so it is unclear whether low or high is better"
    if mode is None or is_disputed:
        raise RefusedError(path, "mode_needed", detail, "Give --mode min or --mode max")
    return mode, "going by its name"


def own_choice(run: Run) -> list[Entry]:
    """The checkpoints that a run which records no metric itself called best: its best files, or what they repeat."""
    if any(goal.metric for goal in run.goals):
        return []
    chosen = {entry.copy_of or entry.path for entry in named_best(run.entries, None) if entry.has_weights}
    return [entry for entry in run.entries if entry.path in chosen]


def _default_metric(path: Path, runs: Sequence[Run]) -> str | None:
    firsts = (next((goal.metric for goal in run.goals if goal.metric), None) for run in runs)
    watched, scored = {metric for metric in firsts if metric}, main_metrics(runs)
    if len(watched) == 1:
        return watched.pop()
    # A running best, such as best_val_loss, is not the score of the checkpoint that holds it.
    usable = [name for name in scored if "best" not in words(name)] or scored
    held_out = [name for name in usable if _VALIDATION.intersection(words(name))]
    pool = held_out or usable
    for choice in ([name for name in pool if "loss" in words(name)], pool):
        if len(choice) == 1 and not watched:
            return choice[0]
    if not scored:
        return None
    remedy = f"Choose with --metric: {', '.join(scored[:8])}"
    raise RefusedError(path, "metric_needed", "there is more than one metric to rank by", remedy)


def known_metric(path: Path, runs: Sequence[Run], metric: str) -> str:
    """The run's own spelling of a metric. It is given back unchanged if the run has no metrics at all."""
    logged = (name for run in runs for log in run.logs for row in log.rows.values() for name in row)
    known = list(dict.fromkeys([*scored_metrics(runs), *logged]))
    alike = [name for name in known if _squashed(name) == _squashed(metric)]
    if metric in known or not known or any(named_best(run.entries, metric) for run in runs if not alike):
        return metric
    if len(alike) == 1:
        return alike[0]
    import difflib

    near = [*alike, *(n for n in known if _squashed(metric) in _squashed(n)), *difflib.get_close_matches(metric, known)]
    remedy = (
        f"Did you mean {' or '.join(list(dict.fromkeys(near))[:5])}?"
        if near
        else f"Choose from {', '.join(known[:12])}"
    )
    raise RefusedError(path, "unknown_metric", f"no checkpoint or log has a metric called {metric}", remedy)


def newest(run: Run) -> Entry | None:
    """The newest whole checkpoint that can be resumed from, else the newest whole one."""
    entries = _in_known_order(contenders(run))
    # A best file with no step in it was written at some earlier point, whatever its place in the listing.
    entries = [entry for entry in entries if entry.kind != "best" or entry.position is not None] or entries
    entries = [entry for entry in entries if entry.resumable] or entries
    return (_of_a_later_series(entries) or entries[-1]) if entries else None


def _in_known_order(entries: list[Entry]) -> list[Entry]:
    if len(entries) < 2:
        return entries
    if any(entry.is_own for entry in entries):  # A final model is listed last, whatever its step.
        return [entry for entry in entries if entry.kind != "final"]
    finals = [entry for entry in entries if entry.kind == "final"]
    return entries if all(entry.position is not None for entry in entries) else finals if len(finals) == 1 else []


def _of_a_later_series(entries: Sequence[Entry]) -> Entry | None:
    """Steps of different series, such as two stages of training, may not be comparable. Then the clock decides."""
    last = entries[-1]
    heads = {entry.series: entry for entry in entries if entry.kind == "numbered" and entry.series != last.series}
    later = [head for head in heads.values() if head.resumable and head.modified > last.modified + REUSE_SECONDS]
    return max(later, key=lambda head: head.modified, default=None)


def rivals_of(run: Run, chosen: Entry) -> list[Path]:
    """Other models saved at the same moment that have as good a claim, as the two halves of a GAN have."""
    return [each.path for each in chosen.companions if each.part == "network"] + [
        entry.path
        for entry in contenders(run)
        if entry.kind == chosen.kind == "numbered"
        and (entry.position, entry.resumable, entry.format) == (chosen.position, chosen.resumable, chosen.format)
        and entry.series != chosen.series
    ]
