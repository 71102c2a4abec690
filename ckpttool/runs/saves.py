"""From files to saves: all that was written at one moment is one candidate, led by the file with the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations

from ckpttool.adapters.common import companions
from ckpttool.adapters.common.companions import Label, label_of
from ckpttool.adapters.common.filenames import (
    is_temporary,
    names_data,
    numbers_in,
    parse_name,
    special_kind,
    with_numbers,
)
from ckpttool.adapters.common.vocabulary import words
from ckpttool.model.errors import DamagedError
from ckpttool.model.run import Companion, Contents, Entry, Part
from ckpttool.runs.completeness import NEW_NORM
from ckpttool.runs.examine import Candidate, deciding_error, with_files

# Files were written together if they are this much closer in time than one save is to the next.
_LOCKSTEP = 0.1
_ONE_MOMENT_SECONDS = 3600
_MAX_STREAMS = 12  # With more kinds of name than this, a folder holds many runs and not the parts of one.


@dataclass(frozen=True, eq=False)
class _File:
    candidate: Candidate
    label: Label

    @property
    def stream(self) -> str:
        """The same for the files that play one part in successive saves."""
        name, counter = self.label.name, self.label.counter
        return with_numbers(name, {n: "#" for n in numbers_in(name) if n == counter or n.meaning == "score"})


@dataclass(frozen=True)
class _Pairing:
    leader: _File
    companion: _File
    part: Part


def as_saves(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates, with each companion joined to its leader. What an adapter has grouped stays as it is."""
    files = [_File(each, label_of(each.name)) for each in candidates if _may_be_paired(each)]
    pairings = _regular(list(_paired_by_name(files)), files)
    taken = {each.companion for each in pairings}
    pairings += _paired_by_contents([file for file in files if file not in taken], {p.leader for p in pairings})
    saves = {each.entry.path: each for each in candidates}
    for each in pairings:
        path = each.leader.candidate.entry.path
        saves[path] = _joined(saves[path], saves.pop(each.companion.candidate.entry.path), each.part)
    examples = {each.companion.stream: each for each in pairings if each.companion.label.counter}
    for file in files:
        if file.candidate.entry.path in saves and (example := examples.get(file.stream)):
            saves[file.candidate.entry.path] = _without_its_leader(file, example.leader.label)
    return list(saves.values())


def _may_be_paired(candidate: Candidate) -> bool:
    is_a_set = candidate.save is not None and len(candidate.save.files) > 1
    return not is_a_set and not is_temporary(candidate.entry.path.name)


def _could_lead(file: _File) -> bool:
    entry = file.candidate.entry
    return entry.contents.is_model or (isinstance(entry.error, DamagedError) and not names_data(entry.name))


def _paired_by_name(files: Sequence[_File]) -> Iterator[_Pairing]:
    leaders: dict[float | None, dict[Label, _File]] = {}
    for file in files:
        if file.label.part is None and _could_lead(file):
            leaders.setdefault(file.label.count, {})[file.label] = file
    for file in files:
        if file.label.part is not None and (rivals := leaders.get(file.label.count)):
            label = companions.leader_among(list(rivals), file.label)
            if label is not None and _bears_out(file, rivals[label]):
                yield _Pairing(rivals[label], file, file.label.part)


def _bears_out(file: _File, leader: _File) -> bool:
    ours, theirs, label = file.candidate, leader.candidate, file.label
    if ours.summary is None:
        return label.names_a_moment and (label.is_declared or _is_broken_here(ours))
    if not companions.plays_its_part(label, ours.summary, ours.roles, leader.label):
        return False
    if theirs.summary is None:
        return label.names_a_moment
    return companions.are_of_one_moment(theirs.summary, ours.summary, label.names_a_moment)


def _is_another_training(pairing: _Pairing) -> bool:
    """Weights that were trained or scored by themselves are a model of their own, whatever their name."""
    other, leader, label = pairing.companion.candidate.entry, pairing.leader.candidate.entry, pairing.companion.label
    ours, theirs = other.contents, leader.contents
    if pairing.part == "state" or other.status != "complete" or leader.status != "complete":
        return False
    if any(theirs.settings.get(key, value) != value for key, value in ours.settings.items()):
        return True
    if label.part == "piece":
        return "-of-" in label.name and ours.structure == theirs.structure
    scores, leaders = ([*parse_name(each.name).metrics.items(), *each.metrics.items()] for each in (other, leader))
    own = [name for name, value in scores if all(value != each for _, each in leaders)]
    # Each half of a GAN has a training loss of its own, by which nobody chooses a best.
    return any(label.part == "ema" or "loss" not in words(name) or "val" in name for name in own)


def _is_broken_here(candidate: Candidate) -> bool:
    error = candidate.entry.error
    return isinstance(error, DamagedError) or (error is not None and error.cause in ("permission_denied", "archived"))


def _regular(pairings: Sequence[_Pairing], files: Sequence[_File]) -> list[_Pairing]:
    """Without other trainings' files, and those that only some saves have: with those saves, the last would go."""
    counts: dict[str, list[float]] = {}
    for file in files:
        counts.setdefault(file.stream, []).append(file.label.count or 0)
    # One pair that was written together speaks for its streams: a file may have been copied again since.
    streams = {(each.companion.stream, each.leader.stream): each for each in pairings if _is_of_one_time(each)}
    regular = {key for key, each in streams.items() if _keeps_up(each, counts[key[0]], counts[key[1]])}
    regular -= {(each.companion.stream, each.leader.stream) for each in pairings if _is_another_training(each)}
    return [each for each in pairings if (each.companion.stream, each.leader.stream) in regular]


def _is_of_one_time(pairing: _Pairing) -> bool:
    gap = pairing.companion.candidate.entry.modified - pairing.leader.candidate.entry.modified
    return pairing.part == "state" or abs(gap) <= _ONE_MOMENT_SECONDS


def _keeps_up(example: _Pairing, counts: Sequence[float], leaders: Sequence[float]) -> bool:
    companion = example.companion.candidate
    if example.part == "state":  # One by itself may be somebody's notes, unless it is plainly an optimizer's.
        is_plain = example.companion.label.is_declared or (companion.summary and companion.summary.optimizers)
        return len(counts) > 1 or len(leaders) <= 2 or bool(is_plain) or "optimizer" in companion.roles
    missed = [count for count in set(leaders) - set(counts) if count > min(counts)]
    return len(missed) < min(NEW_NORM, len(counts) + 1) and (len(counts) > 1 or len(leaders) <= 2)


def _paired_by_contents(files: Sequence[_File], leaders: set[_File]) -> list[_Pairing]:
    """Names that say nothing of parts, but that were written in step with one model's and hold something else."""
    streams: dict[str, dict[float, _File]] = {}
    for file in files:
        if file.label.count is not None and special_kind(file.label.name) is None:
            streams.setdefault(file.stream, {})[file.label.count] = file
    long = [stream for stream in streams.values() if len(stream) > 1]
    options: dict[_File, list[_Pairing]] = {}
    for leading, other in permutations(long, 2) if len(long) <= _MAX_STREAMS else ():
        pairs = [(leading[count], other[count]) for count in sorted(leading.keys() & other.keys())]
        is_in_step = len(pairs) > 1 and len(pairs) >= max(len(leading), len(other)) - 1
        if is_in_step and leaders.isdisjoint(other.values()) and (part := _part_shown(pairs)):
            for leader, file in pairs:
                options.setdefault(file, []).append(_Pairing(leader, file, part))
    plain = ([each for each in found if each.leader not in options] for found in options.values())
    return [found[0] for found in plain if len(found) == 1]


def _part_shown(pairs: Sequence[tuple[_File, _File]]) -> Part | None:
    """What the second files are to the first, going by the oldest pair and by when all of them were written."""
    leader, other = (file.candidate for file in pairs[0])
    if not leader.entry.contents.is_model or leader.summary is None or other.summary is None:
        return None
    if not companions.are_of_one_moment(leader.summary, other.summary, True):
        return None
    if not other.entry.contents.is_model:
        return "state" if other.summary.optimizers and not leader.summary.optimizers else None
    is_another_model = leader.entry.contents.structure != other.entry.contents.structure
    is_rival = bool(other.entry.metrics) or leader.entry.contents.settings != other.entry.contents.settings
    times = [(a.candidate.entry.modified, b.candidate.entry.modified) for a, b in pairs]
    shortest = min(later - earlier for (earlier, _), (later, _) in pairwise(times))
    is_lockstep = shortest > 1 and all(abs(a - b) < shortest * _LOCKSTEP for a, b in times)
    is_first = (times[0][0], leader.name) < (times[0][1], other.name)
    return "network" if is_another_model and is_lockstep and is_first and not is_rival else None


def _joined(leader: Candidate, companion: Candidate, part: Part) -> Candidate:
    ours, theirs = leader.entry, companion.entry
    # A companion is written after its leader, so it is deleted before it.
    entry = replace(
        with_files(ours, [file for file in theirs.files if file not in ours.files]),
        folders=(*ours.folders, *theirs.folders),
        companions=(*ours.companions, Companion(theirs.path, part)),
        contents=replace(ours.contents, other_files=(*ours.contents.other_files, *theirs.contents.other_files)),
    )
    entry = _with_counters_of(entry, theirs.contents)
    if part == "state" and companion.summary is not None:
        has_optimizer = "optimizer" in companion.roles or bool(companion.summary.optimizers)
        settings = {**theirs.contents.settings, **ours.contents.settings}
        entry = replace(
            entry,
            metrics={**theirs.metrics, **ours.metrics},
            resumable=ours.status == "complete" and not ours.stripped and (ours.resumable or has_optimizer),
            contents=replace(
                entry.contents, settings=settings, updates=ours.contents.updates or theirs.contents.updates
            ),
        )
    # A declared companion, such as a replay buffer, need not be in any format that we read.
    is_broken = theirs.status == "incomplete" or (theirs.error and (companion.summary or _is_broken_here(companion)))
    return replace(leader, entry=_broken_by(entry, theirs) if is_broken else entry)


def _with_counters_of(entry: Entry, other: Contents) -> Entry:
    own = entry.contents
    step, epoch = (other.step if own.step is None else own.step), (other.epoch if own.epoch is None else own.epoch)
    return replace(
        entry,
        step=entry.step if step is None else step,
        epoch=entry.epoch if epoch is None else epoch,
        contents=replace(own, step=step, epoch=epoch),
    )


def _broken_by(entry: Entry, companion: Entry) -> Entry:
    return replace(
        entry,
        status=companion.status if entry.status == "complete" else entry.status,
        why=entry.why or f"{companion.name}: {companion.why}",
        error=deciding_error([each for each in (entry.error, companion.error) if each is not None]),
        resumable=False,
    )


def _without_its_leader(file: _File, example: Label) -> Candidate:
    """A companion that is alone is what is left, or all that was written, of a save in its leaders' series."""
    name, counter = file.label.name, file.label.counter
    if counter is None or example.counter is None:
        return file.candidate
    leader = with_numbers(example.name, {example.counter: name[slice(*counter.span)]})
    return replace(file.candidate.unfinished(f"it has no {leader}"), lost_leader=leader)
