"""What a file's or folder's name says: its step, epoch and scores, and whether it is a best, last or data file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from ckpttool.adapters.common.vocabulary import (
    COUNTING_WORDS,
    LOWER_IS_BETTER,
    MEDIA_ENDINGS,
    ROLLING_WORDS,
    SPLITS,
    direction_of,
    is_score_name,
    is_setting_name,
    words,
)
from ckpttool.adapters.registry import declared_suffixes

if TYPE_CHECKING:
    from ckpttool.model.run import Kind

NAMES_REMEMBERED = 1 << 14  # Each step of a listing goes through all the names again.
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
DATE = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[-_T+ ]?[0-2]\d[-_:.]?[0-5]\d(?:[-_:.]?[0-5]\d)?(?:\+\d\d)?)?"
_UNNAMED = re.compile(
    rf"(?<!\d)(?:(?P<date>{DATE})(?!\d)|(?<!\d\.)(?P<decimal>\d+\.\d+(?!\.?\d)(?:e-\d+)?|\d+e-\d+)|(?P<integer>\d{{1,18}}))"
)
_BEFORE_A_LABEL = re.compile(
    r"(?i)(fold|rank|shard|part|seed|split|stage|phase|client|consolidated|version|trial|run|(^|[^a-z])v|-of)[-_.=]?$"
)
_MAY_BE_NEGATIVE = {"reward", "return"}

_NEVER_TENSORS = (
    *MEDIA_ENDINGS, ".txt", ".log", ".out", ".err", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".ini",
    ".cfg", ".md", ".rst", ".htm", ".html", ".py", ".pyc", ".pyi", ".ipynb", ".sh", ".c", ".cpp", ".h", ".so", ".js",
    ".pdf", ".npy", ".parquet", ".arrow", ".lock", ".db", ".sqlite",
)  # fmt: skip
_OTHER_FORMATS = re.compile(r"\.(zip|pdparams|params|caffemodel|t7|joblib|eqx|jld2|ot)$")
_ROLLING = {"checkpoint", "ckpt", "chkpt", "snapshot", "resume", "current", "state"}
_MODEL = {"model", "weights", "pytorch", "net", "params"}
_BEST_OF = (*_ROLLING, *_MODEL, "val", "eval", "dev", "test", "train", "acc", "ema", "ep", "step", "iter", "so", "f")
_DATA = {
    "feature", "features", "feats", "logits", "pred", "preds", "prediction", "predictions", "output", "outputs",
    "activations", "embeddings", "latents", "samples", "stats", "statistics", "cache", "grads", "gradients", "batch",
    "buffer", "data", "dataset", "labels", "targets", "scores", "results", "metrics", "history", "masks",
    "eval", "maps", "probs",
}  # fmt: skip
_TEMPORARY = {"tmp", "temp", "partial", "incomplete", "crdownload"}
_VERSION_SUFFIX = re.compile(r"-v\d+(?=\.\w+$)")


# What the words around a number say of it. A "label" tells siblings apart, as in `fold_3`, and counts nothing.
Meaning = Literal["step", "epoch", "count", "score", "date", "label", "decimal", "integer"]


class Number(NamedTuple):
    span: tuple[int, int]
    value: int | float
    meaning: Meaning


@dataclass(frozen=True)
class NameFacts:
    step: int | float | None = None
    epoch: int | float | None = None
    count: int | float | None = None  # After a word such as "checkpoint": it orders saves, in a unit that is not said.
    metrics: Mapping[str, float] = field(default_factory=dict)
    numbers: tuple[Number, ...] = ()  # Those that the facts come from, from left to right.

    @property
    def spans(self) -> tuple[tuple[int, int], ...]:
        return tuple(number.span for number in self.numbers)

    @property
    def counter(self) -> int | float | None:
        """The finest of the three."""
        return next((value for value in (self.step, self.epoch, self.count) if value is not None), None)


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


def date_number(text: str) -> int:
    """A number that sorts as the date does."""
    return int(re.sub(r"\D", "", text).ljust(16, "0"))


def parse_name(name: str) -> NameFacts:
    return _facts_in(stem_of(name))


@lru_cache(maxsize=NAMES_REMEMBERED)
def _facts_in(stem: str) -> NameFacts:
    numbers: list[Number] = []

    def find(patterns: tuple[re.Pattern[str], ...], meaning: Meaning) -> int | float | None:
        for pattern in patterns:
            match = pattern.search(stem)
            if match and all(match.start("number") != each.span[0] for each in numbers):
                unit = match.groupdict().get("unit")
                value = round(float(match["number"]) * _UNITS[unit]) if unit else number_of(match["number"])
                numbers.append(Number((match.start("number"), match.end("unit" if unit else "number")), value, meaning))
                return value
        return None

    epoch, step, count = find(_EPOCH, "epoch"), find(_STEP, "step"), find(_SAVE, "count")
    metrics = {}
    # The counters are blanked out so that a score's name starts after them.
    for match in _SCORE.finditer(_blanked(stem, numbers)):
        if _is_score(match["name"], match["value"]):
            numbers.append(Number(match.span("value"), float(match["value"]), "score"))
            # In `reward-9.1`, nothing tells a minus sign from a separator.
            if match["join"] != "-" or _MAY_BE_NEGATIVE.isdisjoint(words(match["name"])):
                metrics[_score_name(match["name"])] = float(match["value"])
    return NameFacts(step, epoch, count, metrics, tuple(sorted(numbers)))


@lru_cache(maxsize=NAMES_REMEMBERED)
def numbers_in(name: str) -> tuple[Number, ...]:
    """Every number in a name, from left to right, whether or not the name says what it is."""
    stem = stem_of(name)
    dates = [match for match in _UNNAMED.finditer(stem) if match["date"]]
    # The 20240517 of `checkpoint_20240517` is a date, but that of `step_20240517` a step.
    named = [n for n in parse_name(name).numbers if n.meaning != "count" or all(n.span[0] != d.start() for d in dates)]
    unnamed = [_unnamed(match, stem) for match in _UNNAMED.finditer(_blanked(stem, named))]
    return tuple(sorted([*named, *unnamed]))


def _unnamed(match: re.Match[str], stem: str) -> Number:
    if match["date"]:
        return Number(match.span(), date_number(match[0]), "date")
    is_label = _BEFORE_A_LABEL.search(stem[: match.start()]) or stem.startswith("-of-", match.end())
    return Number(
        match.span(), number_of(match[0]), "label" if is_label else "decimal" if match["decimal"] else "integer"
    )


def _blanked(stem: str, numbers: Iterable[Number]) -> str:
    return with_numbers(stem, {number: " " * (number.span[1] - number.span[0]) for number in numbers})


def with_numbers(name: str, texts: Mapping[Number, str]) -> str:
    """The name with a text in the place of each of these numbers."""
    for number in sorted(texts, reverse=True):
        name = name[: number.span[0]] + texts[number] + name[number.span[1] :]
    return name


def _is_score(name: str, value: str) -> bool:
    if value.lstrip("-").isdigit():  # `val_loss=12` is one, but `precision=16` and `val_fold=2` are settings.
        return not SPLITS.isdisjoint(words(name)) and direction_of(name) is not None and not is_setting_name(name)
    return is_score_name(name) and not is_setting_name(name)


def _score_name(text: str) -> str:
    """`model_val_loss` is the `val_loss` of a file called model."""
    parts = text.split("_")
    while len(parts) > 1 and words(parts[0]) in ((), ("model",), ("checkpoint",), ("ckpt",), ("best",), ("weights",)):
        parts.pop(0)
    return "_".join(parts)


def may_hold_tensors(name: str) -> bool:
    """An ending that an adapter declares overrides the list of those that never do."""
    is_other = name.lower().endswith(_NEVER_TENSORS) or name.startswith("events.out.")
    return not name.startswith(".") and (not is_other or has_checkpoint_ending(name))


def names_another_format(name: str) -> bool:
    """Whether it ends as the checkpoints of a framework that cannot be read do."""
    return _OTHER_FORMATS.search(name) is not None


def is_temporary(name: str) -> bool:
    found = words(name)
    return bool(found) and (found[0] == "tmp" or found[-1] in _TEMPORARY or name.endswith((".part", ".tmp")))


def without_temporary_ending(name: str) -> str:
    return name.removesuffix(".tmp").removesuffix(".part")


def may_precede_a_score(label: Sequence[str]) -> bool:
    """Under any other label, as in `epoch9_wd0.1`, a decimal may be the setting that tells two trainings apart."""
    return not label or label[-1] in (*_ROLLING, *_MODEL) or is_score_name(label[-1])


def before_versioning(name: str) -> str | None:
    """The `model.ckpt` whose name was taken when `model-v1.ckpt` was written."""
    return _VERSION_SUFFIX.sub("", name) if _VERSION_SUFFIX.search(name) else None


def _subject(name: str) -> list[str]:
    return [word for word in words(stem_of(name)) if word not in COUNTING_WORDS]


def names_data(name: str) -> bool:
    """`logits_step500.pt` does, but `features_model_step500.pt` names a model."""
    subject = _subject(name)
    return bool(subject) and subject[-1] in _DATA


def names_a_data_set(name: str) -> bool:
    """`train.pkl` and `cifar_test_0.pt` do. A small file of such a name may be a model, as its contents will show."""
    is_of_a_split = not (SPLITS - {"training"}).isdisjoint(_subject(name)[-1:])
    return names_data(name) or (is_of_a_split and not names_a_model(name))


def names_a_model(name: str) -> bool:
    return special_kind(name) is not None or not (_ROLLING | _MODEL).isdisjoint(words(stem_of(name)))


def names_length(name: str, is_folder: bool) -> bool:
    """`bert_3epochs` is an experiment of that length, and no third save of one. Files do count `1500_steps`."""
    plurals = {"epochs", "steps", "iters", "iterations", "updates"} if is_folder else {"epochs"}
    return not plurals.isdisjoint(words(name))


def names_only_a_checkpoint(name: str) -> bool:
    return set(_subject(name)) <= {*_ROLLING, *_MODEL, *ROLLING_WORDS}


def names_only_the_best(name: str) -> bool:
    """`best_models` and `best_val_loss` do, but `best_lr` may be another experiment."""
    others = set(words(name)) - {*_ROLLING, *_MODEL, "models", "checkpoints", "ckpts"}
    return "best" in others and all(map(is_score_name, others))


def _says_best(word: str, name: str) -> bool:
    """`bestloss_step5.pt` is a best file, but `bestrq_step5.pt` is a save of a model that is so called."""
    if not word.startswith("best"):
        return word == "modelbest"
    rest = word.removeprefix("best")
    is_known = not rest or rest.startswith(_BEST_OF) or is_score_name(rest) or rest.endswith(tuple(LOWER_IS_BETTER))
    return is_known or parse_name(name).counter is None


def special_kind(name: str) -> Kind | None:
    found = set(words(stem_of(name)))
    if any(_says_best(word, name) for word in found):
        return "best"
    if found & {"last", "latest", "lastmodel", "newest"}:
        return "last"
    if "final" in found:
        return "final"
    if not found or any(map(str.isdigit, stem_of(name))):
        return None
    # A script that saves to `checkpoint.pt` again and again keeps its last state there.
    return "last" if found <= _ROLLING else "final" if found <= _MODEL else None
