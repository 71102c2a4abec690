"""Joining a run's logs to its checkpoints. A wrong join would delete the best model, so doubt gives no score."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_of, read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Axis, Goal, History, Log, Row
from ckpttool.model.notes import Note
from ckpttool.model.run import Entry
from ckpttool.runs.score_checks import OwnScores
from ckpttool.runs.score_offsets import Counters
from ckpttool.runs.score_owners import for_one_of_several, owned, trainings_in
from ckpttool.runs.score_rows import Match, Matcher
from ckpttool.storage.files import real_path

Summaries = Mapping[Path, Checkpoint | None]


@dataclass(frozen=True)
class Scored:
    entries: tuple[Entry, ...]  # As they were given, with their scores.
    logs: tuple[Log, ...]
    goals: tuple[Goal, ...]
    recorded_best: Mapping[Path, str]
    notes: tuple[str, ...]


@dataclass
class _Joined:
    given: list[Match] = field(default_factory=list)
    found: list[Match] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def score_run(folder: Probe, entries: Sequence[Entry], summaries: Summaries, given: Sequence[Log] = ()) -> Scored:
    """Join the run's logs, and those that the user gave, to its entries, which come oldest first."""
    formats = _by_format(entries, summaries)
    histories = _histories(folder, formats, summaries)
    joined = _Joined()
    for index, (members, history) in enumerate(zip(formats, histories, strict=True)):
        own = _join(members, summaries, history, given)
        joined.given += own.given
        joined.found += own.found
        # What is wrong with a log is said for the run, and not again for an export that lies in it.
        joined.notes += own.notes if index == 0 or 2 * len(members) > len(formats[0]) else ()
    notes = [*joined.notes, *_far_logs(folder, joined.found)]
    if given and formats and not any(match.rows or match.note for match in joined.given):
        notes.append(_unmatched(given))
    scored = _with_scores(entries, joined)
    goals = tuple(dict.fromkeys(goal for history in histories for goal in history.goals))
    return Scored(scored, _logs_of(joined), goals, _recorded_best(scored, goals), tuple(dict.fromkeys(notes)))


def _by_format(entries: Sequence[Entry], summaries: Summaries) -> list[list[Entry]]:
    """The checkpoints of each format, the commonest first. Each is joined by itself, and changes no other's."""
    formats: dict[tuple[str, str], list[Entry]] = {}
    members = [entry for entry in entries if entry.kind not in ("final", "unnumbered")]
    keys = {e.path: (summary.adapter, summary.format) for e in members if (summary := summaries.get(e.path))}
    of_series = {entry.series: keys[entry.path] for entry in members if entry.path in keys}
    for entry in members:  # One that cannot be read goes with its series.
        formats.setdefault(keys.get(entry.path) or of_series.get(entry.series, ("", "")), []).append(entry)
    return sorted(formats.values(), key=lambda alike: -sum(entry.is_own for entry in alike))


def _histories(folder: Probe, formats: Sequence[Sequence[Entry]], summaries: Summaries) -> list[History]:
    """Each format's adapter reads its framework's logs. An export counts as the run that it was made from does."""
    histories: list[History] = []
    for members in formats:
        checkpoints = _checkpoints(members, summaries, folder.max_memory)
        own = adapter_of(checkpoints[0]).history(folder, checkpoints) if checkpoints else History()
        histories.append(general_history(folder, checkpoints) if own is None else own)
    offsets = [history.offsets["step"] for history in histories if "step" in history.offsets]
    steps: dict[Axis, int] = {"step": offsets[0]} if offsets else {}
    return [history if history.offsets else replace(history, offsets=steps) for history in histories]


def _checkpoints(entries: Sequence[Entry], summaries: Summaries, max_memory: int) -> list[Checkpoint]:
    """Only the newest are read again, to come with their state."""
    checkpoints = [replace(s, step=e.step, epoch=e.epoch) for e in entries if (s := summaries.get(e.path)) is not None]
    whole = [index for index, each in enumerate(checkpoints) if not each.problems and not each.unfinished]
    wanted = adapter_of(checkpoints[0]).states_for_history if checkpoints else 0
    for index in {*whole[-wanted:], len(checkpoints) - 1} if wanted else ():
        with suppress(CheckpointError):
            summary = checkpoints[index]
            full = read_checkpoint(Probe(summary.path, max_memory))
            checkpoints[index] = replace(full, step=summary.step, epoch=summary.epoch)
    return checkpoints


def _join(entries: Sequence[Entry], summaries: Summaries, history: History, given: Sequence[Log]) -> _Joined:
    named = _named_by_user([log for log in (*history.logs, *history.spare) if log.standing == "certain"], given)
    joined, trainings = _Joined(), trainings_in(entries)
    for label, members in trainings.items():
        matcher = Matcher(members, Counters.of(members, summaries), OwnScores(members), history.offsets)
        theirs = matcher.matches(named) if named else replace(matcher, is_given=True).matches(given)
        logs = history.logs if label is None else [for_one_of_several(log, label) for log in history.logs]
        found, notes = owned(matcher.matches([log for log in logs if not _named_by_user([log], given)]))
        joined.given += theirs
        joined.found += found
        is_answered = any(match.rows for match in theirs)
        joined.notes += [*(match.note for match in theirs if match.note), *(() if is_answered else notes)]
    if not (history.spare and (given or joined.found)):
        joined.notes[:0] = [
            note for note in history.notes if not (given and getattr(note, "code", "") == "log_unowned")
        ]
    return joined


def _named_by_user(logs: Sequence[Log], given: Sequence[Log]) -> list[Log]:
    """Those that are the user's files. The framework's own reading of such a file is the right one."""
    files = {real_path(path) for log in given for path in (log.path, *log.other_files)}
    return [log for log in logs if files and any(real_path(path) in files for path in (log.path, *log.other_files))]


def _unmatched(given: Sequence[Log]) -> Note:
    """Lest other scores be taken for those of the user's file."""
    axes = " or ".join(dict.fromkeys("name" if log.by_name else log.axis for log in given))
    text = f"{given[0].path} is not used: it goes by {axes}, and has no row for a checkpoint's {axes}"
    return Note("log_unmatched", text)


def _far_logs(folder: Probe, found: Sequence[Match]) -> list[Note]:
    """Says where scores come from when that rests on nothing but the log's place."""
    unconfirmed = (match.log for match in found if match.log.standing == "possible" and not match.is_confirmed)
    paths = dict.fromkeys(str(log.path) for log in unconfirmed if log.path.parent != folder.path)
    return [Note("log_source", f"scores are taken from {', '.join(list(paths)[:4])}")] if paths else []


def _logs_of(joined: _Joined) -> tuple[Log, ...]:
    logs: dict[tuple[Path, str, bool], Log] = {}
    for match in (*joined.given, *joined.found):
        if not match.is_rejected:
            logs.setdefault((match.log.path, match.log.axis, bool(match.log.by_name)), match.log)
    return tuple(logs.values())


def _with_scores(entries: Sequence[Entry], joined: _Joined) -> tuple[Entry, ...]:
    """A file that the user gave comes first, then the checkpoint's own scores, then the logs, then its name."""
    scored: dict[Path, Entry] = {}
    for entry in sorted(entries, key=lambda each: each.copy_of is not None):
        original = scored.get(entry.copy_of) if entry.copy_of else None
        sources = [
            *(match.rows.get(entry.path, {}) for match in joined.given),
            entry.metrics,
            *(match.rows.get(entry.path, {}) for match in joined.found),
            original.metrics if original else {},
            parse_name(entry.name).metrics,
        ]
        shifted = _first_of_each([match.shifted_rows.get(entry.path, {}) for match in (*joined.given, *joined.found)])
        scored[entry.path] = replace(entry, metrics=_first_of_each(sources), shifted_metrics=shifted)
    # Of a top few, as in `best/epoch=2.ckpt`, only the copies may have the scores that tell which is the best.
    for copy in [each for each in scored.values() if each.kind == "best" and parse_name(each.name).spans]:
        if original := scored.get(copy.copy_of or copy.path):
            scored[original.path] = replace(original, metrics={**copy.metrics, **original.metrics})
    return tuple(scored[entry.path] for entry in entries)


def _first_of_each(sources: Sequence[Row]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for source in sources:
        metrics |= {name: value for name, value in source.items() if name not in metrics}
    return metrics


def _recorded_best(entries: Sequence[Entry], goals: Sequence[Goal]) -> dict[Path, str]:
    """The recorded paths are those of the time of training, so only their ends are compared."""
    found: dict[Path, str] = {}
    for goal in goals:
        if goal.best is not None:
            path = "/" + re.sub(r"[/\\]+", "/", goal.best).rstrip("/")
            for entry in entries:
                if path.endswith(f"/{entry.name}"):
                    found.setdefault(entry.path, goal.metric or "")
    return found
