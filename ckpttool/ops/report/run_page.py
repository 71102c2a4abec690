"""The page on a run, or on each run of a sweep."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.compute.renaming import Renaming
from ckpttool.compute.selection import Selection
from ckpttool.model.errors import RefusedError
from ckpttool.model.history import Mode
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry, Run
from ckpttool.ops.report.curves import curve_of, metric_names
from ckpttool.ops.report.disk import disk_use
from ckpttool.ops.report.drift import Drift, drift_section, measure_drift
from ckpttool.ops.report.html.content import Chapter, Curves, DiskUse, Number, Section, Table, TableRow, Tone
from ckpttool.ops.report.records import LeftOut
from ckpttool.runs import ranking
from ckpttool.runs.best import choose_best
from ckpttool.runs.ranking import Objective
from ckpttool.runs.survey import Survey

_MOST_CURVES = 24  # Shared among the runs, though each gets at least two.
_MOST_METRIC_COLUMNS = 4
_MOST_FAULTS = 5
_UNMAPPED = {"limit": "there are too many", "other_series": "of another series", "no_tensors": "no weights"}


@dataclass
class _Standing:
    """Which of a run's checkpoints are best, latest and broken."""

    run: Run
    drift: Drift | None
    faults: Mapping[Path, str]
    latest: Entry | None
    objective: Objective | None = None
    best: Entry | None = None
    score: float | None = None  # A best file that wins by its name has none.
    notes: list[str] = field(default_factory=list)


def run_chapters(
    found: Survey,
    metric: str | None,
    mode: Mode | None,
    drift: tuple[Selection, Renaming] | None,
    resources: Resources,
    omitted: list[LeftOut],
) -> list[Chapter]:
    """What the page leaves out is added to `omitted`."""
    runs = found.main_runs
    asked = ranking.choose_objective(found.path, runs, metric, mode) if metric or mode else None
    is_named = bool(metric) or len(runs) > 1  # A sweep's runs share the metric, whichever each would choose.
    standings = [
        _standing(run, asked, is_named, measure_drift(run, *drift, resources) if drift else None) for run in runs
    ]
    most_curves = max(_MOST_CURVES // max(len(runs), 1), 2)
    notes = found.notes if len(runs) == 1 else ()
    chapters = [_chapter(each, notes, most_curves, resources, omitted) for each in standings]
    if len(runs) != 1:
        chapters.insert(0, _overview(found, standings))
    main = {run.path for run in runs}
    if strays := [entry for run in found.runs if run.path not in main for entry in run.entries]:
        chapters[0] = replace(chapters[0], sections=[*chapters[0].sections, _strays(found.path, strays)])
    return chapters


def _strays(folder: Path, entries: Sequence[Entry]) -> Section:
    rows = []
    for entry in entries:
        cells = os.path.relpath(str(entry.path), str(folder)), entry.status, _number(entry.bytes, ","), entry.why
        rows.append(TableRow(cells, entry.status, "plain" if entry.status == "complete" else "bad"))
    caption = "Final models, exports and copies outside the folders of the checkpoints. They are not counted above."
    return Section("Other models", caption, Table(("model", "status", "bytes", "remarks"), rows))


def _standing(run: Run, asked: Objective | None, is_named: bool, drift: Drift | None) -> _Standing:
    faults = {entry.path: f"{entry.status}: {entry.why}" for entry in run.entries if entry.status != "complete"}
    faults |= drift.faults if drift else {}
    standing = _Standing(run, drift, faults, ranking.newest(run), notes=list(run.notes))
    try:
        standing.objective = objective = asked or ranking.choose_objective(run.path, [run], None, None)
        metric = asked.metric if asked and is_named else None
        picks, notes = choose_best(run.path, [run], metric, asked.mode if asked else None, None)
    except RefusedError as error:
        standing.notes.append(Note(error.cause, f"none is marked best: {error.detail}. {error.remedy}"))
        return standing
    if picks:
        standing.best, standing.score = picks[0].entry, picks[0].value
    if picks or objective:
        standing.notes += dict.fromkeys([*([asked.note] if asked and asked.note else []), *notes])
    return standing


def _counted(count: int, noun: str, broken: int) -> str:
    return plural(count, noun) + (f", {broken:,} broken" if broken else "")


def _chapter(
    standing: _Standing, notes: Sequence[str], most_curves: int, resources: Resources, omitted: list[LeftOut]
) -> Chapter:
    run, best, objective = standing.run, standing.best, standing.objective
    metrics = metric_names(run, objective.metric if objective else None)
    curves = {name: curve_of(run, name, best, standing.faults) for name in metrics[:most_curves]}
    undrawn = [name for name in metrics if curves.get(name) is None]
    omitted += [LeftOut("metric", name, "no_step" if name in curves else "limit") for name in undrawn]
    caption = f"Not drawn: {', '.join(undrawn)}." if undrawn else ""
    if not metrics:
        caption = "No scores were found in the checkpoints or their logs; --metrics-file gives them."
    figures = [curve for curve in curves.values() if curve]
    sections = [Section("Metrics", caption, Curves(figures) if figures else None)]
    if standing.drift:
        sections.append(drift_section(standing.drift))
        omitted += standing.drift.omitted
    if sizes := disk_use(run.entries, resources):
        sections.append(Section("Disk use by role", "", DiskUse(sizes)))
    caption = "Complete means that the files and headers are whole; the validate command checks every value."
    sections.append(Section("Checkpoints", caption, _checkpoints(standing, metrics)))

    why = "going by its name"
    if objective and standing.score is not None:
        why = f"with the {'lowest' if objective.mode == 'min' else 'highest'} {objective.metric}: {standing.score:.6g}"
    summary = f"the best is {_described(standing, best)}, {why}" if best else ""
    facts = [*_facts(standing), *(("note", note) for note in (*notes, *standing.notes))]
    verdict = _counted(len(run.entries), "checkpoint", len(standing.faults))
    return Chapter(_subject(run.path), verdict, "bad" if standing.faults else "plain", summary, facts, sections)


def _subject(path: Path) -> str:
    return str(path) if path.name else path.absolute().name


def _described(standing: _Standing, entry: Entry) -> str:
    counters = (("step", entry.step), ("epoch", entry.epoch))
    said = re.findall(r"(step|epoch)[-_=]?0*(\d+)(?!\.?\d)", entry.name)  # "step_100 (step 100)" says nothing more.
    details = [f"{name} {at:,.12g}" for name, at in counters if at is not None and (name, str(at)) not in said]
    details += ["broken"] * (entry.path in standing.faults)
    return f"{entry.name} ({', '.join(details)})" if details else entry.name


def _facts(standing: _Standing) -> Iterator[tuple[str, str]]:
    if latest := standing.latest:
        yield "latest", _described(standing, latest) + ("" if latest.resumable else ", which cannot be resumed from")
    broken = [entry for entry in standing.run.entries if entry.path in standing.faults]
    yield from (("broken", f"{entry.name}: {standing.faults[entry.path]}") for entry in broken[:_MOST_FAULTS])
    if len(broken) > _MOST_FAULTS:
        yield "broken", f"and {len(broken) - _MOST_FAULTS:,} more, in the table"


def _number(value: float | None, form: str) -> Number | None:
    return None if value is None else Number(format(value, form), value)


def _checkpoints(standing: _Standing, metrics: Sequence[str]) -> Table:
    entries = standing.run.entries
    counters = [name for name in ("step", "epoch") if any(getattr(entry, name) is not None for entry in entries)]
    metrics = [name for name in metrics if any(name in entry.metrics for entry in entries)][:_MOST_METRIC_COLUMNS]
    unmapped = {each.name: each.reason for each in standing.drift.omitted} if standing.drift else {}
    rows = []
    for entry in entries:
        fault = standing.faults.get(entry.path)
        status = "broken" if fault and entry.status == "complete" else entry.status
        remarks = ["best"] * (entry is standing.best) + ["latest"] * (entry is standing.latest)
        remarks += {"final": ["final model"], "best": ["named best"]}.get(entry.kind, [])
        remarks += [f"same as {os.path.relpath(str(entry.copy_of), str(entry.run))}"] if entry.copy_of else []
        if fault:
            remarks.append(entry.why or fault)
        elif reason := unmapped.get(str(entry.path)):
            remarks.append(f"not in the drift map: {_UNMAPPED.get(reason, reason)}")
        cells = (
            entry.name,
            status,
            *(_number(getattr(entry, name), ",.12g") for name in counters),
            *(_number(entry.metrics.get(name), ".5g") for name in metrics),
            _number(entry.bytes, ","),
            "; ".join(remarks),
        )
        rows.append(TableRow(cells, status, "bad" if fault else "good" if entry is standing.best else "plain"))
    return Table(("checkpoint", "status", *counters, *metrics, "bytes", "remarks"), rows)


def _overview(found: Survey, standings: Sequence[_Standing]) -> Chapter:
    notes = [("note", note) for note in found.notes]
    if not standings:
        return Chapter(_subject(found.path), "no checkpoints", "warn", "", notes, [])
    rows = []
    for each in standings:
        cells = (
            os.path.relpath(str(each.run.path), str(found.path)),
            _number(len(each.run.entries), ","),
            _number(len(each.faults), ","),
            each.best.name if each.best else None,
            f"{each.objective.metric} ({each.objective.mode})" if each.objective else None,
            _number(each.score, ".6g"),
        )
        rows.append(TableRow(cells, tone="bad" if each.faults else "plain"))
    table = Table(("run", "checkpoints", "broken", "best", "by", "score"), rows)
    broken = sum(len(each.faults) for each in standings)
    tone: Tone = "bad" if broken else "plain"
    summary = _counted(sum(len(each.run.entries) for each in standings), "checkpoint", broken)
    return Chapter(_subject(found.path), f"{len(standings):,} runs", tone, summary, notes, [Section("Runs", "", table)])
