"""What the name of a folder or a log says about whose it is."""

from __future__ import annotations

import re
from functools import lru_cache

from ckpttool.adapters.common.vocabulary import SPLITS, words

CHECKPOINT_WORDS = frozenset({
    "checkpoints", "checkpoint", "ckpts", "ckpt", "chkpt", "chkpts", "ck", "weights", "snapshots", "snapshot", "saved",
    "saves", "save", "models", "model", "artifacts", "files",
})  # fmt: skip
LOG_WORDS = frozenset({
    "logs", "log", "logdir", "logging", "tensorboard", "tb", "tblogs", "tfevents", "events", "summaries", "summary",
    "runs", "mlruns", "mlflow", "wandb", "monitor", "monitors", "metrics", "scalars", "scores", "stats", "history",
    "results", "result", "progress", "eval", "evals", "evaluations", "vis", "csv", "fit", "curves",
})  # fmt: skip
_NEUTRAL = SPLITS | {"out", "output", "outputs", "dir", "data", "best", "all", "run"}
_TOKEN = re.compile(r"[a-z]+|\d+(?:\.\d+)?")
# A date, a time or an id that a tool made up.
_GENERATED = re.compile(r"\d{6}|\d\d[-_:]\d\d[-_:]\d\d|^[0-9a-f]{32}$|^\d+$|^version_\d+$")


def says_checkpoints(name: str) -> bool:
    return not CHECKPOINT_WORDS.isdisjoint(words(name))


def says_logs(name: str) -> bool:
    return not LOG_WORDS.isdisjoint(words(name))


def is_generated(name: str) -> bool:
    return _GENERATED.search(name) is not None


@lru_cache(maxsize=4096)
def label_of(name: str) -> tuple[str, ...]:
    """What tells an experiment from others: `ckpt_lr0.1` and `logs-lr0.1` have one label, and `train_logs` none."""
    tokens = _TOKEN.findall(name.lower())
    return tuple(each for each in tokens if not (each in CHECKPOINT_WORDS or each in LOG_WORDS or each in _NEUTRAL))
