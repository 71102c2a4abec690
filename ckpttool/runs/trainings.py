"""From series to trainings: sampling a run's saves, and giving each its training by the rule in `evidence`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.notes import Note
from ckpttool.model.run import Doubt, Entry, Run
from ckpttool.runs.evidence import Evidence, Line, Sampled, are_related, evidence_for, split
from ckpttool.runs.samples import Sample, Sampler

_LONG, _NEIGHBOURS = 32, 4
_DECLARED = Evidence("declared", "pattern", "--pattern says that they are one series")
_WITNESSED = Evidence("declared", "witnessed", "they were written or resumed from by this training")


@dataclass(frozen=True, eq=False)
class Training:
    """The part of a series that one optimisation wrote."""

    series: str
    evidence: Evidence
    saves: tuple[Entry, ...]  # The numbered ones that are whole, oldest first.


@dataclass(frozen=True)
class Trainings:
    of_save: Mapping[Path, Training]  # Also for broken saves and copies, and for best and last files where it is plain.
    doubts: tuple[Doubt, ...]
    warnings: tuple[Note, ...]


def trainings_of(run: Run, sampler: Sampler, witnessed: Collection[Path] = ()) -> Trainings:
    """`witnessed` are saves that the caller knows at first hand to be of one training."""
    of_save: dict[Path, Training] = {}
    doubts: list[Doubt] = []
    warnings: list[Note] = []
    for name, members in run.series().items():
        numbered = [entry for entry in members if entry.kind == "numbered"]
        if not numbered:
            continue
        whole = [entry for entry in members if entry.status == "complete"]
        samples = sampler.of_series(whole) if whole[1:] else [Sample()] * len(whole)
        sampled = list(map(Sampled, whole, samples))
        lines = split([each for each in sampled if each.entry.kind == "numbered"])
        trainings = _with_evidence(name, lines) or [Training(name, _by_name_alone(numbered[0]), ())]
        if numbered[0].naming.basis == "pattern":
            warnings += _objections(run, trainings)
            trainings = [_merged(trainings, _DECLARED, whole)]
        elif known := [each for each in trainings if any(save.path in witnessed for save in each.saves)]:
            trainings = [*(each for each in trainings if each not in known), _merged(known, _WITNESSED, whole)]
        of_save |= _assigned(members, sampled, trainings)
        doubts += _doubts(run, name, numbered, of_save)
    of_save |= {entry.path: of_save[entry.copy_of] for entry in run.entries if entry.copy_of in of_save}
    return Trainings(of_save, tuple(doubts), tuple(warnings))


def _with_evidence(series: str, lines: Sequence[Line]) -> list[Training]:
    """A save that goes with no other of its series is doubtful, for the reason that set it apart."""
    reasons = [line.apart_because for line in lines if line.apart_because is not None]
    return [
        Training(
            series,
            evidence_for(line.saves) if line.saves[1:] or not reasons else line.apart_because or reasons[0],
            tuple(each.entry for each in line.saves),
        )
        for line in lines
    ]


def _by_name_alone(broken: Entry) -> Evidence:
    if broken.naming.basis == "none":
        return Evidence("doubtful", "no_counter", "the number in their names may not be a step or an epoch")
    return Evidence("named", "none_whole", "the names are numbered like saves, and none is complete")


def _merged(trainings: Sequence[Training], evidence: Evidence, in_order: Sequence[Entry]) -> Training:
    paths = {save.path for each in trainings for save in each.saves}
    return Training(trainings[0].series, evidence, tuple(entry for entry in in_order if entry.path in paths))


def _objections(run: Run, trainings: Sequence[Training]) -> Iterator[Note]:
    """Where the contents speak against the user's pattern. That they merely show nothing is no objection."""
    reasons = [
        each.evidence.reason
        for each in trainings
        if each.evidence.cause not in ("too_few", "unreadable_values") and each.evidence.level == "doubtful"
    ]
    if len(trainings) > 1:
        reasons.append(f"their contents show {len(trainings):,} trainings")
    for reason in reasons[:1]:
        text = (
            f"the files like {run.path / trainings[0].series} are pruned as one series, as --pattern says, but {reason}"
        )
        yield Note("pattern_contradicted", text)


def _assigned(
    members: Sequence[Entry], sampled: Sequence[Sampled], trainings: Sequence[Training]
) -> dict[Path, Training]:
    found = {save.path: training for training in trainings for save in training.saves}
    places: dict[Training, list[int]] = {}
    for index, each in enumerate(sampled):
        if each.entry.path in found:
            places.setdefault(found[each.entry.path], []).append(index)
    for index, (entry, sample) in enumerate(sampled):
        if entry.path not in found:  # A best or last file of its own.
            around = sorted(place for own in places.values() for place in _around(own, index))
            if (nearest := _nearest(entry, sample, [sampled[place] for place in around])) is not None:
                found[entry.path] = found[nearest.path]
    # A broken save has no values to go by. It goes with the save before it, or else with the first.
    current = next((found[entry.path] for entry in members if entry.path in found), trainings[0])
    for entry in members:
        if entry.kind == "numbered":
            current = found.setdefault(entry.path, current)
    return found


def _around(places: Sequence[int], place: int) -> Sequence[int]:
    """Along a path, the nearest save is among those next in order. Only a long training is cut down to them."""
    middle = bisect_left(places, place)
    return places[max(middle - _NEIGHBOURS, 0) : middle + _NEIGHBOURS] if len(places) > _LONG else places


def _nearest(entry: Entry, sample: Sample, saves: Sequence[Sampled]) -> Entry | None:
    contents = entry.contents
    kin = [
        each
        for each in saves
        if (each.entry.contents.structure, each.entry.contents.settings) == (contents.structure, contents.settings)
    ]
    nearest = min(reversed(kin), key=lambda each: (each.sample.is_blank, each.sample.distance(sample)), default=None)
    return nearest.entry if nearest is not None and are_related(nearest.sample, sample) else None


def _doubts(run: Run, series: str, numbered: Sequence[Entry], of_save: Mapping[Path, Training]) -> list[Doubt]:
    by_reason: dict[Evidence, list[Entry]] = {}
    for entry in numbered:
        if (evidence := of_save[entry.path].evidence).level == "doubtful":
            by_reason.setdefault(evidence, []).append(entry)
    return [
        Doubt(run.path, series, tuple(entries), why.cause, _about(entries, numbered, why), entries[0].naming.pattern)
        for why, entries in by_reason.items()
    ]


def _about(entries: Sequence[Entry], series: Sequence[Entry], evidence: Evidence) -> str:
    if len(entries) == 1 < len(series):
        return f"{entries[0].name} seems not to belong with the others: {evidence.reason}"
    return evidence.reason
