"""The values that a file holds: dicts, lists, tuples, sets, scalars, tensors, and inert stand-ins for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ckpttool.model.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant that a pickle names. It is only ever a name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class OrderedState(dict[Any, Any]):
    """An OrderedDict, with the attributes that were set on it, such as a state dict's `_metadata`."""

    __slots__ = ("attributes",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.attributes: dict[str, Any] = {}


@dataclass(slots=True, eq=False, repr=False)
class PickledObject:
    """An inert record of an object: what would have been called, with what, and the state it would be given."""

    callee: Any  # A Global, or the record of something that makes classes.
    args: tuple[Any, ...] = ()
    made_by: Literal["call", "new"] = "call"
    kwargs: dict[Any, Any] | None = None
    state: Any = None
    items: dict[Any, Any] | None = None  # Of a dict subclass.
    elements: list[Any] | None = None  # Of a list subclass.
    value: Any = field(default=None)  # The plain value that it stands for, where that is known.

    @property
    def class_name(self) -> str:
        return str(self.callee) if isinstance(self.callee, Global) else "object"

    @property
    def attributes(self) -> Mapping[Any, Any]:
        """The instance's `__dict__` and slots."""
        state = self.state
        if isinstance(state, dict):
            return state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
            return {**state[0], **state[1]} if isinstance(state[0], dict) else state[1]
        return {}

    def __repr__(self) -> str:
        return f"<{self.class_name}>"


CONTAINERS = (dict, list, tuple, set, frozenset, PickledObject)


def resolve(node: Any) -> Any:
    """A numpy scalar as a number, a numpy array as a tensor, a path as text; anything else as it is."""
    if type(node) is PickledObject and node.value is not None:
        return node.value
    return node


def mapping_of(node: Any) -> Mapping[Any, Any] | None:
    """A dict's items, or an object's items and attributes. Values are not resolved."""
    node = resolve(node)
    if isinstance(node, dict):
        return node
    if isinstance(node, PickledObject):
        attributes = node.attributes
        if node.items and attributes:
            return {**attributes, **node.items}
        return node.items or attributes or None
    return None


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    """The (key, resolved value) pairs one level down, whatever holds them."""
    node = resolve(node)
    if isinstance(node, dict):
        for key, value in node.items():
            yield key, resolve(value)
    elif isinstance(node, (list, tuple, set, frozenset)):
        for index, value in enumerate(node):
            yield index, resolve(value)
    elif isinstance(node, PickledObject):
        yield from _object_children(node)


def _object_children(node: PickledObject) -> Iterator[tuple[Any, Any]]:
    positional = [*(node.elements or ()), *node.args]
    for key, value in (*enumerate(positional), *(node.kwargs or {}).items(), *(node.items or {}).items()):
        yield key, resolve(value)
    if attributes := node.attributes:
        # Attribute dicts keep each entry twice, as an item and as an attribute.
        items = node.items or {}
        yield from ((k, resolve(v)) for k, v in attributes.items() if k not in items or items[k] is not v)
    elif node.state is not None and node.state != {}:
        yield "__state__", resolve(node.state)


def lookup(node: Any, *keys: Any) -> Any:
    """The resolved value under a path of dict keys or attribute names, or None."""
    for key in keys:
        mapping = mapping_of(node)
        if mapping is None:
            return None
        node = mapping.get(key)
    return resolve(node)


def key_text(key: Any) -> str:
    key = resolve(key)
    if isinstance(key, str):
        return key
    if isinstance(key, tuple):
        return f"({', '.join(map(key_text, key))})"
    if isinstance(key, int) and key.bit_length() > 1024:
        return hex(key)  # Python refuses to print very long integers in decimal.
    return "<tensor>" if isinstance(key, Tensor) else str(key)
