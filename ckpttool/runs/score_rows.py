"""Which row of one log is each checkpoint's, or why none is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq
from pathlib import Path
from statistics import median_low

from ckpttool.adapters.common.filenames import stem_of
from ckpttool.adapters.common.logs.reader import renamed
from ckpttool.model.history import Axis, Log, Row
from ckpttool.model.notes import Note
from ckpttool.model.run import Entry
from ckpttool.runs import score_offsets
from ckpttool.runs.score_checks import OwnScores, Verdict
from ckpttool.runs.score_offsets import Counters, Counts

_BY_NAME = "--metrics-file takes a table with a checkpoint column, which names each row's file"


@dataclass(frozen=True)
class Match:
    log: Log  # It counts as the checkpoints do.
    rows: Mapping[Path, Row] = field(default_factory=dict)
    is_confirmed: bool = False
    is_rejected: bool = False  # Not even its other rows are the run's.
    note: Note | None = None
    shifted_rows: Mapping[Path, Row] = field(default_factory=dict)  # By another offset that cannot be ruled out.


def rejected(log: Log, code: str, why: str) -> Match:
    return Match(log, is_rejected=True, note=Note(code, f"{log.path} is not used: {why}"))


@dataclass(frozen=True)
class Matcher:
    """Matches logs to the checkpoints of one training."""

    entries: Sequence[Entry]
    counters: Counters
    own_scores: OwnScores
    offsets: Mapping[Axis, int]  # The framework's.
    is_given: bool = False  # The user named the logs, and may have scored the checkpoints anew.

    def matches(self, logs: Sequence[Log]) -> list[Match]:
        named = [self._by_name(log) for log in logs if log.by_name]
        named = [match for match in named if match.rows or match.is_rejected]
        # Where rows must name their checkpoint, its number says nothing: `checkpoint_000003` may be the fourth save.
        if named and self.counters.bare:
            return named
        rest = [log for log in logs if log.rows and all(log.path != match.log.path for match in named)]
        return [*named, *self._by_counts([part for log in rest for part in score_offsets.by_axis(log, self.counters)])]

    def _by_counts(self, logs: Sequence[Log]) -> Iterator[Match]:
        """A checkpoint that has a step may be from the middle of its epoch, so a table's steps come first."""
        by_step: dict[Path, set[str]] = {}
        for log in logs:
            match = self._by_step(log) if log.axis == "step" else self._by_epoch(log, by_step.get(log.path, set()))
            if log.axis == "step" and (match.rows or not self.counters.bare):
                by_step[log.path] = log.metrics
            yield match

    def _by_step(self, log: Log) -> Match:
        counters = self.counters
        if log.numbering == "aligned":
            return self._checked(log, counters.steps if self.is_given else counters.logged_steps, 0)
        readings = [(counters.steps, 0), (counters.steps, counters.step_in_name)]
        if "step" in self.offsets:
            readings.insert(2 * self.is_given, (counters.logged_steps, -self.offsets["step"]))
        counts, shift = max(readings, key=lambda reading: score_offsets.cells(log, *reading))
        if score_offsets.counts_saves(log, counters):
            return self._checked(log, counts, None)
        match = self._checked(log, counts, shift)
        if not (match.is_confirmed or match.is_rejected) and (
            missed := score_offsets.missed_by_one(log, counts, shift)
        ):
            why = (
                f"its steps differ by one from those of the checkpoints, so its rows may not belong to them; {_BY_NAME}"
            )
            return replace(match, note=Note("log_offset_unknown", f"{missed[0]} in {log.path} is not used: {why}"))
        return match

    def _by_epoch(self, log: Log, by_step: set[str]) -> Match:
        counts = self.counters.epochs
        if by_step and self.counters.steps:
            rest = renamed(log, lambda metric: None if metric in by_step else metric)
            if rest.rows:
                log = rest
            else:
                counts = {path: epoch for path, epoch in counts.items() if path not in self.counters.steps}
        numbers = [counts[path] for path in self.counters.bare if path in counts]
        if not any(all(number + shift in log.rows for number in numbers) for shift in (-1, 0, 1)):
            counts = {path: epoch for path, epoch in counts.items() if path not in self.counters.bare}
        if log.numbering == "aligned":
            return self._checked(log, counts, 0)
        offset = self.offsets.get("epoch")
        match = self._checked(log, counts, score_offsets.epoch_shift(log, self.counters, offset))
        other = score_offsets.other_epoch_shift(log, self.counters, offset)
        if match.rows and not match.is_confirmed and other is not None and not self._are_echoed(match.rows):
            return replace(match, shifted_rows=self._rows(log, counts, other))
        return match

    def _are_echoed(self, rows: Mapping[Path, Row]) -> bool:
        """Whether checkpoints hold the values of their rows, though under another name, such as `metric`."""
        held = ((entry.metrics.values(), rows.get(entry.path, {}).values()) for entry in self.entries)
        return len({value for own, row in held for value in own if value in row}) > 1

    def _checked(self, log: Log, counts: Counts, expected: int | None) -> Match:
        """The rows at the expected shift, unless the checkpoints' own scores show another, or another training."""
        if (log.numbering, log.standing) == ("aligned", "certain"):
            return Match(log, self._rows(log, counts, 0), is_confirmed=True)
        shifts = (0,) if log.numbering == "aligned" else (0, -1, 1)
        rows = {shift: self._rows(log, counts, shift) for shift in shifts}
        if not any(rows.values()):
            return Match(log)
        verdicts = {shift: self.own_scores.judge(log, rows[shift]) for shift in shifts}
        shift = _best_shift(verdicts, expected)
        if shift is None:
            return self._unsettled(log, [verdicts[shift] for shift in shifts if rows[shift]])
        verdict = verdicts[shift]
        is_unproven = log.standing not in ("certain", "likely") and not verdict.is_confirmed
        if is_unproven and rows[shift] and max(log.rows) < median_low(counts.values()) + shift:
            return rejected(log, "log_foreign", "it ends long before the checkpoints do, so it may be another run's")
        return self._judged(_renumbered(log, shift), rows[shift], verdict)

    def _unsettled(self, log: Log, verdicts: Sequence[Verdict]) -> Match:
        if all(verdict.is_refuted for verdict in verdicts) and not self.is_given:
            return self._judged(log, {}, verdicts[0])
        if log.axis == "step":
            why = "the numbers in the checkpoints' names may not be this log's steps"
        else:
            why = (
                f"its epochs start at {min(log.rows):g}, "
                "and nothing shows whether the checkpoints count epochs from 0 or from 1"
            )
        return rejected(log, "log_offset_unknown", f"{why}; {_BY_NAME}")

    def _judged(self, log: Log, rows: Mapping[Path, Row], verdict: Verdict) -> Match:
        if self.is_given:
            text = f"{log.path} disagrees with the scores in the checkpoints or their names; its scores are used"
            return Match(
                log, rows, verdict.is_confirmed, note=Note("log_differs", text) if verdict.is_refuted else None
            )
        if verdict.is_refuted:
            why = "it disagrees with the scores in the checkpoints or their names, so it is another training's"
            return rejected(log, "log_foreign", why)
        return Match(
            log, {path: row for path, row in rows.items() if path not in verdict.foreign}, verdict.is_confirmed
        )

    def _rows(self, log: Log, counts: Counts, shift: int) -> dict[Path, Row]:
        rows = {}
        for entry in self.entries:
            if entry.path in counts:
                count = counts[entry.path] + shift
                own = (each.row for each in log.earlier.get(count, ()) if each.since <= entry.modified < each.until)
                if row := next(own, log.rows.get(count)):
                    rows[entry.path] = row
        return rows

    def _by_name(self, log: Log) -> Match:
        index: dict[str, list[tuple[list[str], Row]]] = {}
        for name, row in log.by_name.items():
            parts = re.split(r"[/\\]+", name.strip().rstrip("/\\"))
            for end in {len(parts), max(len(parts) - 1, 1)}:  # It may name a file in a checkpoint's folder.
                index.setdefault(parts[end - 1], []).append((parts[:end][::-1], row))
        found = {entry.path: named for entry in self.entries if (named := _named_row(entry, index))}
        rows = {path: row for path, (row, _) in found.items()}
        if (log.numbering, log.standing) == ("aligned", "certain"):
            return Match(log, rows, is_confirmed=True)
        verdict = self.own_scores.judge(log, rows)
        is_of_this_run = bool(found) and all(is_singled_out for _, is_singled_out in found.values())
        return self._judged(log, rows, replace(verdict, is_confirmed=verdict.is_confirmed or is_of_this_run))


def _named_row(entry: Entry, index: Mapping[str, Sequence[tuple[list[str], Row]]]) -> tuple[Row, bool] | None:
    """The row whose path ends most like the checkpoint's, and whether its folders told it from others of that name."""
    name = entry.path.name
    spellings = (name, stem_of(name), *(() if entry.number is None else (f"{entry.number:.15g}",)))
    alike = next((index[each] for each in spellings if each in index), ())
    ours = str(entry.path.absolute()).replace("\\", "/").split("/")[-2::-1]
    shared = [sum(takewhile(bool, map(eq, parts[1:], ours))) for parts, _ in alike]
    if not alike or shared.count(max(shared)) > 1:
        return None
    return alike[shared.index(max(shared))][1], len(alike) > 1


def _best_shift(verdicts: Mapping[int, Verdict], expected: int | None) -> int | None:
    most = max((verdict.agreements for verdict in verdicts.values() if verdict.is_confirmed), default=0)
    best = [shift for shift, verdict in verdicts.items() if verdict.is_confirmed and verdict.agreements == most]
    if not best or expected in best:
        return expected
    return best[0] if len(best) == 1 else None


def _renumbered(log: Log, shift: int) -> Log:
    rows = {count - shift: row for count, row in log.rows.items()} if shift else log.rows
    return replace(log, rows=rows, numbering="aligned", earlier={})
