"""The step, epoch and scores that a file's or folder's name gives."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache

from ckpttool.adapters.common.vocabulary import direction_of, is_score_name, is_setting_name, words
from ckpttool.adapters.registry import declared_suffixes

_WRAPPINGS = (".json", ".gz")  # They may follow an ending, or stand for one, and say nothing of what is inside.
_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_JOIN = r"[-_=. ]?"
_STEP_WORD = r"(?i:(?:global[-_]?)?steps?|iterations?|iters?|itr|it|updates?)"
_EPOCH_WORD = r"(?i:epochs?|ep)"
_SAVE_WORD = r"(?i:checkpoint|ckpt|chkpt|snapshot)"
# With any other letter after it, as in `it-2b` or `1e5`, a number is not a count.
_END = r"(?!\d|[A-Za-z](?![a-z]))"
_COUNT = rf"(?P<number>\d{{1,18}}(?:\.\d{{1,3}}(?=[kKM]))?)(?P<unit>[kKM])?{_END}"
# `epoch_2.5` is half way through an epoch, but in `epoch.02.0.45` the rest is something else.
_DECIMAL = rf"(?P<number>\d{{1,18}}(?:\.\d{{1,18}}(?!\d|\.\d))?){_END}"
_UNITS = {"k": 1000, "K": 1000, "M": 1_000_000}
_STEP = (
    re.compile(rf"(?<=\d-)ba{_COUNT}"),  # Composer's batches, as in `ep1-ba20-rank0.pt`.
    re.compile(rf"(?:^|(?<=[-_])){_COUNT}[-_]?(?i:steps|iterations|iters|updates)(?![A-Za-z])"),
    re.compile(f"{_START}{_STEP_WORD}{_JOIN}{_COUNT}"),
    re.compile(rf"(?<![\d.]){_COUNT}[-_]?{_STEP_WORD}$"),
)
_EPOCH = (
    re.compile(rf"^(?P<number>\d{{1,4}})[-_]{_EPOCH_WORD}(?=[-_]\d+\.\d)"),
    re.compile(f"{_START}{_EPOCH_WORD}{_JOIN}{_DECIMAL}"),
    re.compile(rf"(?<![\d.]){_DECIMAL}[-_]?{_EPOCH_WORD}$"),
)
_SAVE = (re.compile(f"{_START}{_SAVE_WORD}{_JOIN}{_DECIMAL}(?![-_]of[-_])(?![A-Za-z])"),)
_SCORE = re.compile(
    r"(?P<name>[A-Za-z][\w/@]*?)(?P<join>[-_=]?)"
    r"(?P<value>(?<![\d.])(?:(?<=[-=_])-)?\d+\.\d+(?:e-?\d+)?|(?<==)(?:nan|-?inf(?![A-Za-z])|-?\d+(?:e-?\d+|(?![\dA-Za-z]))))"
)
_SPLITS = {"train", "val", "valid", "validation", "eval", "dev", "test"}
_MAY_BE_NEGATIVE = {"reward", "return"}


@dataclass(frozen=True)
class NameFacts:
    step: int | float | None = None
    epoch: int | float | None = None
    count: int | float | None = None  # After a word such as "checkpoint": it orders saves, in a unit that is not said.
    metrics: dict[str, float] = field(default_factory=dict)
    spans: tuple[tuple[int, int], ...] = ()  # Where in the name those numbers are.


@cache
def _endings(suffixes: tuple[str, ...]) -> re.Pattern[str]:
    """Only declared endings are cut, since a name such as checkpoint_0.5.pth has dots of its own."""
    return re.compile(f"({'|'.join(map(re.escape, (*suffixes, *_WRAPPINGS)))})+$", re.IGNORECASE)


def stem_of(name: str) -> str:
    return _endings(declared_suffixes()).sub("", name) or name


def has_checkpoint_ending(name: str) -> bool:
    return name.lower().endswith(declared_suffixes())


def number_of(text: str) -> int | float:
    return int(text) if text.isdigit() else float(text)


def parse_name(name: str) -> NameFacts:
    stem = stem_of(name)
    spans: list[tuple[int, int]] = []

    def find(patterns: tuple[re.Pattern[str], ...]) -> int | float | None:
        for pattern in patterns:
            match = pattern.search(stem)
            if match and all(match.start("number") != start for start, _ in spans):
                unit = match.groupdict().get("unit")
                spans.append((match.start("number"), match.end("unit" if unit else "number")))
                return round(float(match["number"]) * _UNITS[unit]) if unit else number_of(match["number"])
        return None

    epoch, step, count = find(_EPOCH), find(_STEP), find(_SAVE)
    # The counters are blanked out so that a score's name starts after them.
    rest = stem
    for start, end in spans:
        rest = rest[:start] + " " * (end - start) + rest[end:]
    metrics = {}
    for match in _SCORE.finditer(rest):
        if _is_score(match["name"], match["value"]):
            spans.append(match.span("value"))
            # In `reward-9.1`, nothing tells a minus sign from a separator.
            if match["join"] != "-" or _MAY_BE_NEGATIVE.isdisjoint(words(match["name"])):
                metrics[_score_name(match["name"])] = float(match["value"])
    return NameFacts(step, epoch, count, metrics, tuple(sorted(spans)))


def _is_score(name: str, value: str) -> bool:
    if value.lstrip("-").isdigit():  # `val_loss=12` is one, but `precision=16` and `val_fold=2` are settings.
        return not _SPLITS.isdisjoint(words(name)) and direction_of(name) is not None and not is_setting_name(name)
    return is_score_name(name) and not is_setting_name(name)


def _score_name(text: str) -> str:
    """`model_val_loss` is the `val_loss` of a file called model."""
    parts = text.split("_")
    while len(parts) > 1 and words(parts[0]) in ((), ("model",), ("checkpoint",), ("ckpt",), ("best",), ("weights",)):
        parts.pop(0)
    return "_".join(parts)
