"""`latest` and `best`: choosing checkpoints from a run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.model.errors import DamagedError, RefusedError, usage
from ckpttool.model.history import Mode
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Entry, Run
from ckpttool.ops.listing import find_runs, notes_of
from ckpttool.runs import ranking
from ckpttool.runs.best import Pick, choose_best
from ckpttool.runs.ordering import written_later
from ckpttool.runs.survey import Survey
from ckpttool.storage.files import PathLike, as_path, lexists
from ckpttool.storage.outages import stops_at_outage

__all__ = ["ONE_RUN", "Pick", "Picks", "best", "best_paths", "latest", "newest_paths"]

ONE_RUN = "Give the folder of one of them"
_MOST_PASSED_OVER = 3


@dataclass(frozen=True)
class Picks:
    """What `latest` or `best` found, the best first for each metric. The notes say why, if that is nothing."""

    checkpoints: tuple[Pick, ...]
    notes: tuple[Note, ...] = ()
    found: bool = True  # False if there is no answer, or none for one of several metrics.
    metrics_asked: int = 1
    rivals: tuple[Path, ...] = field(default=(), repr=False)  # Of other series, and just as new.

    def __bool__(self) -> bool:
        """True when the command would exit 0."""
        return self.found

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


@stops_at_outage
def latest(
    run: PathLike = ".", *, valid: bool = False, patterns: Sequence[str] = (), resources: Resources = DEFAULT_RESOURCES
) -> Picks:
    """Find a run's newest complete checkpoint, preferring one that can be resumed from. A missing folder has none.

    With `valid`, checkpoints are read in full, newest first, and the first that is sound is taken.
    """
    if not lexists(as_path(run)):
        return Picks((), (Note("not_found", f"{as_path(run)} does not exist"),), found=False)
    found = find_runs(run, patterns, None, resources, need="saves" if valid else "newest")
    only = found.only_run(ONE_RUN)
    notes = [*found.notes, *found.doubt_notes]
    if only is not None and valid:
        only = _without_unsound_newest(only, resources, notes)
    entry = ranking.newest(only) if only else None
    if only is not None:
        _require_readable(only.entries[only.entries.index(entry) + 1 :] if entry else only.entries, "the newest")
        notes += _passed_over(only, entry)
    if only is None or entry is None:
        return Picks((), (*notes, _why_none(found.path, only, valid)), found=False)
    rivals = tuple(ranking.rivals_of(only, entry))
    notes += [Note("saved_together", f"{path} was saved at the same point") for path in rivals[:3]]
    notes += () if valid else _nan_scores(only, entry)
    return Picks((Pick(entry),), tuple(notes), rivals=rivals)


def _without_unsound_newest(run: Run, resources: Resources, notes: list[Note]) -> Run:
    from ckpttool.ops.soundness import Soundness

    soundness, unsound = Soundness(resources), []
    # A base model that lies in the run does not come into question once the run's own saves are out of it.
    rivals = {entry.path for entry in ranking.contenders(run)}
    run = replace(run, entries=tuple(e for e in run.entries if e.path in rivals or e.status != "complete"))
    while (entry := ranking.newest(run)) is not None and (flaw := soundness.flaw_of(entry)) is not None:
        if flaw.error is not None and not isinstance(flaw.error, DamagedError):
            raise flaw.error
        unsound.append(Note(flaw.cause, f"passed over {entry.path}, which is not sound: {flaw.detail}"))
        # A copy has the same weights, and must not come up in its place.
        run = replace(run, entries=tuple(e for e in run.entries if entry.path not in (e.path, e.copy_of)))
    if len(unsound) > _MOST_PASSED_OVER:
        unsound[1:-1] = [Note("passed_over", f"passed over {len(unsound) - 2:,} more that are not sound")]
    notes += unsound
    return run


def _require_readable(entries: Sequence[Entry], what: str) -> None:
    """What is closed to us is neither damaged nor absent, and no other checkpoint may be given in its place."""
    for entry in entries:
        if entry.is_own and entry.is_closed and (error := entry.error):
            raise type(error)(error.path, error.cause, f"{error.detail}, and {entry.name} may be {what}", error.remedy)


def _why_none(path: Path, run: Run | None, valid: bool) -> Note:
    if run is not None and (whole := ranking.contenders(run)):
        return Note(
            "no_order",
            f"no step or epoch shows which checkpoint in {path} is the newest: {some([entry.name for entry in whole])}",
        )
    return Note("no_checkpoint", f"{path} has no {'sound' if valid else 'complete'} checkpoint")


def _nan_scores(run: Run, entry: Entry) -> Iterator[Note]:
    scores = {**parse_name(entry.name).metrics, **entry.metrics}
    for metric in [metric for metric, value in scores.items() if math.isnan(value)][:1]:
        yield Note("nan_score", f"its {metric} is NaN; `ckpttool latest --valid {run.path}` gives the newest sound one")


def _passed_over(run: Run, chosen: Entry | None) -> Iterator[Note]:
    after = run.entries[run.entries.index(chosen) + 1 :] if chosen else run.entries
    later = [each for each in after if each.is_own and (not chosen or each.position != chosen.position)]
    for entry in later[-_MOST_PASSED_OVER:]:
        if entry.status != "complete":
            yield Note(entry.status, f"passed over {entry.path}, which is {entry.condition}: {entry.why}")
        elif chosen is not None and entry.has_weights and entry.position is not None:
            why = "belongs to a series that ended earlier" if entry.resumable else "is newer but cannot be resumed from"
            yield Note("passed_over", f"passed over {entry.path}, which {why}")
    if chosen is not None and chosen.is_own:
        line = [entry for entry in run.series()[chosen.series] if entry.status == "complete"]
        for entry in written_later(line)[-1:]:
            text = f"{entry.path} has a lower step but was written later: another training may have used the folder"
            yield Note("folder_reused", text)


@stops_at_outage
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
    notes, all_found = notes_of(runs, (*found.notes, *found.doubt_notes)), True
    _require_readable([entry for each in runs for entry in each.entries], "the best")
    metrics: Sequence[str | None] = [metric] if metric is None or isinstance(metric, str) else metric
    for each in metrics or [None]:
        winners, remarks = choose_best(found.path, runs, each, mode, min_step)
        picks += winners[:top]
        notes += remarks
        all_found = all_found and bool(winners)
    return Picks(tuple(picks), tuple(notes), all_found, len(metrics) or 1)


def _one_series(found: Survey) -> tuple[Run, list[Entry]]:
    """The checkpoints to combine: those of the series that the newest one is in."""
    only = found.only_run(ONE_RUN)
    if only is None or (newest := ranking.newest(only)) is None:
        raise RefusedError(found.path, "no_checkpoint", "it has no complete checkpoint", "See `ckpttool ls`")
    _require_readable(only.entries, "among them")
    return only, [entry for entry in ranking.contenders(only) if entry.series == newest.series]


def _require_count(run: Run, entries: Sequence[Entry], count: int, what: str) -> None:
    if len(entries) < count:
        detail = f"{count:,} checkpoints were asked for, and it has {len(entries):,} {what}"
        raise RefusedError(run.path, "too_few_checkpoints", detail, "Ask for fewer")


def newest_paths(found: Survey, count: int) -> list[Path]:
    """A run's newest checkpoints, oldest first."""
    only, entries = _one_series(found)
    _require_count(only, entries, count, "complete ones in its newest series")
    return [entry.path for entry in entries[-count:]]


def best_paths(found: Survey, count: int, metric: str | None, mode: Mode | None) -> list[Path]:
    """A run's best checkpoints, oldest first."""
    only, entries = _one_series(found)
    objective = ranking.choose_objective(only.path, [only], metric, mode)
    winners = ranking.ranked(entries, objective) if objective else []
    _require_count(only, winners, count, "with a score")
    return [entry.path for entry in entries if entry in winners[:count]]
