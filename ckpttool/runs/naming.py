"""What a name in a run folder says: its series, and whether it is a best, last, final or unrelated file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckpttool.adapters.common.filenames import NameFacts, has_checkpoint_ending, number_of, parse_name, stem_of
from ckpttool.adapters.common.vocabulary import LOWER_IS_BETTER, is_score_name, words
from ckpttool.model.errors import usage
from ckpttool.model.run import Kind

_NEVER_TENSORS = re.compile(
    r"\.(txt|log|out|err|csv|tsv|jsonl?|ya?ml|toml|ini|cfg|md|rst|html?|xml|py[ci]?|ipynb|sh|c|cpp|h|so|js|png|jpe?g"
    r"|gif|svg|webp|bmp|tiff?|pdf|wav|mp[34]|flac|ogg|avi|np[yz]|parquet|arrow|onnx|lock|db|sqlite)$|^events\.out\.",
    re.IGNORECASE,
)
_OTHER_FORMATS = re.compile(r"\.(zip|msgpack|index|pdparams|params|caffemodel|t7|nemo|gguf|joblib|eqx|jld2|ot)$")
_COUNTING = {
    "step", "steps", "global", "epoch", "epochs", "ep", "iter", "iters", "iteration", "it", "itr", "update", "updates",
    "k", "v",
}  # fmt: skip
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
# A number after one of these tells siblings apart, even where it happens to equal an epoch.
_NOT_A_COUNT = re.compile(r"(?i)(fold|rank|shard|part|seed|split|stage|consolidated|version|trial|run|[-_.]v)[-_.=]?$")
_INTEGER = re.compile(r"\d{1,18}")
_DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?!\.?\d)")
_CLASH_SUFFIX = re.compile(r"-v\d+(?=\.ckpt$)")  # Lightning's, for a name that is taken.


def may_hold_tensors(name: str) -> bool:
    return not name.startswith(".") and (has_checkpoint_ending(name) or _NEVER_TENSORS.search(name) is None)


def names_another_format(name: str) -> bool:
    """Whether it ends as the checkpoints of a framework that cannot be read do."""
    return _OTHER_FORMATS.search(name) is not None


def is_temporary(name: str) -> bool:
    found = words(name)
    return bool(found) and (found[0] == "tmp" or found[-1] in _TEMPORARY or name.endswith((".part", ".tmp")))


def is_mid_epoch(name: str) -> bool:
    """Such as timm's `recovery-9-100.pth.tar`, which records the epoch that it broke into."""
    return not {"recovery", "interrupt", "interrupted"}.isdisjoint(words(name))


def before_clash(name: str) -> str | None:
    """The `model.ckpt` that was taken when Lightning wrote `model-v1.ckpt`."""
    return _CLASH_SUFFIX.sub("", name) if _CLASH_SUFFIX.search(name) else None


def _subject(name: str) -> list[str]:
    return [word for word in words(stem_of(name)) if word not in _COUNTING]


def names_data(name: str) -> bool:
    """`logits_step500.pt` does, but `features_model_step500.pt` names a model."""
    subject = _subject(name)
    return bool(subject) and subject[-1] in _DATA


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
    return is_known or counted_by(parse_name(name)) is None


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


def series_name(name: str, spans: tuple[tuple[int, int], ...], unnamed_scores: bool = False) -> str:
    """The name with N for these numbers, and with `unnamed_scores` for the decimals that follow the first of them."""
    for start, end in reversed(spans):
        name = f"{name[:start]}N{name[end:]}"
    head, tail = name[: spans[0][0]], _CLASH_SUFFIX.sub("", name[spans[0][0] :])

    def blank(decimal: re.Match[str]) -> str:
        label = "".join(words(tail[: decimal.start()])[-1:])
        # Under any other label, as in `epoch9_wd0.1`, it may be the setting that tells two trainings apart.
        return "N" if label in ("n", *_ROLLING, *_MODEL) or is_score_name(label) else decimal[0]

    return head + (_DECIMAL.sub(blank, tail) if unnamed_scores else tail)


def counted_by(facts: NameFacts) -> int | float | None:
    return next((value for value in (facts.step, facts.epoch, facts.count) if value is not None), None)


def whole_numbers(name: str) -> Iterator[tuple[tuple[int, int], int]]:
    """Each whole number in a name that could count saves, after its span."""
    stem = stem_of(name)
    decimals = [match.span() for match in _DECIMAL.finditer(stem)]
    for match in _INTEGER.finditer(stem):
        in_decimal = any(start <= match.start() < end for start, end in decimals)
        if not in_decimal and not _NOT_A_COUNT.search(stem[: match.start()]) and "-of-" not in stem:
            yield match.span(), int(match[0])


@dataclass(frozen=True)
class Pattern:
    """A user's word on a series, such as `model_{step}.pt`. It takes `{step}`, `{epoch}` and `*`."""

    text: str
    regex: re.Pattern[str]

    @classmethod
    def parse(cls, text: str) -> Pattern:
        pieces = re.split(r"(\{(?:step|epoch)(?::[^}]*)?\}|\*)", text)
        fields = [piece[1:].split(":")[0].rstrip("}") for piece in pieces[1::2] if piece != "*"]
        if not fields or len(set(fields)) < len(fields) or "/" in text:
            detail = f"the pattern {text} must be a name with {{step}} or {{epoch}} in it, once each"
            raise usage(detail, "Write it like model_{step}.pt")
        names = iter(fields)
        parts = [
            re.escape(piece) if index % 2 == 0 else ".*?" if piece == "*" else rf"(?P<{next(names)}>\d+(?:\.\d+)??)"
            for index, piece in enumerate(pieces)
        ]
        return cls(text, re.compile("".join(parts)))

    def match(self, name: str) -> NameFacts | None:
        if (match := self.regex.fullmatch(name)) is None:
            return None
        found = {field: number_of(text) for field, text in match.groupdict().items()}
        return NameFacts(found.get("step"), found.get("epoch"), spans=tuple(sorted(map(match.span, found))))
