"""What the datasets in Keras's HDF5 files are: weights, an optimizer's variables, or a metric's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapters.common.vocabulary import words
from ckpttool.adapters.draft import Draft
from ckpttool.model.checkpoint import OptimizerInfo, Problem
from ckpttool.model.errors import DamagedError
from ckpttool.model.plain_values import number_in
from ckpttool.model.tensor import ROLES, Role, Tensor
from ckpttool.model.tree import OrderedState

_VARIABLE = re.compile(r"(?:(?P<owner>.*)/)?vars/\d+")
_METRIC = re.compile(r"(.*[/\\])?_?(compiled_)?metrics[/\\].*")
_LEGACY_OPTIMIZER = "optimizer_weights/"
_LEGACY_STEP = re.compile(r".*/(iter|iterations?)(:0)?")
_KINDS = (
    "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "Ftrl", "Lamb", "Lion", "Muon", "Nadam", "RMSprop",
    "SGD",
)  # fmt: skip
_KIND_BY_NAME = {kind.lower(): kind for kind in _KINDS}


def is_keras(tree: OrderedState) -> bool:
    return _is_legacy(tree) or any(map(_VARIABLE.fullmatch, tree))


def _is_legacy(tree: OrderedState) -> bool:
    return any({"layer_names", "layer_names0"} & tree.attributes.get(root, {}).keys() for root in ("", "model_weights"))


def version_of(tree: OrderedState) -> tuple[int, ...] | None:
    """The release that wrote a file, or the first that could have. None for a legacy file that does not say."""
    if not _is_legacy(tree):
        return (2, 11)
    texts = (tree.attributes.get(root, {}).get("keras_version") for root in ("", "model_weights"))
    numbers = next((re.findall(r"\d{1,9}", text)[:3] for text in texts if isinstance(text, str)), None)
    return tuple(map(int, numbers)) if numbers else None


def place_weights(draft: Draft, tree: OrderedState) -> None:
    """Tensors are named by their paths in the file, which are all that Keras 3 goes by."""
    draft.state["weights"] = tree
    roles = _legacy_roles(draft, tree) if _is_legacy(tree) else _roles(draft, tree)
    for name in sorted(roles, key=lambda name: ROLES.index(roles[name])):
        draft.tensors.append(tree[name].placed(roles[name], name, ("weights", name)))


def _in_number_order(name: str) -> list[Any]:
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _scalar(tensor: Tensor | None, category: str) -> int | float | None:
    return number_in(tensor) if tensor and tensor.shape == () and tensor.dtype.category == category else None


def _kind(tree: OrderedState, owner: str) -> str | None:
    return _KIND_BY_NAME.get("".join(words(str(tree.attributes.get(f"{owner}/vars", {}).get("name", "")))))


def _roles(draft: Draft, tree: OrderedState) -> dict[str, Role]:
    names = sorted(tree, key=_in_number_order)
    owners = dict.fromkeys(match["owner"] for name in names if (match := _VARIABLE.fullmatch(name)) and match["owner"])
    # An optimizer is saved under whatever attribute holds it. Its first variable counts its steps.
    steps = {
        owner: step
        for owner in owners
        if _kind(tree, owner) or {"optimizer", "optimiser", "opt"} & set(words(owner.rpartition("/")[2]))
        if (step := _scalar(tree.get(f"{owner}/vars/0"), "int")) is not None
    }
    inside = ("optimizer/", *(f"{owner}/" for owner in steps))
    for owner in steps:
        if not any(other.startswith(f"{owner}/") for other in steps):  # Not a wrapper, such as LossScaleOptimizer.
            rate = _scalar(tree.get(f"{owner}/vars/1"), "float") if _kind(tree, owner) else None
            draft.optimizers.append(OptimizerInfo(owner, _kind(tree, owner), () if rate is None else (rate,)))
    # A layer that was once compiled by itself keeps the optimizer of that earlier training.
    draft.step = max((step for owner, step in steps.items() if not owner.startswith("layers")), default=None)
    return {
        name: "optimizer" if name.startswith(inside) else "other" if _METRIC.fullmatch(name) else "model"
        for name in names
    }


def _listed(attributes: Mapping[str, Any], key: str) -> list[str]:
    """A list too long for one attribute is saved as `key0`, `key1` and so on."""
    parts = [attributes.get(key)]
    while (part := attributes.get(f"{key}{len(parts) - 1}")) is not None:
        parts.append(part)
    return [str(name) for part in parts if isinstance(part, list) for name in part]


def _legacy_names(tree: OrderedState) -> Iterator[str]:
    root = "model_weights" if "model_weights" in tree.attributes else ""
    layers = [*_listed(tree.attributes.get(root, {}), "layer_names"), "top_level_model_weights"]
    for group in (*(f"{root}/{layer}".lstrip("/") for layer in layers), _LEGACY_OPTIMIZER.rstrip("/")):
        for name in _listed(tree.attributes.get(group, {}), "weight_names"):
            yield f"{group}/{name}"


def _legacy_roles(draft: Draft, tree: OrderedState) -> dict[str, Role]:
    listed = dict.fromkeys(_legacy_names(tree))
    roles: dict[str, Role] = {
        name: "optimizer" if name.startswith(_LEGACY_OPTIMIZER) else "model" if name in listed else "other"
        for name in (*listed, *tree)
    }
    if absent := [name for name in listed if name not in tree]:
        detail = f"{len(absent):,} of the weights that it lists are not in it as numbers, such as {absent[0]}"
        error = DamagedError(draft.probe.path, "index_mismatch", detail, "Save the model again, as .keras")
        draft.problems.append(Problem(error, tuple({roles.pop(name): None for name in absent}), unreadable=False))
    _learn_legacy_optimizer(draft, tree, [name for name, role in roles.items() if role == "optimizer"])
    return roles


def _learn_legacy_optimizer(draft: Draft, tree: OrderedState, moments: list[str]) -> None:
    counts = (_scalar(tree[name], "int") for name in moments if _LEGACY_STEP.fullmatch(name))
    draft.step = max((count for count in counts if count is not None), default=None)
    if moments:
        kind = next(
            (_KIND_BY_NAME[word] for word in re.findall("[a-z]+", moments[0].lower()) if word in _KIND_BY_NAME), None
        )
        rates = (_scalar(tree[name], "float") for name in moments if name.endswith("/learning_rate"))
        draft.optimizers.append(OptimizerInfo("optimizer", kind, tuple(rate for rate in rates if rate is not None)))
