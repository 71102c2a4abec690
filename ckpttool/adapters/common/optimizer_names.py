"""Which weight a piece of optimizer state belongs to. torch files it under the parameter's number, not its name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied
from ckpttool.model.tree import children, key_text, lookup


def described(checkpoint: Checkpoint, tensor: Tensor) -> str:
    """Such as "exp_avg of fc.weight" where that can be told, and otherwise the tensor's own name."""
    where = tensor.where
    if tensor.role != "optimizer" or len(where) < 3 or where[-3] != "state":
        return tensor.name
    optimizer = checkpoint.state
    for key in where[:-3]:
        optimizer = dict(children(optimizer)).get(key)
    weight = _weight_of(where[-2], optimizer, untied(checkpoint.by_role("model").values()))
    return tensor.name if weight is None else f"{key_text(where[-1])} of {weight}"


def _weight_of(number: Any, optimizer: Any, weights: Sequence[Tensor]) -> str | None:
    if isinstance(number, str) and any(weight.name == number for weight in weights):
        return number
    for _, group in children(lookup(optimizer, "param_groups")):
        members = [member for _, member in children(lookup(group, "params"))]
        if number in members:
            names = [name for _, name in children(lookup(group, "param_names"))]
            if len(names) == len(members):
                return key_text(names[members.index(number)])
            shapes = {member: shape for member in members if (shape := _shape(optimizer, member)) is not None}
            # A group keeps the model's order, so it is certain where matching from either end gives one answer.
            forward = _matched(shapes.items(), weights).get(number)
            return forward if forward == _matched(reversed(shapes.items()), weights[::-1]).get(number) else None
    return None


def _shape(optimizer: Any, number: Any) -> tuple[int, ...] | None:
    state = (each for _, each in children(lookup(optimizer, "state", number)) if isinstance(each, Tensor))
    return max((tensor.shape for tensor in state), key=len, default=None)


def _matched(shapes: Iterable[tuple[Any, tuple[int, ...]]], weights: Sequence[Tensor]) -> dict[Any, str]:
    left = (weight for weight in weights if "running_" not in weight.name)
    found = {number: next((each.name for each in left if each.shape == shape), "") for number, shape in shapes}
    return found if all(found.values()) else {}
