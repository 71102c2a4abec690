"""Joining a run's logs to its checkpoints. A score goes only to the checkpoint of exactly its step or epoch."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.common.vocabulary import words
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_of, read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History, Log
from ckpttool.model.run import Entry

_STATES_FOR_HISTORY = 3


@dataclass(frozen=True)
class Scored:
    entries: tuple[Entry, ...]  # As they were given, with their scores.
    logs: tuple[Log, ...]
    goals: tuple[Goal, ...]
    recorded_best: Mapping[Path, str]
    notes: tuple[str, ...]


def score_run(
    folder: Probe, entries: Sequence[Entry], summaries: Mapping[Path, Checkpoint | None], given: Sequence[Log] = ()
) -> Scored:
    """Join the run's logs, and those that the user gave, to its entries, which come oldest first."""
    history = read_history(folder, entries, summaries)
    logs, given = own_logs_first(history, given)
    scored = with_scores(entries, logs, given)
    notes = (*(() if history.spare and (given or logs) else history.notes), *unmatched(scored, given))
    return Scored(tuple(scored), (*given, *logs), history.goals, recorded_best(scored, history.goals), notes)


def _is_mid_epoch(name: str) -> bool:
    """Such as `recovery-9-100.pth.tar`, which records the epoch that it broke into."""
    return not {"recovery", "interrupt", "interrupted"}.isdisjoint(words(name))


def read_history(folder: Probe, entries: Sequence[Entry], summaries: Mapping[Path, Checkpoint | None]) -> History:
    """Each adapter that read a checkpoint here reads its framework's logs. Only the newest come with their state."""
    by_adapter: dict[str, list[Checkpoint]] = {}
    for entry in entries:
        if (summary := summaries[entry.path]) is not None and entry.kind not in ("final", "unnumbered"):
            by_adapter.setdefault(summary.adapter, []).append(replace(summary, step=entry.step, epoch=entry.epoch))
    histories = []
    for checkpoints in by_adapter.values():
        whole = [index for index, each in enumerate(checkpoints) if not each.problems and not each.unfinished]
        for index in {*whole[-_STATES_FOR_HISTORY:], len(checkpoints) - 1}:
            with suppress(CheckpointError):
                summary = checkpoints[index]
                full = read_checkpoint(Probe(summary.path, folder.max_memory))
                checkpoints[index] = replace(full, step=summary.step, epoch=summary.epoch)
        own = adapter_of(checkpoints[0]).history(folder, checkpoints)
        histories.append(general_history(folder, checkpoints) if own is None else own)
    # Two adapters may read one file with different offsets. The framework's own, asked first, is right.
    ranked = sorted(zip(by_adapter.values(), histories, strict=True), key=lambda pair: -adapter_of(pair[0][0]).priority)
    reader: dict[Path, int] = {}
    logs = [log for rank, (_, h) in enumerate(ranked) for log in h.logs if reader.setdefault(log.path, rank) == rank]
    goals = dict.fromkeys(goal for _, each in ranked for goal in each.goals)
    notes = dict.fromkeys(note for each in histories for note in each.notes)
    return History(tuple(logs), tuple(goals), tuple(notes), tuple(log for each in histories for log in each.spare))


def own_logs_first(history: History, given: Sequence[Log]) -> tuple[Sequence[Log], Sequence[Log]]:
    """The run's logs, and the user's. A file of the user's that is one of the run's keeps its framework's offset."""
    own = [log for log in (*history.logs, *history.spare) if any(_is_same_file(log.path, each.path) for each in given)]
    return [*own, *(log for log in history.logs if log not in own)], () if own else given


def _row_finder(entries: Sequence[Entry], logs: Sequence[Log]) -> Callable[..., Mapping[str, float]]:
    saves_in_epoch = Counter((entry.series, entry.epoch) for entry in entries if entry.is_own)
    by_step = {log.path for log in logs if log.axis == "step"}
    # `checkpoint_7.pt` does not say what it counts. It is epochs if only they are logged, and all its numbers are.
    bare = {entry.number for entry in entries if entry.epoch is None and _is_bare_count(entry)}

    def row(entry: Entry, log: Log, is_own_log: bool = True) -> Mapping[str, float]:
        if log.axis == "step":
            step = entry.step if entry.log_step is None or not is_own_log else entry.log_step
            return {} if step is None else log.rows.get(step, {})
        if (entry.step is not None and log.path in by_step) or _is_mid_epoch(entry.path.name):
            return {}
        if entry.epoch is None:
            return log.rows.get(entry.number or 0, {}) if _is_bare_count(entry) and bare <= log.rows.keys() else {}
        return log.rows.get(_logged_epoch(entry, log), {}) if saves_in_epoch[entry.series, entry.epoch] <= 1 else {}

    return row


def unmatched(entries: Sequence[Entry], given: Sequence[Log]) -> list[str]:
    """A note if the user's file scores none of these, lest other scores be taken for its."""
    if not given or not any(entry.is_own for entry in entries):
        return []
    row = _row_finder(entries, given)
    if any(row(entry, log, is_own_log=False) for entry in entries for log in given):
        return []
    axes = " or ".join(log.axis for log in given)
    return [f"{given[0].path} is not used: it goes by {axes}, and has no row for a checkpoint's {axes}"]


def with_scores(entries: Sequence[Entry], logs: Sequence[Log], given: Sequence[Log] = ()) -> list[Entry]:
    """A file that the user gave comes first, then the checkpoint's own scores, then the logs, then its name."""
    row = _row_finder(entries, (*logs, *given))
    scored: dict[Path, Entry] = {}
    for entry in sorted(entries, key=lambda each: each.copy_of is not None):
        in_run = entry.kind not in ("final", "unnumbered")
        original = scored.get(entry.copy_of) if entry.copy_of else None
        sources = [
            *(row(entry, log, is_own_log=False) for log in given if in_run),
            entry.metrics,
            *(row(entry, log) for log in logs if in_run),
            original.metrics if original else {},
            parse_name(entry.name).metrics,
        ]
        metrics: dict[str, float] = {}
        for source in sources:
            metrics |= {name: value for name, value in source.items() if name not in metrics}
        scored[entry.path] = replace(entry, metrics=metrics)
    # Of a top few, as in `best/epoch=2.ckpt`, only the copies may have the scores that tell which is the best.
    for copy in [each for each in scored.values() if each.kind == "best" and parse_name(each.name).spans]:
        if original := scored.get(copy.copy_of or copy.path):
            scored[original.path] = replace(original, metrics={**copy.metrics, **original.metrics})
    return [scored[entry.path] for entry in entries]


def _is_same_file(a: Path, b: Path) -> bool:
    return a == b or (a.name == b.name and a.resolve() == b.resolve())


def _logged_epoch(entry: Entry, log: Log) -> float:
    """Scripts save `epoch_{e + 1}.pt` holding `e`, or the reverse. Where the log starts tells which of them it uses."""
    named, recorded = parse_name(entry.name).epoch, entry.epoch or 0
    if named is None or abs(named - recorded) != 1:
        return recorded
    return min(named, recorded) if 0 in log.rows else max(named, recorded) if 1 in log.rows else math.nan


def _is_bare_count(entry: Entry) -> bool:
    return entry.number is not None and entry.step in (None, entry.number) and parse_name(entry.name).count is not None


def recorded_best(entries: Sequence[Entry], goals: Sequence[Goal]) -> dict[Path, str]:
    """The recorded paths are those of the time of training, so only their ends are compared."""
    found: dict[Path, str] = {}
    for goal in goals:
        if goal.best is not None:
            path = "/" + re.sub(r"[/\\]+", "/", goal.best).rstrip("/")
            for entry in entries:
                if path.endswith(f"/{entry.name}"):
                    found.setdefault(entry.path, goal.metric or "")
    return found
