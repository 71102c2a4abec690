"""A state tree as JSON and back, with its key types, tuples, shared references and inert objects.

docs/stored-formats.md defines the encoding. Files keep it for good: only add to it, under a new manifest version.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.errors import RefusedError
from ckpttool.model.limits import MAX_HEADER_BYTES, MAX_KEY_PARTS
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import CONTAINERS, Global, OrderedState, PickledObject, children, resolve

Where = tuple[Any, ...]
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_OBJECT_FIELDS = ("callee", "args", "kwargs", "state", "items", "elements", "value")


def tensor_leaves(tree: Any) -> Iterator[tuple[Where, Tensor]]:
    """Every tensor in a tree with the keys that lead to it, depth first. A shared container is entered once."""
    root = resolve(tree)
    if isinstance(root, Tensor):
        yield (), root
    pending: list[tuple[Where, Iterator[tuple[Any, Any]]]] = [((), children(root))]
    entered = {id(root)}
    while pending:
        above, rest = pending[-1]
        for key, node in rest:
            if isinstance(node, Tensor):
                yield (*above, key), node
            elif isinstance(node, CONTAINERS) and id(node) not in entered:
                entered.add(id(node))
                pending.append(((*above, key), children(node)))
                break
        else:
            pending.pop()


def in_stable_order(members: Any) -> list[Any]:
    """A set's members in an order that is the same in every process, which a set's own is not."""
    return sorted(members, key=lambda each: repr(in_stable_order(each) if isinstance(each, frozenset) else each))


def unwritable(what: str) -> RefusedError:
    return RefusedError(None, "cannot_hold", f"the state holds {what}", "Name fewer roles in --include")


class Encoder:
    """`number_of` gives a tensor's place in the table of tensors that goes with the JSON."""

    def __init__(self, number_of: Callable[[Tensor], int]) -> None:
        self._number_of = number_of
        self._seen: dict[int, tuple[dict[str, Any], Any]] = {}  # The node is kept, so that its id is not reused.
        self._shared = 0

    def encode(self, node: Any) -> Any:
        if node is None or isinstance(node, (bool, str)):
            return node
        if isinstance(node, int):
            return node if abs(node) < 1 << 53 else {"int": hex(node)}
        if isinstance(node, float):
            return node if math.isfinite(node) else {"float": repr(node)}
        if isinstance(node, Tensor):
            return {"tensor": self._number_of(node)}
        if isinstance(node, Global):
            return {"global": [node.module, node.name]}
        if isinstance(node, complex):
            return {"complex": [self.encode(node.real), self.encode(node.imag)]}
        if isinstance(node, (bytes, bytearray, Blob)):
            if isinstance(node, Blob) and node.size > MAX_HEADER_BYTES // 2:
                raise unwritable(f"a byte string of {node.size:,} bytes, which is too long for a header")
            text = base64.b64encode(node.read() if isinstance(node, Blob) else node).decode()
            return {"bytearray" if isinstance(node, bytearray) else "bytes": text}
        if not isinstance(node, CONTAINERS):
            raise unwritable(f"a value of the type {type(node).__name__}, which cannot be written")
        return self._container(node)

    def _container(self, node: Any) -> dict[str, Any]:
        if id(node) in self._seen:
            first = self._seen[id(node)][0]
            if "id" not in first:
                first["id"], self._shared = self._shared, self._shared + 1
            return {"ref": first["id"]}
        result: dict[str, Any] = {}
        if isinstance(node, (tuple, frozenset)):  # Made from their members, so nothing inside can refer to them.
            is_tuple = isinstance(node, tuple)
            members = node if is_tuple else in_stable_order(node)
            result["tuple" if is_tuple else "frozenset"] = [self.encode(each) for each in members]
            if len(node) > 1:
                self._seen[id(node)] = result, node
            return result
        self._seen[id(node)] = result, node
        if isinstance(node, dict):
            kind = "ordered" if isinstance(node, OrderedState) else "dict"
            result[kind] = [[self.encode(key), self.encode(value)] for key, value in node.items()]
            if isinstance(node, OrderedState) and node.attributes:
                result["attributes"] = self.encode(node.attributes)
        elif isinstance(node, list):
            result["list"] = [self.encode(each) for each in node]
        elif isinstance(node, set):
            result["set"] = [self.encode(each) for each in in_stable_order(node)]
        else:
            result["object"] = node.made_by
            for name in _OBJECT_FIELDS:
                if (value := getattr(node, name)) is not None:
                    result[name] = self.encode(value)
        return result


class Decoder:
    """Malformed input raises what `containers.document.parsing` reports as damage."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._shared: dict[int, Any] = {}

    def decode(self, data: Any) -> Any:
        if not isinstance(data, dict):
            if isinstance(data, list):
                raise TypeError("a list has no tag")
            return data
        if "ref" in data:
            return self._shared[data["ref"]]
        if "tensor" in data:
            return self._tensors[data["tensor"]]
        if "dict" in data or "ordered" in data:
            return self._mapping(data)
        if "list" in data:
            values = self._remember(data, [])
            values += [self.decode(each) for each in data["list"]]
            return values
        if "object" in data:
            return self._object(data)
        for tag, kind in _SEQUENCES.items():
            if tag in data:
                read = self.decode if tag == "tuple" else self._key
                return self._remember(data, kind([read(each) for each in data[tag]]))
        ((tag, value),) = data.items()
        if tag == "complex":
            return complex(*map(self.decode, value))
        if tag == "global":
            return Global(*map(str, value))
        if tag in ("bytes", "bytearray"):
            return (bytes if tag == "bytes" else bytearray)(base64.b64decode(value, validate=True))
        if tag not in ("int", "float"):
            raise ValueError(f"the tag {tag} is not known")
        return int(value, 16) if tag == "int" else float(value)

    def _remember(self, data: dict[str, Any], node: Any) -> Any:
        if "id" in data:
            self._shared[data["id"]] = node
        return node

    def _key(self, data: Any) -> Any:
        """Hashing a tuple visits all of it, and shared references can make a short one vast."""
        key = self.decode(data)
        pending = [key]
        for part in pending:
            if isinstance(part, (tuple, frozenset)):
                pending += part
                if len(pending) > MAX_KEY_PARTS + 1:
                    raise ValueError("a dict key has too many parts")
        return key

    def _mapping(self, data: dict[str, Any]) -> Any:
        mapping = self._remember(data, {} if "dict" in data else OrderedState())
        for key, value in data["dict" if "dict" in data else "ordered"]:
            decoded = self._key(key)
            mapping[decoded] = self.decode(value)
        if "attributes" in data:
            mapping.attributes = _typed(self.decode(data["attributes"]), dict)
        return mapping

    def _object(self, data: dict[str, Any]) -> PickledObject:
        record: PickledObject = self._remember(data, PickledObject(None))
        record.made_by = "new" if data["object"] == "new" else "call"
        kinds: dict[str, Any] = {"args": tuple, "kwargs": dict, "items": dict, "elements": list}
        for name in _OBJECT_FIELDS:
            if name in data:
                setattr(record, name, _typed(self.decode(data[name]), kinds.get(name, object)))
        return record


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {kind.__name__} was expected")
    return value
