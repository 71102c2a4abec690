"""The names and roles of the tensors in Burn's records."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpttool.adapters.common.roles import Where
from ckpttool.model.checkpoint import OptimizerInfo
from ckpttool.model.tensor import Role, Tensor
from ckpttool.model.tree import children, key_text

_VERSION, _RANK = re.compile(r"V\d+"), re.compile(r"Rank\d+")
_KINDS = {
    "moment_2": "Adam or AdamW", "exp_avg_diff": "Adan", "square_avg": "RMSprop", "sum": "Adagrad",
    "velocity": "SGD or Muon",
}  # fmt: skip


@dataclass
class Contents:
    """What the records of one checkpoint hold. The model's is added first, as it has the names."""

    tensors: list[Tensor] = field(default_factory=list)
    optimizers: list[OptimizerInfo] = field(default_factory=list)

    def add(self, key: str, item: Any, role: Role) -> None:
        """`key` is the record's in the checkpoint's state, and `role` that of what is not an optimizer's."""
        leaves = list(_leaves(item, ()))
        for where, tensor in leaves:
            if isinstance(tensor, Tensor):
                name = ".".join(map(key_text, where)) if role == "model" else "/".join(map(key_text, (key, *where)))
                self.tensors.append(tensor.placed(role, name or "tensor", (key, *where)))
        names = parameter_names(self.tensors)
        fields: dict[Where, set[str]] = {(): set()} if role == "optimizer" and not leaves else {}
        for where, state in leaves:
            if not isinstance(state, Tensor):
                owner = [*where[:-3], names.get(where[-3], where[-3])]
                seen = fields.setdefault(where[:-3], set())
                for inner, tensor in _leaves(state.item, ()):
                    name = "/".join(map(key_text, (*owner, *inner)))
                    self.tensors.append(tensor.placed("optimizer", name, (key, *where, *inner)))
                    seen.add(name.rpartition("/")[2])
        for where, seen in fields.items():
            kind = next((kind for mark, kind in _KINDS.items() if mark in seen), None)
            self.optimizers.append(OptimizerInfo("/".join(map(key_text, (key, *where))), kind))


@dataclass(frozen=True)
class _State:
    """What an optimizer keeps for one parameter, found under `<id>`, `V1`, `Rank<d>`."""

    item: Any


def _leaves(node: Any, where: Where) -> Iterator[tuple[Where, Any]]:
    if isinstance(node, Tensor):
        yield where, node
    elif _is_state(where):
        yield where, _State(node)
    else:
        for key, child in children(node):
            yield from _leaves(child, (*where, key))


def _is_state(where: Where) -> bool:
    return len(where) > 2 and bool(_VERSION.fullmatch(str(where[-2])) and _RANK.fullmatch(str(where[-1])))


def parameter_names(tensors: Iterable[Tensor]) -> Mapping[str, str]:
    """The model's names by id. A parameter that two modules share goes by its first."""
    names: dict[str, str] = {}
    for tensor in tensors:
        if tensor.role == "model" and tensor.attributes:
            names.setdefault(tensor.attributes["id"], tensor.name)
    return names


def state_ids(item: Any) -> list[str]:
    """The ids of the parameters that an optimizer's record has state for."""
    return [where[-3] for where, leaf in _leaves(item, ()) if isinstance(leaf, _State)]
