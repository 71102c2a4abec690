"""Which of the logs that match some checkpoints are really theirs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from ckpttool.adapters.common.filenames import stem_of
from ckpttool.adapters.common.logs.folder_names import label_of
from ckpttool.adapters.common.logs.reader import renamed
from ckpttool.adapters.common.vocabulary import is_score_name, is_setting_name
from ckpttool.model.history import STANDINGS, Log
from ckpttool.model.notes import Note
from ckpttool.model.run import Entry
from ckpttool.runs.score_checks import is_of_one_batch, is_same_score
from ckpttool.runs.score_rows import Match, rejected

Label = frozenset[str]
# Series whose names differ only in these are parts or copies of one training's saves.
_OF_ONE_TRAINING = {
    "ema", "swa", "avg", "g", "d", "gen", "disc", "generator", "discriminator", "net", "encoder", "decoder", "actor",
    "critic", "policy", "state", "optim", "optimizer", "full", "adapter", "lora", "last", "latest", "global", "ep",
    "it", "itr", "k",
}  # fmt: skip
_PLACEHOLDER = re.compile(r"[NX](?![a-z]{2})|\{[^}]*\}")


def trainings_in(entries: Sequence[Entry]) -> dict[Label | None, list[Entry]]:
    """All under None, unless series such as `fold0_epochN` and `fold1_epochN` have saves at one point."""
    labels = {entry.path: _label(entry.series or entry.name) for entry in entries}
    first: dict[object, Label] = {}
    numbered = (entry for entry in entries if entry.kind == "numbered")
    if all(first.setdefault((e.step, e.epoch, e.number), labels[e.path]) == labels[e.path] for e in numbered):
        return {None: list(entries)}
    trainings: dict[Label | None, list[Entry]] = {}
    for entry in entries:
        trainings.setdefault(labels[entry.path], []).append(entry)
    return trainings


def _label(series: str) -> Label:
    tokens = label_of(_PLACEHOLDER.sub(" ", stem_of(series)))
    return frozenset(t for t in tokens if not (t in _OF_ONE_TRAINING or is_score_name(t) or is_setting_name(t)))


def for_one_of_several(log: Log, label: Label) -> Log:
    """Where a folder holds several trainings, only its name, such as `fold0.csv`, makes a log one's own."""
    if log.standing in ("certain", "next_door") or log.by_name:
        return log
    names = (_label(log.path.stem), _label(log.path.parent.name))
    return replace(log, standing="possible" if label and label in names else "doubtful")


def owned(matches: Sequence[Match]) -> tuple[list[Match], list[Note]]:
    """The matches to use, the most trusted first, and why others are not used."""
    alive = [match for match in matches if not match.is_rejected]
    # One that scores no checkpoint may still know of a best that is gone, if it is plainly the run's.
    used = [m for m in alive if m.is_confirmed or _rank(m) < 2 or (m.rows and m.log.standing == "possible")]
    used, clashes = _without_clashes(sorted(used, key=lambda match: (not match.is_confirmed, _rank(match))))
    scored = {metric for match in used for row in match.rows.values() for metric in row}
    near = (match for match in (*matches, *clashes) if match.log.standing != "next_door")
    notes = [match.note for match in near if match.note and not match.log.metrics <= scored]
    return used, notes if scored else [*notes, *_unowned(alive)]


def _unowned(matches: Sequence[Match]) -> list[Note]:
    paths = list(dict.fromkeys(str(each.log.path) for each in matches if each.rows and each.log.standing == "doubtful"))
    listed = ", ".join(paths[:4]) + (", ..." if len(paths) > 4 else "")
    text = (
        f"no scores are taken from {listed}: there is more than one training here, "
        "and nothing shows which one they belong to"
    )
    return [Note("log_unowned", f"{text}; name this run's log with --metrics-file")] if paths else []


def _rank(match: Match) -> int:
    return STANDINGS.index(match.log.standing)


def _without_clashes(matches: Sequence[Match]) -> tuple[list[Match], list[Match]]:
    """Of two logs that differ on a checkpoint's score, the less trusted goes. If they are trusted alike, both do."""
    losers: dict[int, Match] = {}
    unsure: dict[int, set[str]] = {}
    for (i, first), (j, second) in combinations(enumerate(matches), 2):
        if first.log.path == second.log.path or second.log.standing == "certain":
            continue
        differing = _differing(first, second)
        is_even = (first.is_confirmed, _rank(first)) == (second.is_confirmed, _rank(second))
        for index, match, other in ((j, second, first), (i, first, second))[: 1 + is_even]:
            if not all(map(is_of_one_batch, differing)):
                why = (
                    f"it and {other.log.path.name} give different scores for one checkpoint; "
                    "choose one with --metrics-file"
                )
                losers[index] = rejected(match.log, "logs_disagree", why)
            elif differing and is_even:
                unsure.setdefault(index, set()).update(differing)
    kept = [_without(m, unsure[i]) if i in unsure else m for i, m in enumerate(matches) if i not in losers]
    for index, metrics in unsure.items():
        why = f"{min(metrics)} in {matches[index].log.path} is not used: another log has different scores for it"
        losers.setdefault(
            index, Match(matches[index].log, note=Note("logs_disagree", f"{why}; --metrics-file chooses"))
        )
    return kept, list(losers.values())


def _differing(first: Match, second: Match) -> set[str]:
    pairs = ((row, second.rows.get(path, {})) for path, row in first.rows.items())
    return {name for a, b in pairs for name in a.keys() & b.keys() if not is_same_score(a[name], b[name])}


def _without(match: Match, metrics: set[str]) -> Match:
    rows = {path: {k: v for k, v in row.items() if k not in metrics} for path, row in match.rows.items()}
    return replace(match, log=renamed(match.log, lambda name: None if name in metrics else name), rows=rows)
