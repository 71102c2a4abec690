"""Comparing a log's rows with the scores that checkpoints record or that their names give."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path

from ckpttool.adapters.common.filenames import parse_name, stem_of
from ckpttool.adapters.common.vocabulary import HELD_OUT, is_score_name, is_setting_name, words
from ckpttool.model.history import Log, Row
from ckpttool.model.run import Entry

_DECIMAL = re.compile(r"\d+\.\d+(?!\d|\.\d)(?:e[-+]?\d+)?")
_NO_SCORE = re.compile(r"(\d{4}\.\d\d\.\d\d.?|\d{6}\.\d+.?|\d[kKM])$")  # A date, a time stamp, or steps such as 1.5k.
_SPELLINGS = {"validation": "val", "valid": "val", "eval": "val", "accuracy": "acc", "training": "train"}
_NAME = ""  # In place of a metric, for the scores in a name.


@dataclass(frozen=True)
class Verdict:
    agreements: int = 0
    is_confirmed: bool = False  # Some score is the same in most checkpoints as in their rows.
    is_refuted: bool = False
    foreign: frozenset[Path] = frozenset()  # The checkpoints whose rows are of some other training.


class OwnScores:
    """What some checkpoints of one training say of their own scores."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._recorded = {
            entry.path: {_spelled(k): v for k, v in entry.metrics.items() if _can_tell(k, v)} for entry in entries
        }
        decimals = {entry.path: dict(_decimals_in(entry)) for entry in entries}
        uses = Counter(text for found in decimals.values() for text in found)
        named = sum(map(bool, decimals.values()))
        # A decimal that every name has is a setting. Of a single name, only a label can tell.
        self._named = {
            path: {text: label for text, label in found.items() if uses[text] < named or (named == 1 and label)}
            for path, found in decimals.items()
        }

    def judge(self, log: Log, rows: Mapping[Path, Row]) -> Verdict:
        """`rows` are those that the checkpoints would get."""
        agreeing: Counter[str] = Counter()
        differing: dict[str, set[Path]] = {}
        for path, row in rows.items():
            for metric, weight in self._compare(log, path, row):
                if weight:
                    agreeing[metric] += weight
                else:
                    differing.setdefault(metric, set()).add(path)
        is_confirmed = any(weight > max(1, 2 * len(differing.get(metric, ()))) for metric, weight in agreeing.items())
        # A log with the usual name, in the usual place, is not given up for one score that differs.
        is_usual = log.standing in ("certain", "likely")
        against = {path for paths in differing.values() for path in paths}
        is_refuted = not is_confirmed and len(against) > max(is_usual, agreeing.total())
        foreign = {
            path
            for metric, paths in differing.items()
            if agreeing[metric] or not (is_usual or is_confirmed)
            for path in paths
        }
        return Verdict(agreeing.total(), is_confirmed, is_refuted, frozenset(foreign))

    def _compare(self, log: Log, path: Path, row: Row) -> Iterator[tuple[str, int]]:
        """Each metric with 2 if it agrees, 0 if it differs, and 1 if it agrees with a score of another name."""
        logged = {_spelled(name): (name, value) for name, value in row.items()}
        for metric, value in self._recorded[path].items():
            if metric in logged:
                name, theirs = logged[metric]
                if is_same_score(value, theirs):
                    yield metric, 2
                elif not is_of_one_batch(name) and not _is_from_before(log, name, row, value):
                    yield metric, 0
        if named := self._named[path]:
            same = [(label, key) for text, label in named.items() for key, (_, v) in logged.items() if _rounds(v, text)]
            if same:
                yield _NAME, 2 if any(_spelled(label) == key for label, key in same) else 1
            elif any(_would_be_logged(label, row) for label in named.values()):
                yield _NAME, 0


def is_same_score(a: float, b: float) -> bool:
    """Either may have been rounded for printing, to three places or more, or to float32."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return str(a) == str(b)
    return math.isclose(a, b, rel_tol=1e-5, abs_tol=0.51 * min(max(_last_place(repr(a)), _last_place(repr(b))), 1e-3))


def is_of_one_batch(metric: str) -> bool:
    """A training score may be the last batch's in one place, and an epoch's mean in another."""
    found = set(words(metric))
    return found.isdisjoint(HELD_OUT) and not found.isdisjoint({"loss", "train", "training"})


@lru_cache(maxsize=4096)
def _spelled(metric: str) -> str:
    return "".join(_SPELLINGS.get(part, part) for part in re.findall(r"[a-z]+|\d+", metric.lower()))


def _can_tell(metric: str, value: float) -> bool:
    """Not a running best, nor a value that any training may have."""
    return is_score_name(metric) and "best" not in words(metric) and math.isfinite(value) and value not in (0, 1)


def _decimals_in(entry: Entry) -> Iterator[tuple[str, str]]:
    """Each decimal in a name that may be a score, with the metric that the name gives it, if any."""
    stem, labels = stem_of(entry.name), {abs(value): name for name, value in parse_name(entry.name).metrics.items()}
    for match in _DECIMAL.finditer(stem):
        value, before = float(match[0]), "".join(words(re.split(r"\d", stem[: match.start()])[-1])[-1:])
        is_count = value in (entry.step, entry.epoch, entry.number) or _NO_SCORE.search(stem[: match.end() + 1])
        if math.isfinite(value) and (value in labels or not (is_count or is_setting_name(before))):
            yield match[0], labels.get(value, "")


def _last_place(text: str) -> float:
    mantissa, _, exponent = text.partition("e")
    return float(Decimal(1).scaleb(max(min(int(exponent or 0) - len(mantissa.partition(".")[2]), 300), -300)))


def _rounds(value: float, text: str) -> bool:
    """Whether a name would have this text for the value. It may have lost the sign, or give a percentage."""
    tolerance = 0.51 * _last_place(text)
    return any(math.isclose(abs(value) * unit, float(text), rel_tol=1e-6, abs_tol=tolerance) for unit in (1, 100))


def _would_be_logged(label: str, row: Row) -> bool:
    if not label:
        return not all(map(is_of_one_batch, row))
    return not is_of_one_batch(label) and any(_spelled(label) in _spelled(name) for name in row)


def _is_from_before(log: Log, metric: str, row: Row, value: float) -> bool:
    """A checkpoint that is saved just before a validation records the one before that."""
    before = None
    for each in log.rows.values() if log.axis == "step" else ():
        if each is row:
            return before is not None and is_same_score(value, before)
        before = each.get(metric, before)
    return False
