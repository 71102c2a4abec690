"""The role and name of each key of a bundle: from its object graph, or from the keys alone where it has none."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from ckpttool.adapters.common.vocabulary import words
from ckpttool.containers.cursor import Budget
from ckpttool.containers.tensorflow.bundle import last_fields, repeated
from ckpttool.model.tensor import ROLES, Role

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_SLOT = "/.OPTIMIZER_SLOT/"
_VALUE = "VARIABLE_VALUE"
_OPTIMIZER_WORDS = frozenset({"opt", "optim", "optimizer", "optimiser"})
_OPTIMIZER_KEY = re.compile(r"(^|/)(beta[12]_power(_\d+)?$|(Adam|Adamax|Nadam|SGD|RMSprop|Adagrad|Adadelta)(_\d+)?/)")
_AVERAGE = "ExponentialMovingAverage"
Route = tuple[str, ...]


class Place(NamedTuple):
    role: Role
    route: Route  # The names that lead to it from the root. A name-based checkpoint has only its key.


@dataclass(frozen=True)
class _Node:
    children: list[tuple[int, str]]
    keys: list[tuple[str, str]]  # The name of each attribute, and its key in the index.
    has_slots: bool

    @classmethod
    def parse(cls, message: bytes) -> _Node:
        children = [(each.get(1, 0), each.get(2, b"").decode()) for each in map(last_fields, repeated(message, 1))]
        attributes = map(last_fields, repeated(message, 2))
        keys = [(each.get(1, b"").decode(), each.get(3, b"").decode()) for each in attributes]
        return cls(children, keys, bool(repeated(message, 3)))


def by_object_graph(graph: bytes, budget: Budget) -> dict[str, Place]:
    """A key is the shortest path from the root, which with Keras 3 runs through the optimizer. So keys say nothing."""
    nodes = [_Node.parse(message) for message in repeated(graph, 1)]

    def role_under(route: Route, node: int) -> Role | None:
        if nodes[node].has_slots or not _OPTIMIZER_WORDS.isdisjoint(words(route[-1])):
            return "optimizer"
        if route[-1] == "ema" or (len(route) == 1 and "ema" in words(route[0])):
            return "ema"
        if len(route) == 1 and "rng" in words(route[0]):
            return "rng"
        return "other" if route[-1] == "keras_api" else None

    places: dict[str, Place] = {}
    entrances: dict[Role, deque[tuple[Route, int]]] = {role: deque() for role in ROLES}
    entrances["model"].append(((), 0))
    entered: set[int] = set()
    while role := next((role for role, queue in entrances.items() if queue), None):
        route, number = entrances[role].popleft()
        if number in entered:
            continue
        entered.add(number)
        for attribute, key in nodes[number].keys:
            places.setdefault(key, Place(role, route if attribute == _VALUE else (*route, attribute)))
        for child, name in nodes[number].children:
            budget.hold(8 * len(route))
            own = role_under((*route, name), child)
            entrances[role if own is None or role == "optimizer" else own].append(((*route, name), child))
    return {key: place for key, place in places.items() if _SLOT not in key}


def unreached(key: str) -> Place:
    """For an optimizer's slot, or a key that no object has as an attribute."""
    role: Role = "optimizer" if _SLOT in key else "other"
    return Place(role, (key.removesuffix(f"/.ATTRIBUTES/{_VALUE}"),))


def by_name(keys: Collection[str]) -> Callable[[str], Place]:
    """A key that is another key and one more part is that variable's slot."""
    known = set(keys)

    def place(key: str) -> Place:
        variable, _, last = key.rpartition("/")
        if variable in known:
            return Place("ema", (variable,)) if last == _AVERAGE else Place("optimizer", (key,))
        return Place(
            "optimizer" if _OPTIMIZER_KEY.search(key) else "other" if last == "global_step" else "model", (key,)
        )

    return place
