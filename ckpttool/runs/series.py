"""Deciding which candidates in one folder are checkpoints, of what kind, and in which series."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ckpttool.adapters.common.filenames import NameFacts, has_checkpoint_ending, parse_name
from ckpttool.model.errors import DamagedError
from ckpttool.runs import naming
from ckpttool.runs.examine import Candidate
from ckpttool.runs.naming import Pattern

_Families = dict[str, list[tuple[Candidate, NameFacts]]]


def classify(candidates: Sequence[Candidate], patterns: Sequence[Pattern]) -> tuple[list[Candidate], list[str]]:
    """The candidates that are checkpoints, with kind, series and number set; and notes on the series left alone."""
    if not candidates:  # As in a model's own folder, which `inspect` must be quick on.
        return [], []
    for candidate in candidates:
        candidate.update(log_step=candidate.summary.log_step if candidate.summary else None)
    _withdraw_doubtful_epochs(candidates)
    vouched = [each for each in candidates if _follow_layout(each)]
    taken = set(map(id, vouched))
    for pattern in patterns:
        vouched += _follow_pattern([each for each in candidates if id(each) not in taken], pattern)
        taken = set(map(id, vouched))
    rest = [each for each in candidates if id(each) not in taken and _may_be_checkpoint(each)]
    outlived = {naming.before_clash(each.name) for each in rest}
    for candidate in rest:
        kind = naming.special_kind(candidate.name)
        is_one_of_several = kind == "final" and candidate.name in outlived
        candidate.update(kind="unnumbered" if kind is None or is_one_of_several else kind)
    notes = _number_by_words(rest)
    notes += _number_by_contents([each for each in rest if each.entry.kind == "unnumbered"])
    readable = {each.entry.series for each in rest if each.summary is not None and each.entry.series}
    members = [*vouched, *(each for each in rest if _belongs(each, readable))]
    notes += [*_all_protected(members), *_not_understood([each for each in rest if not _belongs(each, readable)])]
    return members, list(dict.fromkeys(notes))[:3]


def _withdraw_doubtful_epochs(candidates: Sequence[Candidate]) -> None:
    """Such a series is left to the general rules, and to the user's patterns."""
    from ckpttool.runs.doubts import is_doubtful

    assumed: dict[str, list[tuple[Candidate, float]]] = {}
    for each in candidates:
        if each.save is not None and each.save.is_assumed and naming.special_kind(each.name) is None:
            assumed.setdefault(each.save.series, []).append((each, each.save.epoch or 0))
    for members in filter(is_doubtful, assumed.values()):
        for each, _ in members:
            each.save = None
            each.update(epoch=None)


def _take_counters(candidate: Candidate, facts: NameFacts) -> None:
    entry = candidate.entry
    step, epoch = (
        (facts.step if entry.step is None else entry.step),
        (facts.epoch if entry.epoch is None else entry.epoch),
    )
    candidate.update(step=step, epoch=epoch, number=naming.counted_by(facts))


def _follow_layout(candidate: Candidate) -> bool:
    if (save := candidate.save) is None:
        return False
    named = parse_name(candidate.name)
    facts = NameFacts(save.step, save.epoch, naming.counted_by(named))
    kind = naming.special_kind(candidate.name) or ("unnumbered" if naming.counted_by(facts) is None else "numbered")
    _take_counters(candidate, facts)
    candidate.update(kind=kind, series=save.series)
    return True


def _follow_pattern(candidates: Sequence[Candidate], pattern: Pattern) -> list[Candidate]:
    matched = [(each, facts) for each in candidates if (facts := pattern.match(each.name))]
    matched = [(each, facts) for each, facts in matched if each.summary is None or each.has_tensors]
    # If `*` stands for the G and the D of one moment, each is a series; if for a date or a score, there is one.
    is_mixed = len({(facts.step, facts.epoch) for _, facts in matched}) < len(matched)
    for candidate, facts in matched:
        candidate.update(step=candidate.recorded("step"), epoch=candidate.recorded("epoch"))
        _take_counters(candidate, facts)
        kind = naming.special_kind(candidate.name)
        candidate.update(
            kind="numbered" if kind is None or kind == naming.special_kind(pattern.text) else kind,
            series=naming.series_name(candidate.name, facts.spans, True) if is_mixed else pattern.text,
        )
    return [each for each, _ in matched]


def _may_be_checkpoint(candidate: Candidate) -> bool:
    """Tensors alone do not make a checkpoint: scripts also save features, predictions and statistics."""
    summary, name = candidate.summary, candidate.name
    if summary is not None and (summary.optimizers or candidate.entry.resumable):
        return True
    if naming.names_data(name):
        return False
    if summary is None or summary.problems:
        return True
    if not candidate.entry.has_weights:
        return False
    return not summary.loose or (naming.names_only_a_checkpoint(name) and not candidate.entry.is_folder)


def _belongs(candidate: Candidate, readable_series: set[str]) -> bool:
    """What cannot be read is taken for a broken checkpoint only on the word of its name or of its siblings."""
    entry = candidate.entry
    if candidate.summary is not None:
        return entry.has_weights or entry.status != "complete" or entry.kind == "numbered"
    if entry.series in readable_series:
        return True
    is_named = entry.kind != "unnumbered" or isinstance(entry.error, DamagedError)
    if entry.is_folder:  # Only one that an adapter claimed, and then failed to read.
        return entry.error is not None and entry.error.cause != "not_a_checkpoint"
    return is_named and has_checkpoint_ending(candidate.name.removesuffix(".tmp").removesuffix(".part"))


def _number_by_words(candidates: Sequence[Candidate]) -> list[str]:
    """Names that say step, epoch or checkpoint, unless the files themselves show that the number is something else."""
    from ckpttool.runs.doubts import is_contradicted

    families: _Families = {}
    for candidate in candidates:
        facts, name = parse_name(candidate.name), candidate.name
        is_whole_save = "-of-" not in name and not naming.names_length(name, candidate.entry.is_folder)
        if naming.counted_by(facts) is not None and is_whole_save:
            _take_counters(candidate, facts)
            if candidate.entry.kind == "unnumbered":
                families.setdefault(naming.series_name(name, facts.spans, True), []).append((candidate, facts))
    notes, families = [], _joined_by_recorded_step(families)
    for series, members in families.items():
        if is_contradicted([(each, naming.counted_by(facts) or 0) for each, facts in members]):
            notes.append(_suggestion(members[0][0].name, series))
            continue
        # If two files have one number, the decimal in their names is a setting and no score: keep them apart.
        is_mixed = len({(facts.step, facts.epoch, facts.count) for _, facts in members}) < len(members)
        for candidate, facts in members:
            candidate.update(kind="numbered", series=naming.series_name(candidate.name, facts.spans, not is_mixed))
    return [*notes, *_series_of_one(families)]


def _joined_by_recorded_step(families: _Families) -> _Families:
    """`checkpoint_1_500.pt` and `checkpoint_1_900.pt` are one series if each second number is the step inside."""
    widened: dict[str, _Families] = {}
    for series, members in families.items():
        for each, facts in members:
            step = each.recorded("step") if facts.step is None else None
            spans = [span for span, n in naming.whole_numbers(each.name) if n == step and span not in facts.spans]
            if len(members) == 1 and spans:
                wider = replace(facts, step=step, spans=tuple(sorted((*facts.spans, spans[-1]))))
                widened.setdefault(naming.series_name(each.name, wider.spans, True), {})[series] = [(each, wider)]
    joined = dict(families)
    for series, alone in widened.items():
        if len(alone) > 1:
            joined = {name: members for name, members in joined.items() if name not in alone}
            joined[series] = [*joined.get(series, ()), *(member for members in alone.values() for member in members)]
    return joined


def _series_of_one(families: _Families) -> list[str]:
    """A date or another count in the names makes each file a series of its own, in which it is the newest."""
    alike = Counter(re.sub(r"\d+", "*", series) for series, members in families.items() if len(members) == 1)
    return [
        f"the files like {shape} differ in more than their count, so each is kept; if they are one series, give "
        f"--pattern '{shape.replace('N', '{step}', 1).replace('N', '*')}'"
        for shape, count in alike.items()
        if count > 2
    ]


def _number_by_contents(candidates: Sequence[Candidate]) -> list[str]:
    """Other names: a number counts only if, in every file of the series, it is the recorded step or epoch."""
    families: dict[str, list[tuple[Candidate, int]]] = {}
    for candidate in candidates:
        for span, number in naming.whole_numbers(candidate.name):
            families.setdefault(naming.series_name(candidate.name, (span,), True), []).append((candidate, number))
    notes = []
    for series, members in sorted(families.items(), key=lambda family: -len(family[1])):
        if any(each.entry.kind != "unnumbered" for each, _ in members):
            continue
        readable = [(each, number) for each, number in members if each.summary is not None]
        agreeing = [name for name in ("step", "epoch") if all(each.recorded(name) == n for each, n in readable)]
        if readable and agreeing and len({number for _, number in members}) == len(members):
            for candidate, number in members:
                _take_counters(candidate, NameFacts(step=number) if agreeing[0] == "step" else NameFacts(epoch=number))
                candidate.update(kind="numbered", series=series)
        elif len(readable) > 1:
            notes.append(_suggestion(members[0][0].name, series))
    return notes


def _pattern_for(example: str, series: str) -> str:
    start = next(index for index, (a, b) in enumerate(zip(example, series, strict=False)) if a != b)
    rest = series[start + 1 :]
    return f"--pattern '{series[:start]}{{step}}{rest if example.endswith(rest) else rest.replace('N', '*')}'"


def _suggestion(example: str, series: str) -> str:
    doubt = f"nothing shows that the N in {series} is a step, so those files are never pruned"
    return f"{doubt}; if it is, give {_pattern_for(example, series)}"


def _by_name(candidates: Sequence[Candidate]) -> dict[str, list[Candidate]]:
    """The series that the names alone would make."""
    series: dict[str, list[Candidate]] = {}
    for each in candidates:
        if naming.counted_by(facts := parse_name(each.name)) is not None:
            series.setdefault(naming.series_name(each.name, facts.spans, True), []).append(each)
    return series


def _all_protected(members: Sequence[Candidate]) -> list[str]:
    """An experiment may well be called `final_run` or `best_rq`."""
    if any(each.entry.kind == "numbered" for each in members):
        return []
    return [
        f"the files like {series} are each taken for a {alike[0].entry.kind} file, and never pruned; if they are one "
        f"series, give {_pattern_for(alike[0].name, series)}"
        for series, alike in _by_name([m for m in members if m.save is None and m.entry.kind != "unnumbered"]).items()
        if len(alike) > 3
    ]


def _not_understood(rejected: Sequence[Candidate]) -> list[str]:
    """Files that are named like checkpoints, in a format that cannot be read, are not passed over in silence."""
    unread = [each for each in rejected if each.summary is None and naming.names_another_format(each.name)]
    return [
        f"the {len(alike):,} files like {series} are not listed, and never pruned: {alike[0].entry.why}"
        for series, alike in _by_name(unread).items()
        if len(alike) > 1
    ]
