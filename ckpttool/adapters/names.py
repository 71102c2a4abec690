"""The step, epoch and scores that a file's or folder's name gives."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ckpttool.adapters.words import is_score_name, is_setting_name, words

# Only known endings are cut, since a name such as checkpoint_0.5.pth has dots of its own.
_ENDINGS = re.compile(
    r"(\.(pt|pth|bin|ckpt|tar|pkl|pickle|safetensors|h5|hdf5|json|nnp|protobuf|keras|mpk|bpk|rds|gz))+$", re.I
)
_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_JOIN = r"[-_=. ]?"
_STEP_WORD = r"(?i:(?:global[-_]?)?steps?|iterations?|iters?|itr|it|updates?)"
_EPOCH_WORD = r"(?i:epochs?|ep)"
_SAVE_WORD = r"(?i:checkpoint|ckpt|chkpt|snapshot)"
_COUNT = r"(?P<number>\d{1,18})(?P<thousands>[kK](?![A-Za-z]))?(?!\d)"
# `epoch_2.5` is half way through an epoch, but in `epoch.02.0.45` the rest is something else.
_DECIMAL = r"(?P<number>\d{1,18}(?:\.\d{1,18}(?!\d|\.\d))?)(?!\d)"
_STEP = (re.compile(f"{_START}{_STEP_WORD}{_JOIN}{_COUNT}"), re.compile(rf"(?<![\d.]){_COUNT}[-_]?{_STEP_WORD}$"))
_EPOCH = (
    re.compile(f"{_START}{_EPOCH_WORD}{_JOIN}{_DECIMAL}"),
    re.compile(rf"(?<![\d.]){_DECIMAL}[-_]?{_EPOCH_WORD}$"),
)
_SAVE = (re.compile(f"{_START}{_SAVE_WORD}{_JOIN}{_DECIMAL}(?![-_]of[-_])(?![A-Za-z])"),)
_SCORE = re.compile(
    r"(?P<name>[A-Za-z][\w/@]*?)[-_=]?(?P<value>(?<![\d.])(?:(?<=[-=_])-)?\d+\.\d+(?:e-?\d+)?|(?<==)nan)"
)


@dataclass(frozen=True)
class NameFacts:
    step: int | float | None = None
    epoch: int | float | None = None
    count: int | float | None = None  # After a word such as "checkpoint": it orders saves, in a unit that is not said.
    metrics: dict[str, float] = field(default_factory=dict)
    spans: tuple[tuple[int, int], ...] = ()  # Where in the name those numbers are.


def stem_of(name: str) -> str:
    return _ENDINGS.sub("", name) or name


def has_checkpoint_ending(name: str) -> bool:
    return _ENDINGS.search(name) is not None and not name.lower().endswith((".json", ".gz"))


def number_of(text: str) -> int | float:
    return int(text) if text.isdigit() else float(text)


def parse_name(name: str) -> NameFacts:
    stem = stem_of(name)
    spans: list[tuple[int, int]] = []

    def find(patterns: tuple[re.Pattern[str], ...]) -> int | float | None:
        for pattern in patterns:
            match = pattern.search(stem)
            if match and all(match.start("number") != start for start, _ in spans):
                thousands = match.groupdict().get("thousands")
                spans.append((match.start("number"), match.end("thousands" if thousands else "number")))
                return number_of(match["number"]) * (1000 if thousands else 1)
        return None

    step, epoch, count = find(_STEP), find(_EPOCH), find(_SAVE)
    # The counters are blanked out so that a score's name starts after them.
    rest = stem
    for start, end in spans:
        rest = rest[:start] + " " * (end - start) + rest[end:]
    metrics = {}
    for match in _SCORE.finditer(rest):
        if is_score_name(match["name"]) and not is_setting_name(match["name"]):
            metrics[_score_name(match["name"])] = float(match["value"])
            spans.append(match.span("value"))
    return NameFacts(step, epoch, count, metrics, tuple(sorted(spans)))


def _score_name(text: str) -> str:
    """`model_val_loss` is the `val_loss` of a file called model."""
    parts = text.split("_")
    while len(parts) > 1 and words(parts[0]) in (("model",), ("checkpoint",), ("ckpt",), ("best",), ("weights",)):
        parts.pop(0)
    return "_".join(parts)
