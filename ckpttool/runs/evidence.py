"""The rule for deletion: which saves one training wrote, and how sure that is. A name suggests; contents decide.

`split` cuts a series into trainings, and `evidence_for` gives each a level. `prune` applies its rules to each training
by itself, and deletes nothing from a doubtful one. Doubt costs disk; a wrong guess costs a model.
docs/performance.md has the measurements behind the thresholds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from ckpttool.adapters.common.filenames import names_only_a_checkpoint
from ckpttool.adapters.common.training_settings import is_learning_rate
from ckpttool.model.phrases import plural
from ckpttool.model.run import Entry
from ckpttool.runs.ordering import CLOCK_JITTER_SECONDS
from ckpttool.runs.samples import Sample

Level = Literal["declared", "recorded", "named", "doubtful"]

# Neighbours in one training correlate by this much. Few values correlate by chance, so they need more.
_LEAST_CORRELATION, _LEAST_CORRELATION_OF_FEW, _STANDARD_ERRORS = 0.3, 0.7, 4
# How much farther a save must be from a path's end than from its start, and than a stride, to have left the path.
_TURNED_BACK, _JUMPED = 1.1, 1.5
_LINES_TRIED = 16  # Of those that were last added to. A save that fits none begins its own.


class _PathLimits(NamedTuple):
    """Models that merely share a start have a reach near 1 and a straightness near -0.5."""

    reach: float  # The distance from first to last, over the median distance of neighbours.
    straightness: float  # The mean cosine of successive moves.
    plain_reach: float  # With this much reach, a training that has converged need not be straight.


_IF_THE_UNIT_IS_NAMED = _PathLimits(1.2, -0.4, 2.0)
_OTHERWISE = _PathLimits(1.3, -0.3, math.inf)


@dataclass(frozen=True)
class Evidence:
    level: Level
    cause: str  # A stable code.
    reason: str


class Sampled(NamedTuple):
    entry: Entry
    sample: Sample


@dataclass
class Line:
    """The saves of one training, oldest first."""

    saves: list[Sampled]
    apart_because: Evidence | None = None  # Why its first save did not go with the one before it in the series.


def split(series: Sequence[Sampled]) -> list[Line]:
    """Some scripts write the current learning rate over the setting. Along one plain path, it is no setting."""
    lines = _lines(series)
    if len(lines) > 1 and len(series) > 3 and len(_lines(list(map(_without_rates, series)))) == 1:
        samples = [each.sample for each in series if not each.sample.is_blank]
        if samples and forms_a_path(samples, _OTHERWISE) and _are_written_in_order(series):
            return [Line(list(series))]
    return lines


def _without_rates(save: Sampled) -> Sampled:
    contents = save.entry.contents
    settings = {key: value for key, value in contents.settings.items() if not is_learning_rate(key)}
    return Sampled(replace(save.entry, contents=replace(contents, settings=settings)), save.sample)


def _are_written_in_order(saves: Sequence[Sampled]) -> bool:
    return all(a.entry.modified <= b.entry.modified + CLOCK_JITTER_SECONDS for a, b in pairwise(saves))


def _lines(series: Sequence[Sampled]) -> list[Line]:
    """Each save, oldest first, continues the nearest training that nothing sets it apart from."""
    lines: list[Line] = []
    for save, after in zip_longest(series, series[1:]):
        tried = [(line, difference(line.saves, save, after)) for line in lines[-_LINES_TRIED:]]
        fitting = [line for line, why in reversed(tried) if why is None]
        if fitting:
            line = min(fitting, key=lambda each: _end_of(each.saves).sample.distance(save.sample))
            line.saves.append(save)
            lines.append(lines.pop(next(index for index, each in enumerate(lines) if each is line)))
        else:
            lines.append(Line([save], tried[-1][1] if tried else None))
    return lines


def difference(line: Sequence[Sampled], save: Sampled, after: Sampled | None) -> Evidence | None:
    """What shows that a save is not the next of these. `after` is the one that follows it in its series."""
    last, end = line[-1].entry.contents, _end_of(line)
    ours = save.entry.contents
    if ours.structure != last.structure:
        return _doubt("other_model", "their tensors differ in names or shapes")
    if key := next((key for key, value in ours.settings.items() if last.settings.get(key, value) != value), None):
        return _doubt("other_settings", f"their {key} differs")
    if end.sample.is_blank or save.sample.is_blank:
        return None
    if not are_related(end.sample, save.sample):
        return _doubt("unrelated_values", "their weights are unrelated")
    if (
        ours.step is not None
        and (ours.step, ours.epoch) == (last.step, last.epoch)
        and end.sample.distance(save.sample)
    ):
        return _doubt("same_step", "they record the same step, but their weights differ")
    if _leaves_the_path(line[0], _before(line, end), end, save, after):
        return _doubt("no_path", "they were trained separately from the same start")
    return None


def are_related(a: Sample, b: Sample) -> bool:
    if (found := a.correlation(b)) is None:
        return True
    correlation, count = found
    return correlation >= min(max(_LEAST_CORRELATION, _STANDARD_ERRORS / math.sqrt(count)), _LEAST_CORRELATION_OF_FEW)


def _end_of(line: Sequence[Sampled]) -> Sampled:
    """The last save whose values say anything: a ruined one does not end its training."""
    return next((save for save in reversed(line) if not save.sample.is_blank), line[-1])


def _before(line: Sequence[Sampled], end: Sampled) -> Sampled | None:
    return next((save for save in reversed(line) if save is not end and not save.sample.is_blank), None)


def _leaves_the_path(
    start: Sampled, before: Sampled | None, end: Sampled, save: Sampled, after: Sampled | None
) -> bool:
    """As a second fine-tuning of one base does: one long jump, back towards the start or between ordinary strides."""
    move = end.sample.distance(save.sample)

    def dwarfs(a: Sampled, b: Sampled) -> bool:
        longer = _gap(end, save) / _gap(a, b) if _gap(a, b) > 0 else 1
        return move > _JUMPED * a.sample.distance(b.sample) * max(longer, 1) > 0

    if before is None or start.sample.is_blank or not dwarfs(before, end):
        return False
    return move > _TURNED_BACK * start.sample.distance(save.sample) or (after is not None and dwarfs(save, after))


def _gap(earlier: Sampled, later: Sampled) -> float:
    return (later.entry.position or 0) - (earlier.entry.position or 0)


def evidence_for(line: Sequence[Sampled]) -> Evidence:
    """For the saves of one line, where no pattern declares them."""
    saves = [each.entry for each in line]
    basis = saves[0].naming.basis
    if not all(save.contents.is_model for save in saves):
        return _doubt("no_model", "their tensors do not look like a model's")
    if axis := _agreeing_counter(saves):
        # Folds that each stopped at an epoch of their own agree with their names too, but are written in any order.
        if len(line) > 2 and not _are_written_in_order(line) and (doubt := _doubt_about_path(line)):
            return doubt
        return Evidence("recorded", "counters_agree", f"the {axis} inside each save matches its name")
    if axis := _contradicting_counter(saves):
        return _doubt("counters_disagree", f"the {axis}s inside them are not in the order of their names")
    rising = _rising_counter(line)
    if basis == "none" and not rising:
        return _doubt("no_counter", "the number in their names may not be a step or an epoch")
    if doubt := _doubt_about_path(line):
        return doubt
    if rising:
        return Evidence("recorded", "counters_rise", f"the {rising} inside each save rises with the number in its name")
    shown = {1: "it is a model", 2: "their weights are related"}.get(len(line), "the weights move on from save to save")
    return Evidence("named", "values_agree", f"the names are numbered like saves, and {shown}")


def _doubt(cause: str, reason: str) -> Evidence:
    return Evidence("doubtful", cause, reason)


def _agreeing_counter(saves: Sequence[Entry]) -> str | None:
    """A counter that each save records: the name's number, one off it, or a fixed multiple of it."""
    for axis in ("step", "epoch"):
        inside = [getattr(save.contents, axis) for save in saves]
        for unit in ("step", "epoch", "count") if None not in inside else ():
            named = [getattr(save.naming, unit) for save in saves]
            if None in named or not _rises(sorted(zip(named, inside, strict=True))):
                continue
            offsets = {a - b for a, b in zip(inside, named, strict=True)}
            if offsets in ({0}, {1}, {-1}) or (saves[0].naming.basis != "none" and _is_multiple(named, inside)):
                return axis
    return None


def _is_multiple(named: Sequence[float], inside: Sequence[float]) -> bool:
    """As steps are of epochs, whether those count from 0 or from 1."""
    for first in (0, 1):
        ratios = [b / (a + first) for a, b in zip(named, inside, strict=True) if a + first]
        if len(ratios) > 1 and math.isclose(min(ratios), max(ratios), rel_tol=1e-3):
            return True
    return False


def _name_order(save: Entry) -> tuple[float, ...]:
    return tuple(number or 0 for number in (save.naming.epoch, save.naming.step, save.naming.count))


def _contradicting_counter(saves: Sequence[Entry]) -> str | None:
    """Many steps are saved within one epoch, and a resume may count epochs anew: only the finest counter can object."""
    by_name = sorted(saves, key=_name_order)
    steps, epochs = ([getattr(save.contents, axis) for save in by_name] for axis in ("step", "epoch"))
    if None not in steps:
        is_in_order = _rises(enumerate(steps)) or (
            None not in epochs and _rises(enumerate(zip(epochs, steps, strict=True)))
        )
        return None if is_in_order or len(set(steps)) == 1 else "step"
    if None not in epochs and by_name[0].naming.step is None:
        must_rise = by_name[0].naming.epoch is not None
        return None if all(a < b or (a == b and not must_rise) for a, b in pairwise(epochs)) else "epoch"
    return None


def _rising_counter(line: Sequence[Sampled]) -> str | None:
    by_name = sorted(line, key=lambda each: _name_order(each.entry))
    counters = {
        "step": [each.entry.contents.step for each in by_name],
        "epoch": [each.entry.contents.epoch for each in by_name],
        "optimizer step": [each.entry.contents.updates for each in by_name],
    }
    return next(
        (name for name, each in counters.items() if each[1:] and None not in each and _rises(enumerate(each))), None
    )


def _rises(pairs: Iterable[tuple[Any, Any]]) -> bool:
    return all(a < c and b < d for (a, b), (c, d) in pairwise(pairs))


def _doubt_about_path(line: Sequence[Sampled]) -> Evidence | None:
    """Along a path, distance grows with the gap. Folds or clients of one base are all about equally far apart."""
    first = line[0].entry
    samples = [each.sample for each in line if not each.sample.is_blank]
    names_its_unit = first.naming.basis in ("layout", "unit")
    if len(line) == 1:
        return None
    if not samples:
        return _doubt("unreadable_values", "their weights cannot be read, or none is sound")
    if len(samples) < 3:
        # `bert_ep3` and `bert_ep5` may be two fine-tunings of those lengths, and two saves show no path.
        is_plain = (
            first.naming.basis == "layout" or first.naming.step is not None or names_only_a_checkpoint(first.name)
        )
        few = _doubt(
            "too_few",
            f"with only {plural(len(samples), 'save')}, the weights cannot show that this is one training",
        )
        return None if names_its_unit and is_plain else few
    if not any(each.distance(samples[0]) for each in samples):  # They may differ where they were not sampled.
        return None if names_its_unit else _doubt("no_path", "their weights seem to be all the same")
    if not forms_a_path(samples, _IF_THE_UNIT_IS_NAMED if names_its_unit else _OTHERWISE):
        return _doubt("no_path", "their weights look like separate fine-tunings or folds, not steps of one training")
    return None


def forms_a_path(samples: Sequence[Sample], limits: _PathLimits) -> bool:
    moved = [samples[0], *(after for before, after in pairwise(samples) if before.distance(after))]
    if len(moved) < 3:
        return False
    strides = [before.distance(after) for before, after in pairwise(moved)]
    chords = [before.distance(after) for before, after in zip(moved, moved[2:], strict=False)]
    reach = moved[0].distance(moved[-1]) / median(strides)
    straightness = fmean(
        (c * c - a * a - b * b) / (2 * a * b) for (a, b), c in zip(pairwise(strides), chords, strict=True)
    )
    return reach >= limits.reach and (straightness >= limits.straightness or reach >= limits.plain_reach)
