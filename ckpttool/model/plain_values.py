"""Any part of a tree as plain data that JSON can hold, for configs and for showing the state."""

from __future__ import annotations

from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.limits import MIB
from ckpttool.model.numbers import decode_one
from ckpttool.model.pickle_names import call_text, runs_code
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import Global, PickledObject, key_text, mapping_of, resolve

MAX_VALUES = 500_000
_MAX_DEPTH = 40
ELIDED = "<...>"


def number_in(node: Any) -> int | float | None:
    """A Python number, numpy scalar or one-element tensor as a number."""
    value = resolve(node)
    if isinstance(value, Tensor) and value.source is not None and value.numel == 1:
        for blob in value.source.blobs():
            if (record := blob.enclosing()[0]).size <= MIB:
                record.verify()
        value = decode_one(value.read(), value.dtype)
    if type(value) is int:
        return value if value.bit_length() < 1000 else None
    return value if type(value) is float else None


def to_plain(node: Any) -> Any:
    """Objects become dicts of their attributes, or text. Cycles, and what lies past a limit, become `ELIDED`."""
    return Flattener().plain(node)


class Flattener:
    def __init__(self, max_values: int = MAX_VALUES) -> None:
        self._left = max_values  # Shared references can expand without bound.
        self._too_deep = False

    @property
    def cut_short(self) -> bool:
        return self._too_deep or self._left < 0

    def plain(self, node: Any, above: tuple[int, ...] = ()) -> Any:
        node = resolve(node)
        self._left -= 1 + (len(node) // 64 if isinstance(node, str) else 0)
        if node is None or isinstance(node, (bool, float)):
            return node
        if isinstance(node, int):
            return node if node.bit_length() <= 1024 else self.stand_in(node, above)
        self._too_deep |= len(above) > _MAX_DEPTH
        if id(node) in above or len(above) > _MAX_DEPTH or self._left < 0:
            return ELIDED
        above = (*above, id(node))
        if isinstance(node, dict):
            return self._dict(node, above)
        if isinstance(node, (list, tuple)):
            return [self.plain(value, above) for value in node[: self._left + 1]]
        if isinstance(node, (set, frozenset)):
            return sorted((self.plain(value, above) for value in node), key=repr)
        if isinstance(node, PickledObject):
            return self._object(node, above)
        return self.stand_in(node, above)

    def stand_in(self, node: Any, above: tuple[int, ...]) -> Any:
        """For what has no plain form."""
        if isinstance(node, Tensor):
            return f"<tensor {node.dtype} {list(node.shape)}>"
        if isinstance(node, int):
            return f"<an integer of {node.bit_length():,} bits>"
        if isinstance(node, (bytes, bytearray, Blob)):
            return f"<{node.size if isinstance(node, Blob) else len(node):,} bytes>"
        return str(node) if isinstance(node, (str, Global, complex, PickledObject)) else f"<{type(node).__name__}>"

    def _dict(self, mapping: Any, above: tuple[int, ...]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in mapping.items():
            if self._left < 0:
                return {**result, ELIDED: ELIDED}
            name = key_text(key)
            result[name if name not in result else f"{name}#{len(result)}"] = self.plain(value, above)
        return result

    def _object(self, record: PickledObject, above: tuple[int, ...]) -> Any:
        if runs_code(record.class_name):
            return f"<call {call_text(record)}>"
        attributes = record.attributes
        if record.class_name.startswith("omegaconf.") and ("_content" in attributes or "_val" in attributes):
            return self.plain(attributes.get("_content", attributes.get("_val")), above)
        if "_fields" in attributes and record.class_name.startswith("ml_collections."):
            return self.plain(attributes["_fields"], above)
        if "__dict__" in attributes:  # pydantic
            return self.plain(attributes["__dict__"], above)
        if mapping := mapping_of(record):
            return self._dict(mapping, above)
        if record.elements is not None:
            return self.plain(record.elements, above)
        if len(record.args) == 1 and isinstance(record.args[0], (str, int, float, dict)):  # An enum, or a subclass.
            return self.plain(record.args[0], above)
        if record.args and record.made_by == "new":  # A named tuple.
            return self.plain(record.args, above)
        return self.stand_in(record, above)
