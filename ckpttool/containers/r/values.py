"""The data among R's nodes: names, classes and variables, and whole values as Python's."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any

from ckpttool.containers.cursor import Budget
from ckpttool.containers.r import stream as r
from ckpttool.containers.r.stream import Node
from ckpttool.model.blob import Blob
from ckpttool.model.limits import MAX_NESTING, over_limit

_NA = -(1 << 31)
_BYTES_PER_VALUE = 40
_LONGEST_SEQUENCE = 1 << 20  # Of those such as 1:n, which R stores as their ends.
_INERT = {r.CLOSURE: "<R function>", r.ENVIRONMENT: "<R environment>", r.POINTER: "<R pointer>"}


def _tagged(cell: Node | None) -> Iterator[tuple[str, Any]]:
    while cell is not None and cell.type == r.PAIRLIST:
        tag, head, cell = cell.parts
        yield _symbol(tag), head


def _symbol(node: Node | None) -> str:
    name = node.parts[0].parts[0] if node is not None and node.type == r.SYMBOL else None
    return name if isinstance(name, str) else ""


class Values:
    """Interprets the nodes of one file. A node of the wrong form raises what `parsing` reports as damage."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def attribute(self, node: Node | None, name: str) -> list[Any]:
        pairs = _tagged(node.attributes[0]) if node is not None and node.attributes else ()
        return next((self.elements(value) or [] for tag, value in pairs if tag == name), [])

    def elements(self, node: Node | None) -> list[Any] | None:
        """A vector's numbers or strings, or a list's nodes. None for anything else, and for what stays in the file."""
        node = self.unwrapped(node)
        if node is None:
            return None
        if node.type == r.LIST:
            return node.parts
        if node.type == r.STRINGS:
            return [string.parts[0] if string.type == r.STRING else None for string in node.parts]
        if node.type == r.ALTREP:
            return self._expanded(_symbol(node.parts[0].parts[1]), node.parts[1])
        if node.type not in r.ITEM_SIZES or isinstance(data := node.parts[0], Blob):
            return None
        self._budget.hold(len(data) // r.ITEM_SIZES[node.type] * _BYTES_PER_VALUE)
        if node.type == r.COMPLEX:
            return [complex(*pair) for pair in struct.iter_unpack(">dd", data)]
        if node.type == r.DOUBLE:
            return list(struct.unpack(f">{len(data) // 8}d", data))
        kind = bool if node.type == r.LOGICAL else int
        return [None if value == _NA else kind(value) for (value,) in struct.iter_unpack(">i", data)]

    def unwrapped(self, node: Node | None) -> Node | None:
        """R wraps a shared vector, to give it attributes without a copy."""
        while node is not None and node.type == r.ALTREP and _symbol(node.parts[0].parts[1]).startswith("wrap_"):
            state = node.parts[1]
            if state.type not in (r.PAIRLIST, r.LIST):
                raise ValueError("a wrapper holds no vector")
            node = state.parts[1 if state.type == r.PAIRLIST else 0]
        return node

    def _expanded(self, kind: str, state: Node) -> list[Any] | None:
        if kind in ("compact_intseq", "compact_realseq"):
            count, start, step = self.elements(state) or []
            if not 0 <= count <= _LONGEST_SEQUENCE:
                return None
            self._budget.hold(int(count) * _BYTES_PER_VALUE)
            number = int if kind == "compact_intseq" else float
            return [number(start + index * step) for index in range(int(count))]
        if kind == "deferred_string" and (numbers := self.elements(state.parts[1])) is not None:
            self._budget.hold(len(numbers) * _BYTES_PER_VALUE)
            return [None if number is None else f"{number:.15g}" for number in numbers]
        return None

    def fields(self, node: Node | None) -> dict[str, Node | None]:
        """A named list's elements or an environment's variables. None is lost to a name that is empty or repeated."""
        inner = self.unwrapped(node)
        if inner is not None and inner.type == r.ENVIRONMENT:
            _, frame, table = inner.parts
            return dict(pair for bucket in (frame, *(self.elements(table) or ())) for pair in _tagged(bucket))
        if inner is None or inner.type != r.LIST:
            return {}
        return _by_name(self.attribute(node, "names"), inner.parts)

    def field(self, node: Node | None, *names: str) -> Node | None:
        for name in names:
            node = self.fields(node).get(name)
        return node

    def plain(self, node: Node | None, special: Callable[[Node, list[Any]], Any] | None = None, depth: int = 0) -> Any:
        """Lists become dicts or lists, a vector of one its value, and code a word that says what it was.

        `special` is given each node that has a class, with those classes; what it returns, unless None, stands for it.
        """
        if depth > MAX_NESTING:
            raise over_limit(self._budget.path, "the nesting of R lists", MAX_NESTING)
        if node is None or (inner := self.unwrapped(node)) is None:
            return None
        classes = self.attribute(node, "class")
        if special is not None and classes and (value := special(node, classes)) is not None:
            return value
        values = self.elements(inner)
        if values is None:
            is_vector = inner.type == r.RAW or inner.type in r.ITEM_SIZES
            return inner.parts[0] if is_vector else _INERT.get(inner.type, "<R object>")
        if inner.type == r.LIST:
            values = [self.plain(element, special, depth + 1) for element in values]
        elif "factor" in classes:
            levels = dict(enumerate(self.attribute(node, "levels"), start=1))
            values = [levels.get(value) for value in values]
        if inner.type != r.LIST and len(values) == 1:
            return values[0]
        return _by_name(self.attribute(node, "names"), values) or values


def _by_name(names: list[Any], values: list[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for position, (name, value) in enumerate(zip(names, values, strict=True) if names else (), start=1):
        key = name if isinstance(name, str) and name else str(position)
        while key in named:
            key = f"{key}#{position}"
        named[key] = value
    return named
