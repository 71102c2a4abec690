"""What a name in a run folder says: its series, and whether it is a best, last, final or unrelated file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckpttool.adapters.common.filenames import (
    DATE,
    Meaning,
    NameFacts,
    Number,
    date_number,
    has_checkpoint_ending,
    number_of,
    parse_name,
    stem_of,
)
from ckpttool.adapters.common.vocabulary import COUNTING_WORDS, LOWER_IS_BETTER, is_score_name, words
from ckpttool.model.errors import usage
from ckpttool.model.run import Kind

_NEVER_TENSORS = re.compile(
    r"\.(txt|log|out|err|csv|tsv|jsonl?|ya?ml|toml|ini|cfg|md|rst|html?|xml|py[ci]?|ipynb|sh|c|cpp|h|so|js|png|jpe?g"
    r"|gif|svg|webp|bmp|tiff?|pdf|wav|mp[34]|flac|ogg|avi|np[yz]|parquet|arrow|onnx|lock|db|sqlite)$|^events\.out\.",
    re.IGNORECASE,
)
_OTHER_FORMATS = re.compile(r"\.(zip|msgpack|pdparams|params|caffemodel|t7|nemo|gguf|joblib|eqx|jld2|ot)$")
_ROLLING = {"checkpoint", "ckpt", "chkpt", "snapshot", "resume", "current", "state"}
_MODEL = {"model", "weights", "pytorch", "net", "params"}
_BEST_OF = (*_ROLLING, *_MODEL, "val", "eval", "dev", "test", "train", "acc", "ema", "ep", "step", "iter", "so", "f")
_DATA = {
    "feature", "features", "feats", "logits", "pred", "preds", "prediction", "predictions", "output", "outputs",
    "activations", "embeddings", "latents", "samples", "stats", "statistics", "cache", "grads", "gradients", "batch",
    "buffer", "data", "dataset", "labels", "targets", "scores", "results", "metrics", "history", "masks",
    "eval", "maps", "probs",
}  # fmt: skip
_SPLITS = {"train", "val", "valid", "validation", "dev", "test"}
_TEMPORARY = {"tmp", "temp", "partial", "incomplete", "crdownload"}
_VERSION_SUFFIX = re.compile(r"-v\d+(?=\.\w+$)")


def may_hold_tensors(name: str) -> bool:
    return not name.startswith(".") and (has_checkpoint_ending(name) or _NEVER_TENSORS.search(name) is None)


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
    return names_data(name) or not _SPLITS.isdisjoint(_subject(name)[-1:])


def names_a_model(name: str) -> bool:
    return special_kind(name) is not None or not (_ROLLING | _MODEL).isdisjoint(words(stem_of(name)))


def names_length(name: str, is_folder: bool) -> bool:
    """`bert_3epochs` is an experiment of that length, and no third save of one. Files do count `1500_steps`."""
    plurals = {"epochs", "steps", "iters", "iterations", "updates"} if is_folder else {"epochs"}
    return not plurals.isdisjoint(words(name))


def names_only_a_checkpoint(name: str) -> bool:
    return set(_subject(name)) <= {*_ROLLING, *_MODEL, "best", "last", "latest", "final"}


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


@dataclass(frozen=True)
class Pattern:
    """A user's word on a series, such as `model_{step}.pt`. It takes `{step}`, `{epoch}`, `{date}` and `*`."""

    text: str
    regex: re.Pattern[str]

    @classmethod
    def parse(cls, text: str) -> Pattern:
        pieces = re.split(r"(\{(?:step|epoch|date)(?::[^}]*)?\}|\*)", text)
        fields = [piece[1:].split(":")[0].rstrip("}") for piece in pieces[1::2] if piece != "*"]
        if not fields or len(set(fields)) < len(fields):
            detail = f"the pattern {text} must be a name with {{step}}, {{epoch}} or {{date}} in it, once each"
            raise usage(detail, "Write it like model_{step}.pt")
        groups = (f"(?P<date>{DATE})" if name == "date" else rf"(?P<{name}>\d+(?:\.\d+)??)" for name in fields)
        parts = [
            re.escape(piece) if index % 2 == 0 else ".*?" if piece == "*" else next(groups)
            for index, piece in enumerate(pieces)
        ]
        return cls(text, re.compile("".join(parts)))

    def match(self, name: str) -> NameFacts | None:
        if (match := self.regex.fullmatch(name)) is None:
            return None
        meanings: tuple[Meaning, ...] = ("step", "epoch", "date")
        found = {
            each: date_number(match[each]) if each == "date" else number_of(match[each])
            for each in meanings
            if each in self.regex.groupindex
        }
        numbers = sorted(Number(match.span(meaning), value, meaning) for meaning, value in found.items())
        return NameFacts(found.get("step"), found.get("epoch"), found.get("date"), numbers=tuple(numbers))
