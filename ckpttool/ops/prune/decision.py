"""Which checkpoints of a run stay, and why. `decide` is a pure function: it reads no file and no clock."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.model.notes import Note
from ckpttool.model.run import Entry, Run
from ckpttool.ops.prune import optimizers, protection, rules
from ckpttool.ops.prune.links import Link
from ckpttool.ops.prune.optimizers import OptimizerChoice
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.rules import Keep
from ckpttool.runs.ranking import Objective, ranked
from ckpttool.runs.trainings import Training


@dataclass(frozen=True, kw_only=True)
class Case:
    """All that is known of a run when it is decided."""

    run: Run
    trainings: Mapping[Path, Training]  # By save.
    policy: Policy
    objectives: Sequence[Objective] = ()
    now: float
    links: Sequence[Link] = ()
    doubted: frozenset[Path] = frozenset()  # Whose names and headers alone raise a doubt.
    ruined: Mapping[Path, str] = field(default_factory=dict)  # The whole saves found not sound so far, and why.


@dataclass(frozen=True)
class Decision:
    reasons: Mapping[Path, Sequence[str]]  # Every checkpoint that stays. The run's others go.
    relied_on: Sequence[Entry] = ()  # Those that stay in place of one that goes. They must be sound.
    warnings: tuple[Note, ...] = ()
    optimizers: OptimizerChoice = field(default_factory=OptimizerChoice)


def decide(case: Case) -> Decision:
    by_training: dict[Training | None, list[Entry]] = {}
    for entry in case.run.entries:
        by_training.setdefault(case.trainings.get(entry.path), []).append(entry)
    protected = list(protection.protected(case.run, case.policy))
    kept = list(_outside_trainings(case, by_training.pop(None, [])))
    warnings: list[Note] = []
    for training, members in by_training.items():
        assert training is not None
        if training.evidence.level == "doubtful":
            kept += [
                Keep(entry, f"doubtful: {training.evidence.reason}") for entry in members if entry.kind == "numbered"
            ]
        else:
            kept += _of_training(case, members, protected, len(by_training) == 1, warnings)
    kept += protected
    kept += [
        Keep(e, "may not belong to one training")
        for e in case.run.entries
        if e.path in case.doubted and e.kind != "unnumbered"
    ]
    kept += _saved_with_a_fallback(case, kept)
    reasons = _reasons(kept)
    while needed := list(protection.needed_by_others(case.run, reasons, case.links)):
        reasons |= _reasons(needed)
    relied_on = {k.entry.path: k.entry for k in kept if any(each.path not in reasons for each in k.stands_for)}
    choice = _optimizer_choice(case, by_training, reasons)
    relied_on |= {entry.path: entry for entries in choice.losing.values() for entry in entries}
    return Decision(reasons, list(relied_on.values()), tuple(warnings), choice)


def _optimizer_choice(
    case: Case, by_training: Mapping[Training | None, Sequence[Entry]], staying: Container[Path]
) -> OptimizerChoice:
    """Stripping needs the evidence that deleting does."""
    if case.policy.keep_optimizer is None:
        return OptimizerChoice()
    trainings = [
        [e for e in members if e.path in staying and e.status == "complete" and e.path not in case.doubted]
        for training, members in by_training.items()
        if training is not None and training.evidence.level != "doubtful"
    ]
    return optimizers.choose(case.run, trainings, case.policy, case.ruined, case.links)


def _reasons(kept: Iterable[Keep]) -> dict[Path, list[str]]:
    reasons: dict[Path, dict[str, None]] = {}
    for each in kept:
        reasons.setdefault(each.entry.path, {})[each.reason] = None
    return {path: list(texts) for path, texts in reasons.items()}


def _outside_trainings(case: Case, entries: Sequence[Entry]) -> Iterator[Keep]:
    yield from (Keep(entry, "not in a numbered series") for entry in entries if entry.kind == "numbered")
    yield from _broken(case, entries, [])


def _broken(case: Case, members: Sequence[Entry], whole: Sequence[Entry]) -> Iterator[Keep]:
    smallest = min(whole, key=lambda each: each.bytes, default=None)
    for entry in members:
        if entry.status != "complete" and (why := protection.spares_broken(entry, smallest, case.policy, case.now)):
            yield Keep(entry, f"{entry.status}, {why}")


def _of_training(
    case: Case, members: Sequence[Entry], so_far: Sequence[Keep], is_only_one: bool, warnings: list[Note]
) -> list[Keep]:
    policy = case.policy
    line = [entry for entry in members if entry.is_own and entry.status == "complete"]
    line = sorted(line, key=lambda entry: entry.modified) if policy.order == "time" else line
    sound = [entry for entry in line if entry.path not in case.ruined]
    kept = [*_beside_ruined(case, line, sound), *rules.by_rules(sound, policy, case.objectives)]
    if policy.keep == 0 and (stand_in := _stand_in(case, members, [*kept, *so_far], is_only_one)):
        kept.append(replace(stand_in, stands_for=line))
    elif policy.keep == 0:
        kept += [Keep(entry, "newest sound one: nothing else would stay", line) for entry in sound[-1:]]
        kept += rules.last_written(sound, policy)
    else:
        staying = {each.entry.path for each in (*kept, *so_far)}
        later = list(rules.last_written(sound, policy))
        if any(each.entry.path not in staying for each in later):
            kept += later
            warnings.append(_reused(later[0].entry, sound[-1]))
    if not policy.delete_all:
        kept += protection.holding_other_files([entry for entry in members if entry.kind == "numbered"])
    return [*kept, *_broken(case, members, line)]


def _beside_ruined(case: Case, line: Sequence[Entry], sound: Sequence[Entry]) -> Iterator[Keep]:
    """A ruined save fills no slot. One that would have filled one stays as well, to be looked into."""
    if len(sound) == len(line):
        return
    if sound and line[-1].path in case.ruined and case.policy.keep != 0:
        yield Keep(sound[-1], f"newest sound one: {line[-1].name} has {case.ruined[line[-1].path]}", line)
    for each in rules.by_rules(line, case.policy, case.objectives):
        if each.entry.path in case.ruined:
            yield Keep(each.entry, f"not sound, so kept for you to look into: {case.ruined[each.entry.path]}")
    if not sound:
        yield from (Keep(entry, "no save of its training is sound") for entry in line)
    elif not any(entry.resumable for entry in sound) and case.policy.keep != 0:
        yield from (Keep(entry, "no sound save can be resumed from") for entry in line if entry.resumable)


def _stand_in(case: Case, members: Sequence[Entry], kept: Sequence[Keep], is_only_one: bool) -> Keep | None:
    """With --keep 0, a best file or a final model will do in place of a training's newest save."""
    own, models = {entry.path for entry in members}, {entry.contents.structure for entry in members}
    for each in kept:
        entry = each.entry
        is_alike = entry.kind != "unnumbered" and entry.contents.structure in models
        is_of_it = entry.path in own or (is_only_one and is_alike)
        if is_of_it and entry.status == "complete" and entry.has_weights and entry.path not in case.ruined:
            return each
    return None


def _reused(latest: Entry, highest: Entry) -> Note:
    text = (
        f"{latest.path} was written after {highest.name}, which has the highest step: the folder may have been "
        "reused, so the newest by step and by time both stay; choose with --order step or --order time"
    )
    return Note("folder_reused", text)


def _saved_with_a_fallback(case: Case, kept: Sequence[Keep]) -> list[Keep]:
    """Series that could not be shown to be parts of one save may be so all the same.

    So where one series falls back on an older save, or has the only scores, the others keep theirs of that count.
    """
    series, staying = case.run.series(), {each.entry.path for each in kept}
    if len(series) < 2 or case.policy.delete_all:
        return []
    anchors = {e.number: e for members in series.values() for e in _anchors(case, members) if e.path in staying}
    return [
        Keep(entry, f"saved with {anchor.name}")
        for entry in case.run.entries
        if entry.number is not None and (anchor := anchors.get(entry.number)) and entry.path not in staying
        if entry.status == "complete" and entry.series != anchor.series and not (anchor.metrics and entry.metrics)
    ]


def _anchors(case: Case, series: Sequence[Entry]) -> Iterator[Entry]:
    good = [entry for entry in series if entry.status == "complete" and entry.path not in case.ruined]
    if good and good[-1] is not series[-1]:
        yield good[-1]
    for objective in case.objectives if case.policy.drop_unscored else ():
        yield from ranked(good, objective)[:1]
