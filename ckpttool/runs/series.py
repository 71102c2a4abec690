"""Deciding which candidates in one folder are checkpoints, of what kind, and in which series."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ckpttool.adapters.names import NameFacts, has_checkpoint_ending, parse_name
from ckpttool.model.errors import DamagedError
from ckpttool.runs import naming
from ckpttool.runs.candidates import Candidate
from ckpttool.runs.naming import Pattern


def classify(candidates: Sequence[Candidate], patterns: Sequence[Pattern]) -> tuple[list[Candidate], list[str]]:
    """The candidates that are checkpoints, with kind, series and number set; and notes on the series left alone."""
    vouched = [each for each in candidates if _follow_layout(each) or _follow_pattern(each, patterns)]
    taken = set(map(id, vouched))
    rest = [each for each in candidates if id(each) not in taken and _may_be_checkpoint(each)]
    for candidate in rest:
        candidate.update(kind=naming.special_kind(candidate.name) or "unnumbered")
    _number_by_words(rest)
    notes = _number_by_contents([each for each in rest if each.entry.kind == "unnumbered"])
    readable = {each.entry.series for each in rest if each.summary is not None and each.entry.series}
    return [*vouched, *(each for each in rest if _belongs(each, readable))], notes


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


def _follow_pattern(candidate: Candidate, patterns: Sequence[Pattern]) -> bool:
    for pattern in patterns:
        facts = pattern.match(candidate.name)
        if facts is not None and (candidate.summary is None or candidate.has_tensors):
            candidate.update(step=candidate.recorded("step"), epoch=candidate.recorded("epoch"))
            _take_counters(candidate, facts)
            candidate.update(kind=naming.special_kind(candidate.name) or "numbered", series=pattern.text)
            return True
    return False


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
    has_counter = candidate.recorded("step") is not None or candidate.recorded("epoch") is not None
    return not summary.loose or has_counter or naming.names_only_a_checkpoint(name)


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


def _number_by_words(candidates: Sequence[Candidate]) -> None:
    """Names that say step, epoch or checkpoint."""
    parsed = [(each, parse_name(each.name)) for each in candidates]
    counted = [(each, facts) for each, facts in parsed if naming.counted_by(facts) is not None]
    # A folder called `bert_3epochs` is an experiment of that length, and no third save of one.
    counted = [
        (each, facts) for each, facts in counted if not (each.entry.is_folder and naming.names_length(each.name))
    ]
    wide = [naming.series_name(each.name, facts.spans, unnamed_scores=True) for each, facts in counted]
    # If two files then have one number, the decimal in their names is a setting and no score: keep them apart.
    uses = Counter(
        (series, facts.step, facts.epoch, facts.count) for series, (_, facts) in zip(wide, counted, strict=True)
    )
    mixed = {key[0] for key, count in uses.items() if count > 1}
    for (candidate, facts), series in zip(counted, wide, strict=True):
        _take_counters(candidate, facts)
        if candidate.entry.kind == "unnumbered":
            narrow = naming.series_name(candidate.name, facts.spans)
            candidate.update(kind="numbered", series=narrow if series in mixed else series)


def _number_by_contents(candidates: Sequence[Candidate]) -> list[str]:
    """Other names: a number counts only if, in every file of the series, it is the recorded step or epoch."""
    families: dict[str, list[tuple[Candidate, int]]] = {}
    for candidate in candidates:
        for series, number in naming.possible_counts(candidate.name):
            families.setdefault(series, []).append((candidate, number))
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
    return notes[:3]


def _suggestion(example: str, series: str) -> str:
    start = next(index for index, (a, b) in enumerate(zip(example, series, strict=False)) if a != b)
    rest = series[start + 1 :]
    pattern = f"{series[:start]}{{step}}{rest if example.endswith(rest) else rest.replace('N', '*')}"
    doubt = f"nothing shows that the N in {series} is a step, so those files are never pruned"
    return f"{doubt}; if it is, give --pattern '{pattern}'"
