"""Roles and names in a JAX tree, as flax and Orbax save one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpttool.adapters.common.array_trees import Leaf, is_progress, learn_from_scalars, look_like_weights, placed
from ckpttool.adapters.common.vocabulary import words
from ckpttool.adapters.draft import Draft
from ckpttool.containers.tree_json import tensor_leaves
from ckpttool.model.checkpoint import OptimizerInfo
from ckpttool.model.tensor import Role, Tensor
from ckpttool.model.tree import key_text, lookup

Keys = tuple[str, ...]
_ROLE_WORDS: dict[str, Role] = {
    "opt": "optimizer", "optimizer": "optimizer", "optimiser": "optimizer", "ema": "ema", "rng": "rng", "rngs": "rng",
}  # fmt: skip
_NNX_LEAVES = ("value", "raw_value")  # The second is from early releases.
_STATISTICS = "batch_stats"


def role_of_key(key: str) -> Role | None:
    return next((_ROLE_WORDS[word] for word in words(key[:200]) if word in _ROLE_WORDS), None)


def role_of_path(keys: Keys) -> Role | None:
    return next(filter(None, map(role_of_key, keys)), None)


def place_jax_tree(draft: Draft, weights: Keys | None = None) -> None:
    """Give the tensors of the draft's state their roles, and learn its step, scores and optimizers.

    An adapter that knows where the model is passes `weights`: all under it is then the model, whatever its keys say.
    """
    found = dict(tensor_leaves(draft.state))
    paths = {where: tuple(map(key_text, where)) for where in found}
    targets = [weights] if weights else _optim_targets(draft.state)
    roles = {w: None if any(w[: len(t)] == t for t in targets) else role_of_path(keys) for w, keys in paths.items()}
    plain = {paths[where]: found[where] for where in found if roles[where] is None}
    model = _Model(plain, targets)
    leaves = []
    for where, tensor in found.items():
        keys, role = paths[where], roles[where]
        name = model.name_of(keys) if role is None else model.name_of_average(keys, tensor) if role == "ema" else None
        if name is None:
            leaves.append(Leaf("other" if role in (None, "ema") else role or "other", "/".join(keys), where, tensor))
        else:
            leaves.append(Leaf(role or "model", name, where, tensor))
    draft.tensors += placed(leaves)
    draft.parts = model.parts
    sections = dict.fromkeys(owner[:depth] for owner in ((), *model.owners) for depth in range(len(owner) + 1))
    _learn(draft, [*sections, *((*target[:-1], "state") for target in targets)])
    draft.loose = not (model.is_declared or draft.optimizers or look_like_weights(draft.tensors))


def _optim_targets(root: Any) -> list[Keys]:
    """flax.optim, which came before optax, kept the weights in the optimizer, as `target` beside `state`."""
    places: list[Keys] = [(), ("optimizer",)]
    return [(*place, "target") for place in places if lookup(root, *place, "state", "param_states") is not None]


class _Model:
    """Which of the arrays with no other role are the model, and under what names."""

    def __init__(self, arrays: dict[Keys, Tensor], targets: Sequence[Keys]) -> None:
        key = next((key for key in ("params", "model") if any(key in keys for keys in arrays)), None)
        roots = targets or dict.fromkeys(keys[: keys.index(key) + 1] for keys in arrays if key in keys)
        self.is_declared = bool(roots)
        self.owners = list(dict.fromkeys(root[:-1] for root in roots))
        self._shared = _shared_length(self.owners)
        self.parts = tuple(filter(None, (".".join(owner[self._shared :]) for owner in self.owners)))
        names = self._under(arrays, set(roots)) if roots else _all_but_progress(arrays)
        self._is_nnx = bool(names) and all(len(name) > 1 and name[-1] in _NNX_LEAVES for name in names.values())
        self._names = names

    def _under(self, arrays: dict[Keys, Tensor], roots: set[Keys]) -> dict[Keys, Keys]:
        names, owners = {}, set(self.owners)
        for keys in arrays:
            for depth, key in enumerate(keys):
                if keys[: depth + 1] in roots:
                    below = _without_params(keys[depth + 1 :]) or (key,)
                elif key == _STATISTICS and keys[:depth] in owners:
                    below = keys[depth:]
                else:
                    continue
                names[keys] = (*keys[self._shared : depth], *below)
                break
        return names

    def _text(self, name: Keys) -> str:
        return ".".join(name[:-1] if self._is_nnx and name[-1] in _NNX_LEAVES and len(name) > 1 else name)

    def name_of(self, keys: Keys) -> str | None:
        return self._text(self._names[keys]) if keys in self._names else None

    def name_of_average(self, keys: Keys, tensor: Tensor) -> str | None:
        """The name that the weight has in the model. None for the average's own counter or decay."""
        depth = next(depth for depth, key in enumerate(keys) if role_of_key(key))
        below = keys[depth + 1 :]
        while len(below) > 1 and (below[0] == "params" or role_of_key(below[0]) == "ema"):
            below = below[1:]
        if not tensor.shape and (not below or below[0] in ("count", "step", "decay")):
            return None
        owner = keys[self._shared : depth] if self.parts else ()
        return self._text((*owner, *(below or keys[-1:])))


def _shared_length(owners: Sequence[Keys]) -> int:
    """How many leading keys all of them have."""
    agreeing = [len(set(keys)) == 1 for keys in zip(*owners, strict=False)]
    return [*agreeing, False].index(False)


def _without_params(keys: Keys) -> Keys:
    return keys[1:] if keys[:1] == ("params",) else keys


def _all_but_progress(arrays: dict[Keys, Tensor]) -> dict[Keys, Keys]:
    return {keys: keys for keys, array in arrays.items() if keys and (len(keys) > 1 or not is_progress(keys[0], array))}


def _learn(draft: Draft, sections: Sequence[Keys]) -> None:
    """`sections` are the places where a TrainState would have its step and its optimizer."""
    depth = max(map(len, sections)) + 1
    weights = {t.where[:end] for t in draft.tensors if t.role != "other" for end in range(1, depth + 1)}
    for keys in sections:
        section = lookup(draft.state, *keys)
        if not isinstance(section, dict):
            continue
        learn_from_scalars(draft, {key: value for key, value in section.items() if (*keys, key) not in weights})
        for key, value in section.items():
            # Plain SGD keeps no arrays, and its `opt_state` is empty.
            has_state = (*keys, key) in weights or key == "opt_state"
            if has_state and role_of_key(key_text(key)) == "optimizer" and role_of_path(keys) is None:
                held = {key_text(each) for where, _ in tensor_leaves(value) for each in where}
                kind = "Adam-like" if {"mu", "nu"} <= held else None
                draft.optimizers.append(OptimizerInfo("/".join((*keys, key_text(key))), kind))
