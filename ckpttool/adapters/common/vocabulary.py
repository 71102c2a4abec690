"""The words in keys and names, and what they are usually used for."""

from __future__ import annotations

import re
from functools import lru_cache

from ckpttool.model.history import Mode

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

LOWER_IS_BETTER = frozenset({
    "loss", "losses", "error", "err", "wer", "cer", "perplexity", "ppl", "mse", "rmse", "mae", "mape", "nll", "fid",
    "kid", "fvd", "lpips", "bpc", "bpb", "bpd", "eer", "ece", "epe", "crossentropy", "logloss",
})  # fmt: skip
HIGHER_IS_BETTER = frozenset({
    "accuracy", "acc", "top", "prec", "precision", "recall", "fscore", "auc", "auroc", "aupr", "map", "ap", "iou",
    "miou", "dice", "bleu", "sacrebleu", "rouge", "meteor", "chrf", "cider", "psnr", "ssim", "mrr", "ndcg", "reward",
    "return", "pearson", "spearman", "spearmanr", "matthews", "mcc", "correlation", "em", "fitness", "kappa",
})  # fmt: skip
COUNTING_WORDS = frozenset({
    "step", "steps", "global", "epoch", "epochs", "ep", "iter", "iters", "iteration", "iterations", "it", "itr",
    "update", "updates", "k", "v",
})  # fmt: skip
HELD_OUT = frozenset({"val", "valid", "validation", "eval", "evaluation", "dev", "test"})
SPLITS = HELD_OUT | {"train", "training"}
ROLLING_WORDS = frozenset({"best", "last", "latest", "final"})  # Of files that are written over, or that end a run.
MEDIA_ENDINGS = (
    ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".svg", ".tif", ".tiff", ".dcm", ".xml", ".wav", ".flac", ".mp3",
    ".ogg", ".mp4", ".avi",
)  # fmt: skip
_SCORE_WORDS = LOWER_IS_BETTER | HIGHER_IS_BETTER | {"metric", "score", "best", "val", "valid", "validation", "eval"}
_SETTING_WORDS = frozenset({
    "lr", "learning", "version", "time", "timestamp", "elapsed", "runtime", "seconds", "second", "flos", "seed",
    "decay", "momentum", "eps", "epsilon", "dropout", "size", "interval", "every", "freq", "patience", "scale",
    "epoch", "epochs", "step", "steps", "iter", "iters", "iteration", "iterations", "updates", "num", "count", "idx",
    "lambda", "coef", "weight", "temperature", "alpha", "beta", "gamma",
})  # fmt: skip


@lru_cache(maxsize=4096)
def words(text: str) -> tuple[str, ...]:
    """Lower-case words, split at punctuation, digits and changes of case."""
    return tuple(word.lower() for word in _WORD.findall(text.replace("mAP", "Map").replace("IoU", "Iou")))


def without_digits(name: str) -> str:
    """The same for names that differ only in their numbers."""
    return re.sub(r"\d+", "", name)


def is_score_name(name: str) -> bool:
    found = words(name)
    return bool(_SCORE_WORDS.intersection(found) or re.search(r"(?<![a-z])f1", name.lower()))


def direction_of(name: str) -> Mode | None:
    """Whether low or high is good, by a metric's last well-known word: `top1_error` is an error."""
    found = words(re.sub(r"(?i)(?<![a-z])f1", "_fscore_", name))
    known = [word for word in found if word in LOWER_IS_BETTER or word in HIGHER_IS_BETTER]
    if not known or {"neg", "negative", "inverse", "drop", "gap", "std"}.intersection(found):
        return None
    return "min" if LOWER_IS_BETTER.intersection(known) and known[-1] in {*LOWER_IS_BETTER, "top"} else "max"


def is_setting_name(name: str) -> bool:
    """Whether a number under this name is a setting, a counter or a timing, and so no score."""
    found = words(name.rpartition("/")[2])
    if found[-1:] in (("epoch",), ("step",)) and (LOWER_IS_BETTER | HIGHER_IS_BETTER).intersection(found):
        return found[0] == "best"  # Lightning's `val_loss_epoch` is a score; `best_acc_epoch` is when one was reached.
    if found and (found[-1] in LOWER_IS_BETTER or found[-1] in HIGHER_IS_BETTER):
        return False
    return bool(_SETTING_WORDS.intersection(found))
