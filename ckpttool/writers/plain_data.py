"""A tree with nothing in it that `torch.load(weights_only=True)` refuses: other objects become their contents."""

from __future__ import annotations

from typing import Any, Literal

from ckpttool.containers.torch.weights_only import ALLOWED_NAMES
from ckpttool.containers.tree_json import Where, in_stable_order, tensor_leaves
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import CONTAINERS, Global, OrderedState, PickledObject, children, key_text
from ckpttool.writers.bundle import ForeignObject

Outcome = Literal["plain", "kept", "recorded"]
MAX_LONG1_BITS = 255 * 8 - 1  # The restricted loader has no opcode for longer integers.
_ALLOWED_RECORDS = ("torch.Size", "torch.device", "collections.Counter")
# Config classes that keep their entries under one attribute, beside bookkeeping of their own.
_CONTENTS = {"omegaconf": ("_content", "_val"), "ml_collections": ("_fields",)}


def plain_data(tree: Any) -> tuple[Any, list[ForeignObject]]:
    """The tree with the same Tensor objects in it, and the objects that were replaced."""
    flattener = _Flattener("plain")
    return flattener.plain(tree, ()), flattener.found


def foreign_objects(tree: Any, outcome: Outcome) -> list[ForeignObject]:
    flattener = _Flattener(outcome)
    flattener.plain(tree, ())
    return flattener.found


class _Flattener:
    def __init__(self, outcome: Outcome) -> None:
        self.found: list[ForeignObject] = []
        self._outcome = outcome
        self._done: dict[int, tuple[Any, Any]] = {}  # The node is kept, so that its id is not reused.

    def _report(self, where: Where, class_name: str) -> None:
        self.found.append(ForeignObject("/".join(map(key_text, where)) or "/", class_name, self._outcome))

    def _remember(self, node: Any, result: Any) -> Any:
        self._done[id(node)] = result, node
        return result

    def plain(self, node: Any, where: Where) -> Any:
        if not isinstance(node, CONTAINERS):
            return self._leaf(node, where)
        if id(node) in self._done:
            return self._done[id(node)][0]
        if isinstance(node, PickledObject):
            return self._remember(node, self._object(node, where))
        if isinstance(node, dict):
            result = self._remember(node, OrderedState() if isinstance(node, OrderedState) else {})
            self._fill(result, node.items(), where)
            if isinstance(node, OrderedState):
                result.attributes = self.plain(node.attributes, where)
            return result
        if isinstance(node, list):
            result = self._remember(node, [])
            result += [self.plain(each, (*where, index)) for index, each in enumerate(node)]
            return result
        if isinstance(node, tuple):
            return self._remember(node, tuple([self.plain(each, (*where, index)) for index, each in enumerate(node)]))
        if isinstance(node, frozenset):
            self._report(where, "frozenset")
        return self._remember(node, {self._key(each, where) for each in in_stable_order(node)})

    def _leaf(self, node: Any, where: Where) -> Any:
        if isinstance(node, Tensor) and (attributes := node.attributes):  # The pickler leaves these attributes out.
            if attributes.get("numpy"):
                self._report(where, "numpy.ndarray")
            elif has_own_class(node):
                self._report(where, str(attributes.get("class", "torch.nn.Parameter")))
        elif isinstance(node, Global) and str(node) not in ALLOWED_NAMES:
            self._report(where, str(node))
            return str(node)
        elif isinstance(node, int) and node.bit_length() > MAX_LONG1_BITS:
            self._report(where, "int")
            return hex(node)
        return node

    def _key(self, key: Any, where: Where) -> Any:
        if type(key) is str:
            return key
        plain = self.plain(key, where)
        if isinstance(plain, set):
            return tuple(in_stable_order(plain))
        try:
            hash(plain)
        except TypeError:
            return key_text(key)
        return plain

    def _fill(self, result: dict[Any, Any], pairs: Any, where: Where) -> dict[Any, Any]:
        for key, value in pairs:
            plain = self._key(key, where)
            while plain in result:  # Two keys may have the same plain form.
                plain = f"{key_text(plain)}#{len(result)}"
            result[plain] = self.plain(value, (*where, key))
        return result

    def _object(self, record: PickledObject, where: Where) -> Any:
        name, attributes = record.class_name, record.attributes
        if name in _ALLOWED_RECORDS and record.value is not None:
            args = self.plain(record.args, where)
            return PickledObject(record.callee, args, value=record.value if name == "torch.device" else args[0])
        self._report(where, name)
        if record.value is not None:
            return self.plain(record.value, where)
        for key in (*_CONTENTS.get(name.partition(".")[0], ()), "__dict__"):
            if key in attributes:
                return self.plain(attributes[key], where)
        if record.state is None and record.items is None and not record.kwargs:
            if record.elements is not None and not any(tensor_leaves(record.args)):  # A deque's are only settings.
                return self.plain(record.elements, where)
            if record.elements is None and record.args:  # An enum, a named tuple, or a subclass of a plain type.
                return self.plain(record.args[0] if len(record.args) == 1 else record.args, where)
        is_attributes = attributes and not (record.args or record.kwargs or record.items or record.elements)
        return self._fill(self._remember(record, {}), attributes.items() if is_attributes else children(record), where)


def has_own_class(tensor: Tensor) -> bool:
    """Whether it is of a subclass, or carries attributes that are more than plain numbers and text."""
    attributes = tensor.attributes or {}
    state = attributes.get("state") or {}
    is_simple = isinstance(state, dict) and all(isinstance(v, bool | float | str | None) for v in state.values())
    return str(attributes.get("class", "torch.Tensor")) != "torch.Tensor" or not is_simple
