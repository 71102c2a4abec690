"""The evidence for a tensor's role: what keys say, and the shapes that torch's own state has."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Literal

from ckpttool.adapters.common.vocabulary import words
from ckpttool.model.tensor import Role
from ckpttool.model.tree import CONTAINERS, OrderedState, PickledObject, lookup, mapping_of

# "aside" is what a script keeps that is no model, and "inside" is what a state dict's own values hold.
Hint = Literal["model", "ema", "optimizer", "scheduler", "rng", "aside", "inside"]

_FILLER = {"state", "states", "dict", "dicts", "sd", "fn", "func", "function", "list"}
_SCHEDULER = {"scheduler", "schedulers", "sched", "schedule", "lrs"}
_OPTIMIZER = {
    "optimizer", "optimizers", "optimiser", "optimisers", "optim", "optims", "opt", "opts", "adam", "adamw", "sgd",
    "solver",
}  # fmt: skip
_FLAT_OPTIMIZER = {
    "optimizer",
    "optimizers",
    "optimiser",
    "optim",
    "optimizer_state",
    "optimizer_state_dict",
    "opt_state",
}
_MOMENTS = {
    "state", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "step", "count", "mu", "nu",
    "m", "v",
}  # fmt: skip
_RANDOM = {"rng", "rngs", "random", "seed"}
_AVERAGE = {"ema", "emas", "swa", "shadow", "averaged", "polyak", "emamodel", "modelema"}
_MODEL = {"model", "models", "net", "nets", "network", "weights", "params", "parameters", "module", "statedict"}
_ASIDE = {
    "loss", "losses", "criterion", "criteria", "metric", "metrics", "meter", "meters", "history", "stats", "log",
    "logs", "logger", "scaler", "amp", "callback", "callbacks", "loops", "config", "cfg", "args", "hparams", "grad",
    "grads", "gradients", "fisher", "mask", "masks", "loader", "dataloader", "sampler", "dataset", "datamodule",
    "replay", "momentum", "velocity",
}  # fmt: skip
_NEVER_MODELS = {
    "loss", "losses", "criterion", "criteria", "metric", "metrics", "meter", "meters", "scaler", "callback",
    "callbacks", "config", "cfg", "args", "hparams", "hyper", "grad", "grads", "gradients", "stats",
}  # fmt: skip
_NAMED_ROLES: dict[object, Role] = {"optimizer": "optimizer", "scheduler": "scheduler", "rng": "rng", "ema": "ema"}
_PARAMETER = re.compile(
    r"(^|[./])(weight|bias|kernel|gamma|beta|running_mean|running_var|in_proj_weight|weight_[a-z]+(_l\d+)?|W)(:0)?$"
)


def hint_of(key: Any) -> Hint | None:
    return _hint_in(key[:200]) if isinstance(key, str) else None


@lru_cache(maxsize=4096)  # Every save of a run has the same keys.
def _hint_in(key: str) -> Hint | None:
    found = words(key)
    meaningful = [word for word in found if word not in _FILLER]
    present = set(meaningful)
    if present & _SCHEDULER:
        return "scheduler"
    # The last word says what a thing is: `loss_net` is a network, and `model_loss` a loss.
    if (meaningful and meaningful[-1] in _ASIDE and not present & _OPTIMIZER) or found[:1] == ("hyper",):
        return "rng" if present & _RANDOM else "aside"
    if present & _OPTIMIZER:
        return "optimizer"
    if present & _RANDOM:
        return "rng"
    is_model = bool(present & _MODEL) or found[-2:] == ("state", "dict")
    if present & _AVERAGE or (present & {"avg", "average"} and "exp" not in present):
        return "ema"
    return "model" if is_model else None


def role_named(name: str) -> Role | None:
    """The role of what a file or subfolder holds, where its name says that it is training state."""
    return _NAMED_ROLES.get(hint_of(name))


def may_name_a_model(key: Any) -> bool:
    """Whether a module's own state under this key is a model after all, as with `opt_model` or `mask`."""
    return _NEVER_MODELS.isdisjoint(words(str(key)[:200]))


def is_parameter_name(name: str) -> bool:
    return _PARAMETER.search(name[-40:]) is not None


def is_flat_optimizer_name(name: str) -> bool:
    """As `optimizer.state.0.exp_avg` is, in a file that has only one level of names."""
    if not name.startswith("opt"):
        return False
    first, *rest = re.split(r"[./]", name[:400])
    return first in _FLAT_OPTIMIZER and not _MOMENTS.isdisjoint(rest)


def is_module(node: Any) -> bool:
    return isinstance(node, PickledObject) and "_parameters" in node.attributes and "_modules" in node.attributes


def is_stored_state_dict(node: Any) -> bool:
    """Only `Module.state_dict()` sets this attribute."""
    return isinstance(node, OrderedState) and "_metadata" in node.attributes


def is_optimizer(node: Any) -> bool:
    """A script's settings may have `param_groups` too, but with neither state nor lists of parameters."""
    mapping = mapping_of(node)
    if mapping is None or not isinstance(groups := mapping.get("param_groups"), (list, tuple)):
        return False
    has_state = any("state" in str(key) and isinstance(value, CONTAINERS) for key, value in mapping.items())
    # Where the state lies in other files, or is empty and was left out, the groups are all that there is.
    is_bare = len(mapping) == 1 and all(mapping_of(group) for group in groups)
    return has_state or is_bare or any(isinstance(lookup(group, "params"), (list, tuple)) for group in groups)


def is_scheduler(node: Any) -> bool:
    mapping = mapping_of(node)
    return mapping is not None and "last_epoch" in mapping and ("base_lrs" in mapping or "_last_lr" in mapping)
