"""The step, epoch, metrics, config and optimizer settings in a tree that a training script saved."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapters.common.role_hints import hint_of, is_module, is_optimizer, is_scheduler, is_stored_state_dict
from ckpttool.adapters.common.vocabulary import is_score_name, is_setting_name, words
from ckpttool.model.checkpoint import OptimizerInfo
from ckpttool.model.plain_values import number_in, to_plain
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import PickledObject, children, key_text, lookup, mapping_of, resolve

# Compared without case or punctuation, the most telling first.
STEP_KEYS = (
    "globalstep", "globalsteps", "step", "iteration", "iter", "iternum", "currentiter", "currentstep", "curiter",
    "curstep", "trainstep", "trainingstep", "numupdates", "completedsteps", "stepnum", "stepcount", "globaliter",
    "steps", "iters", "iterations", "niter", "itr", "it", "updates", "batchidxtrain", "totalit",
)  # fmt: skip
EPOCH_KEYS = ("epoch", "currentepoch", "curepoch", "epochnum", "epochidx", "lastepoch", "completedepochs")
_CONFIG_KEYS = (
    "modelconfig", "modelcfg", "modelargs", "modelkwargs", "config", "cfg", "configuration", "conf", "hyperparameters",
    "hyperparams", "hparams", "hps", "args", "arguments", "trainargs", "trainingargs", "trainconfig", "opt", "opts",
    "options", "settings", "flags", "params",
)  # fmt: skip
_ARCHITECTURE_KEYS = ("arch", "architecture", "modelname", "modeltype")
_METRIC_GROUPS = {"metrics", "metric", "metricdict", "results", "scores", "stats", "losses", "loss"}
_PROGRESS_WORDS = {"meta", "metadata", "info", "infos", "state", "trainer", "training", "train", "progress", "extra"}
_SPLITS = {"train", "val", "valid", "eval", "test", "best"}
_MAX_SECTIONS = 50


def _squashed(key: Any) -> str:
    return "".join(words(key)) if isinstance(key, str) and len(key) < 64 and not any(map(str.isdigit, key)) else ""


def _is_weights(node: Any) -> bool:
    return is_module(node) or is_stored_state_dict(node)


def _plain_part(node: Any, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    # Among weights, a tensor called `step` or `loss` is one of the model's own buffers.
    is_weights = _is_weights(node) or all(isinstance(value, Tensor) for value in mapping.values())
    return {k: v for k, v in mapping.items() if not (isinstance(v, Tensor) and (is_weights or v.numel != 1))}


def _subsections(mapping: Mapping[Any, Any]) -> Iterator[Any]:
    for key, child in mapping.items():
        if not isinstance(child, Tensor):
            is_named = isinstance(key, str) and not _PROGRESS_WORDS.isdisjoint(words(key))
            if (is_named or len(mapping) == 1) and hint_of(key) is None:
                yield child


class Facts:
    """Looks at the top of a tree, and then in the sections where scripts keep their progress."""

    def __init__(self, root: Any) -> None:
        self._sections = list(self._find_sections(resolve(root)))

    def _find_sections(self, root: Any) -> Iterator[Mapping[Any, Any]]:
        pending = [root] if mapping_of(root) is not None else [child for _, child in children(root)][:_MAX_SECTIONS]
        for node in pending:
            mapping = mapping_of(node)
            if mapping is None or is_module(node) or is_optimizer(node) or is_scheduler(node):
                continue
            yield _plain_part(node, mapping)
            pending += itertools.islice(_subsections(mapping), max(_MAX_SECTIONS - len(pending), 0))

    def _under(self, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        for section in self._sections:
            found = [(keys.index(name), key) for key in section if (name := _squashed(key)) in keys]
            for _, key in sorted(found):
                yield key, section[key]

    def counter(self, keys: tuple[str, ...]) -> int | float | None:
        for _, value in self._under(keys):
            number = number_in(value)
            if number is not None and math.isfinite(number) and number >= 0:
                return number
        return None

    def metrics(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for section in self._sections:
            for key, value in section.items():
                if not isinstance(key, str) or is_setting_name(key):
                    continue
                last_word = words(key)[-1:]
                if mapping_of(value) is not None and _METRIC_GROUPS.intersection((_squashed(key), *last_word)):
                    split = words(key)[0] if words(key)[0] in _SPLITS else ""
                    found = {**scores_in(value, f"{split}_" if split else ""), **found}
                elif (is_score_name(key) or type(resolve(value)) is float) and (score := number_in(value)) is not None:
                    found.setdefault(key, float(score))
        return found

    def config(self) -> dict[str, Any] | None:
        """Every config that was saved, merged; the model's own wins a clash."""
        merged: dict[str, Any] = {}
        for key, value in self._under(_CONFIG_KEYS):
            holds_state = is_optimizer(value) or _is_weights(value) or (hint_of(key) == "model" and _has_arrays(value))
            if not holds_state and isinstance(plain := to_plain(value), dict):
                merged |= {name: each for name, each in plain.items() if name not in merged}
        for key, value in self._under(_ARCHITECTURE_KEYS):
            if isinstance(value, str):
                merged.setdefault(key, value)
        return merged or None


def _has_arrays(node: Any, depth: int = 4) -> bool:
    first = [child for _, child in zip(range(8), children(node), strict=False)]
    return any(isinstance(child, Tensor) or (depth > 0 and _has_arrays(child, depth - 1)) for _, child in first)


def _names_its_split(name: str) -> bool:
    return "/" in name or not _SPLITS.isdisjoint(words(name))


def scores_in(node: Any, prefix: str = "", depth: int = 2) -> dict[str, float]:
    """The numbers in a dict of metrics. Nested names are joined with a slash."""
    scores: dict[str, float] = {}
    for key, value in (mapping_of(node) or {}).items():
        name = key_text(key)
        if (number := number_in(value)) is not None:
            if not is_setting_name(name):
                scores[name if _names_its_split(name) and "/" not in prefix else prefix + name] = float(number)
        elif depth and isinstance(resolve(value), dict) and len(scores) < 10_000:
            scores |= scores_in(value, f"{prefix}{name}/", depth - 1)
    return scores


# The first whose settings are all present names the optimizer, which does not record its class.
_OPTIMIZER_MARKS = (
    ("Muon", {"ns_steps"}), ("NAdam", {"momentum_decay"}), ("Adam", {"betas", "amsgrad"}), ("Adam-like", {"betas"}),
    ("SGD", {"dampening"}), ("RMSprop", {"alpha", "centered"}), ("Adagrad", {"lr_decay"}), ("Adadelta", {"rho"}),
    ("Adafactor", {"beta2_decay"}), ("Adafactor", {"relative_step"}), ("L-BFGS", {"history_size"}),
    ("Rprop", {"etas"}), ("ASGD", {"lambd"}),
)  # fmt: skip


def describe_optimizer(name: str, node: Any) -> OptimizerInfo:
    groups = [group for _, group in children(lookup(node, "param_groups")) if isinstance(group, dict)]
    rates = [number_in(group.get("lr")) for group in groups]
    settings = groups[0] if groups else {}
    kind = next((kind for kind, marks in _OPTIMIZER_MARKS if marks <= settings.keys()), None)
    if kind == "Adam" and settings.get("decoupled_weight_decay") is not False:
        kind = "AdamW" if settings.get("decoupled_weight_decay") is True else "Adam or AdamW"
    if isinstance(node, PickledObject):
        kind = node.class_name.rpartition(".")[2]
    return OptimizerInfo(name, kind, tuple(dict.fromkeys(float(rate) for rate in rates if rate is not None)))
