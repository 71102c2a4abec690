"""From saves to series: which candidates are checkpoints, of what kind, and whose names differ only in counters.

Only names and headers are used. A series can be put in order; whether it may be pruned is decided in `evidence`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.adapters.common.filenames import (
    NameFacts,
    Number,
    before_versioning,
    has_checkpoint_ending,
    names_another_format,
    names_data,
    names_only_a_checkpoint,
    numbers_in,
    parse_name,
    special_kind,
    with_numbers,
    without_temporary_ending,
)
from ckpttool.adapters.registry import adapter_of, all_adapters
from ckpttool.model.errors import DamagedError
from ckpttool.model.phrases import plural
from ckpttool.model.run import Doubt, Entry, Naming
from ckpttool.runs.counters import Alike, alike_names
from ckpttool.runs.examine import Candidate
from ckpttool.runs.patterns import Pattern


@dataclass(frozen=True)
class Sorted:
    members: list[Candidate]  # The checkpoints, with kind, series and number set.
    doubts: list[Doubt]  # The files that only look like a series.


def sort_into_series(candidates: Sequence[Candidate], patterns: Sequence[Pattern], run: Path) -> Sorted:
    vouched: list[Candidate] = []
    rest = list(candidates)
    for pattern in patterns:
        declared, rest = _declared(rest, pattern)
        vouched += declared
    rest, exports = _without_exports(_without_unlikely_layouts(rest), vouched)
    vouched += [_laid_out(each) for each in rest if each.save is not None]
    rest = [each for each in rest if each.save is None]
    versioned = {before_versioning(each.name) for each in rest}
    named = [_with_kind(each, versioned) for each in rest if _may_be_checkpoint(each)]
    named = [each for group in alike_names(named) for each in _numbered(group)]
    readable = {each.entry.series for each in (*vouched, *named) if each.summary is not None} - {""}
    members = [*vouched, *(each for each in named if _belongs(each, readable))]
    listed = {each.entry.path for each in members}
    strangers = [each for each in rest if each.entry.path not in listed]
    return Sorted(members, [*_unordered(members, run), *_not_checkpoints(strangers, run), *_exported(exports, run)])


def _placed(candidate: Candidate, named: Naming, **fields: object) -> Candidate:
    """With the counters of its name where it records none."""
    entry = candidate.entry
    return candidate.having(
        step=named.step if entry.step is None else entry.step,
        epoch=named.epoch if entry.epoch is None else entry.epoch,
        number=next((value for value in (named.step, named.epoch, named.count) if value is not None), None),
        naming=named,
        **fields,
    )


def _declared(candidates: Sequence[Candidate], pattern: Pattern) -> tuple[list[Candidate], list[Candidate]]:
    """Those that the pattern names, by any of their files, and the others."""
    matched: list[tuple[Candidate, str, NameFacts]] = []
    rest = []
    for each in candidates:
        names = (Path(each.name).name, each.name, *(other.path.name for other in each.entry.companions))
        found = next(((each, name, facts) for name in names if (facts := pattern.match(name))), None)
        if found is not None and (each.summary is None or each.roles or each.lost_leader):
            matched.append(found)
        else:
            rest.append(each)
    # If `*` stands for two models of one moment, each is a series; if for a date or a score, there is one.
    is_mixed = len({(facts.step, facts.epoch, facts.count) for _, _, facts in matched}) < len(matched)
    declared = []
    for each, name, facts in matched:
        kind = special_kind(each.name)
        varying = [*facts.numbers, *(n for n in numbers_in(name) if n.meaning == "score")]
        declared.append(
            _placed(
                each if each.save else each.having(step=each.entry.contents.step, epoch=each.entry.contents.epoch),
                Naming("pattern", facts.step, facts.epoch, facts.count, pattern.text),
                kind="numbered" if kind is None or kind == special_kind(pattern.text) else kind,
                series=with_numbers(name, dict.fromkeys(varying, "N")) if is_mixed else pattern.text,
            )
        )
    return declared, rest


def _without_exports(
    candidates: Sequence[Candidate], declared: Sequence[Candidate]
) -> tuple[list[Candidate], list[Candidate]]:
    """The others, and the exports that lie beside real checkpoints."""
    suffixes = tuple(suffix for adapter in all_adapters() if adapter.is_export for suffix in adapter.suffixes)

    def is_export(each: Candidate) -> bool:
        return adapter_of(each.summary).is_export if each.summary else each.name.endswith(suffixes)

    if not any(each.entry.contents.is_model and not is_export(each) for each in (*candidates, *declared)):
        return list(candidates), []
    return [each for each in candidates if not is_export(each)], [each for each in candidates if is_export(each)]


def _without_unlikely_layouts(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A framework's custom may take a bare number for the epoch. Where the headers belie that, it is none."""
    assumed: dict[str, list[Entry]] = {}
    for each in candidates:
        if each.save is not None and each.save.is_assumed and each.entry.status == "complete":
            assumed.setdefault(each.save.series, []).append(each.entry)
    unlikely = {series for series, entries in assumed.items() if _are_other_models(entries)}
    return [
        replace(each.having(epoch=None), save=None) if each.save and each.save.series in unlikely else each
        for each in candidates
    ]


def _are_other_models(entries: Sequence[Entry]) -> bool:
    """As `unet_256` and `unet_512` are."""
    numbers = {entry.epoch or 0 for entry in entries}
    lengths = {entry.contents.step / entry.epoch for entry in entries if entry.contents.step and entry.epoch}
    if len({entry.contents.structure for entry in entries}) > 1:
        return True
    if any(number + 1 in numbers for number in numbers):
        return False
    return len(lengths) > 1 if lengths else all(number and number % 16 == 0 for number in numbers)


def _laid_out(candidate: Candidate) -> Candidate:
    assert candidate.save is not None
    save, said = candidate.save, parse_name(candidate.name)
    numbers = [n for n in numbers_in(candidate.name) if n.meaning in ("step", "epoch", "count", "integer", "date")]
    is_several_files = len(candidate.entry.files) > 1 or candidate.entry.is_folder
    says_unit = said.step is not None or said.epoch is not None
    is_bare = save.is_assumed and save.step is None and save.epoch is None  # Such as `1000/`: it only gives an order.
    named = Naming(
        "none"
        if is_bare
        else "layout"
        if is_several_files and not save.is_assumed
        else "unit"
        if says_unit
        else "hint",
        save.step,
        save.epoch,
        said.counter if said.counter is not None or not numbers or save.series == candidate.name else numbers[-1].value,
        _layout_pattern(candidate.name, save.step, save.epoch, numbers),
    )
    has_number = (named.step, named.epoch, named.count) != (None, None, None)
    kind = special_kind(candidate.name) or ("numbered" if has_number else "unnumbered")
    return _placed(candidate, named, kind=kind, series=save.series)


def _layout_pattern(name: str, step: float | None, epoch: float | None, numbers: Sequence[Number]) -> str:
    counter = next((n for n in numbers[::-1] if n.value == (epoch if step is None else step)), None)
    texts = {n: "*" for n in numbers_in(name) if n.meaning in ("step", "epoch", "score", "decimal")}
    if (counter := counter or (numbers[-1] if numbers else None)) is None:
        return ""
    unit = "date" if counter.meaning == "date" else "epoch" if step is None and epoch is not None else "step"
    return with_numbers(name, texts | {counter: f"{{{unit}}}"})


def _may_be_checkpoint(candidate: Candidate) -> bool:
    """Tensors alone do not make a checkpoint: scripts also save features, predictions and statistics."""
    summary, name = candidate.summary, candidate.name
    if candidate.lost_leader or (summary is not None and (summary.optimizers or candidate.entry.was_resumable)):
        return True
    if names_data(name):  # But `output/` and `results/` are also where a script saves its one model.
        return candidate.entry.is_folder and candidate.entry.contents.is_model and not numbers_in(name)
    if summary is None or summary.problems:
        return True
    if not candidate.entry.has_weights:
        return False
    return not summary.loose or (names_only_a_checkpoint(name) and not candidate.entry.is_folder)


def _with_kind(candidate: Candidate, versioned: set[str | None]) -> Candidate:
    kind = special_kind(candidate.name)
    is_one_of_several = kind == "final" and candidate.name in versioned
    return candidate.having(kind="unnumbered" if kind is None or is_one_of_several else kind)


def _numbered(group: Alike) -> Iterator[Candidate]:
    for each in group.members:
        named = group.naming_of(each)
        if named is None:
            yield each
        elif each.entry.kind == "unnumbered":
            yield _placed(each, named, kind="numbered", series=group.series_of(each))
        else:
            yield _placed(each, named)


def _belongs(candidate: Candidate, readable_series: set[str]) -> bool:
    """What cannot be read is taken for a broken checkpoint only on the word of its name or of its siblings."""
    entry = candidate.entry
    if candidate.summary is not None:
        return entry.has_weights or entry.status != "complete" or entry.kind == "numbered"
    if entry.series in readable_series:
        return True
    if entry.is_folder:  # Only one that an adapter claimed, and then failed to read.
        return entry.error is not None and entry.error.cause != "not_a_checkpoint"
    is_named = entry.kind != "unnumbered" or isinstance(entry.error, DamagedError)
    return is_named and has_checkpoint_ending(without_temporary_ending(candidate.name))


def _unordered(members: Sequence[Candidate], run: Path) -> Iterator[Doubt]:
    """Checkpoints whose names are alike, and of which no two are in one series."""
    has_numbered = any(each.entry.kind == "numbered" for each in members)
    for group in alike_names([each for each in members if each.entry.naming.basis != "pattern"]):
        first, series = group.members[0].entry, [each.entry.series for each in group.members if each.entry.series]
        if len(group.members) < 2 or len(set(series)) < len(series):
            continue
        if first.kind == "numbered":
            yield _doubt(group, run, "names_differ", "their names differ in more than a step, an epoch and scores")
        elif first.kind == "unnumbered" and group.is_labelled:
            yield _doubt(group, run, "labelled", "their names suggest separate models, such as folds or seeds")
        elif first.kind == "unnumbered":
            yield _doubt(group, run, "no_counter", "the number in their names may not be a step or an epoch")
        elif not has_numbered and len(group.members) > 3:  # An experiment may well be called `final_run`.
            yield _doubt(group, run, "protected_names", f"each is named like a {first.kind} checkpoint")


def _not_checkpoints(strangers: Sequence[Candidate], run: Path) -> Iterator[Doubt]:
    """Files that are named as saves are, and are not listed, are not passed over in silence."""
    for group in alike_names([each for each in strangers if parse_name(each.name).counter is not None]):
        first, count = group.members[0], len(group.members)
        if count > 1 and first.roles:
            yield _doubt(group, run, "no_model", "their tensors do not look like a model's")
        elif count > 1 and first.summary is None and names_another_format(first.name):
            reason = f"the {plural(count, 'file')} cannot be read, and are not listed: {first.entry.why}"
            yield replace(_doubt(group, run, "unknown_format", reason), pattern="")


def _exported(exports: Sequence[Candidate], run: Path) -> Iterator[Doubt]:
    for group in alike_names(exports):
        if len(group.members) > 1:
            yield _doubt(
                group, run, "exports", "they look like exports, as the checkpoints beside them have another format"
            )


def _doubt(group: Alike, run: Path, cause: str, reason: str) -> Doubt:
    return Doubt(run, group.title, tuple(each.entry for each in group.members), cause, reason, group.guessed_pattern)
