"""Taking values out of a tree, and showing that two trees are the same in all else."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.limits import MIB
from ckpttool.model.tree import OrderedState, PickledObject

Where = tuple[Any, ...]
_MUTABLE = (dict, list, set, bytearray, PickledObject)


def without(node: Any, places: Sequence[Where]) -> Any:
    """A copy in which a dict lacks the key, and a list or tuple has None, so that what follows keeps its position."""
    if not places:
        return node
    if isinstance(node, PickledObject):
        return replace(node, items=without(node.items, places))

    def inner(key: Any, value: Any) -> Any:
        return without(value, [place[1:] for place in places if place[0] == key])

    if not isinstance(node, dict):
        return type(node)(None if (index,) in places else inner(index, each) for index, each in enumerate(node))
    copy = type(node)((key, inner(key, value)) for key, value in node.items() if (key,) not in places)
    if isinstance(node, OrderedState) and isinstance(copy, OrderedState):
        copy.attributes = node.attributes
    return copy


def are_same(first: Any, second: Any) -> bool:
    """For what a `PickleMachine` without builders reads. What is one object in the first must be one in the second."""
    pending = [(first, second)]
    partners: tuple[dict[int, int], dict[int, int]] = {}, {}
    while pending:
        a, b = pending.pop()
        if isinstance(a, _MUTABLE):
            if id(a) in partners[0] or id(b) in partners[1]:
                if partners[0].get(id(a)) != id(b):
                    return False
                continue
            partners[0][id(a)], partners[1][id(b)] = id(b), id(a)
        ours, theirs = _parts(a), _parts(b)
        if ours is None or theirs is None:
            if not _are_same_leaves(a, b):
                return False
        elif type(a) is not type(b) or len(ours) != len(theirs):
            return False
        else:
            pending += zip(ours, theirs, strict=True)
    return True


def _parts(node: Any) -> Sequence[Any] | None:
    if isinstance(node, PickledObject):
        return [getattr(node, field.name) for field in fields(node)]
    if isinstance(node, dict):
        return [*node, *node.values()]
    if isinstance(node, (set, frozenset)):
        return sorted(node, key=repr)
    return node if isinstance(node, (list, tuple)) else None


def _are_same_leaves(a: Any, b: Any) -> bool:
    if isinstance(a, Blob) and isinstance(b, Blob):
        return a.size == b.size and all(a.read(at, MIB) == b.read(at, MIB) for at in range(0, a.size, MIB))
    if type(a) is float and type(b) is float:  # NaN equals nothing, and 0.0 equals -0.0.
        return struct.pack("d", a) == struct.pack("d", b)
    return type(a) is type(b) and bool(a == b)
