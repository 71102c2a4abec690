"""What adapters share that name a tree's arrays by their own rules: the names, the counters, and signs of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.adapters.common.progress import EPOCH_KEYS, STEP_KEYS
from ckpttool.adapters.common.role_hints import is_parameter_name
from ckpttool.adapters.common.vocabulary import is_score_name, is_setting_name, words
from ckpttool.adapters.draft import Draft
from ckpttool.model.plain_values import number_in
from ckpttool.model.tensor import ROLES, Role, Tensor

_WEIGHT_WORDS = frozenset({"w", "b", "theta", "weight", "weights", "kernel", "bias", "embedding", "scale"})
_SETTINGS_DEPTH = 4


class Leaf(NamedTuple):
    role: Role
    name: str
    where: tuple[Any, ...]
    tensor: Tensor


def placed(leaves: Iterable[Leaf]) -> list[Tensor]:
    """The tensors by role. The second of one name in a role ends in `#2`."""
    ordered = sorted(leaves, key=lambda leaf: ROLES.index(leaf.role))
    stored = {(leaf.role, leaf.name) for leaf in ordered}
    seen: Counter[tuple[Role, str]] = Counter()
    tensors = []
    for role, name, where, tensor in ordered:
        seen[role, name] += 1
        while seen[role, name] > 1 and (role, f"{name}#{seen[role, name]}") in stored:
            seen[role, name] += 1
        tensors.append(tensor.placed(role, f"{name}#{seen[role, name]}" if seen[role, name] > 1 else name, where))
    return tensors


def is_progress(key: str, tensor: Tensor) -> bool:
    """Whether a 0-d array is a step, an epoch or a score, by its key."""
    is_counter = "".join(words(key)) in (*STEP_KEYS, *EPOCH_KEYS)
    return not tensor.shape and (is_counter or (is_score_name(key) and not is_setting_name(key)))


def look_like_weights(tensors: Sequence[Tensor]) -> bool:
    """Whether the model's names are those of weights. One `b` or `weight` among other arrays may well be data."""
    names = [tensor.name for tensor in tensors if tensor.role == "model" and tensor.shape]
    count = sum(is_parameter_name(name) or not _WEIGHT_WORDS.isdisjoint(words(name)[-1:]) for name in names)
    return is_parameter_name(names[0]) if len(names) == 1 else count >= max(2, len(names) / 4)


def learn_from_scalars(draft: Draft, section: Mapping[Any, Any]) -> None:
    """`Draft.learn`, for frameworks that save every number as a 0-d array. Leave the weights out of `section`."""
    with draft.part("other"):
        draft.learn(_with_numbers(section, _SETTINGS_DEPTH))


def _with_numbers(node: Any, depth: int) -> Any:
    if isinstance(node, Tensor) and not node.shape and (number := number_in(node)) is not None:
        return number
    if type(node) is dict and depth:
        return {key: _with_numbers(value, depth - 1) for key, value in node.items()}
    return node
