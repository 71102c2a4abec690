"""Live values to a tree that `torch.load(weights_only=True)` accepts, and back.

A value of a type that it does not accept is stored as a dict with a `TAG`, and comes back as that type.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from ckpttool.adapters.frameworks.checkpointer.layout import SHARDS_TAG, TAG
from ckpttool.containers.tree_json import tensor_leaves
from ckpttool.model.arrays import to_torch
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import BY_NAME, BY_NUMPY_CODE
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import Global, OrderedState, PickledObject
from ckpttool.training.shards import InShards
from ckpttool.training.snapshot import Snapshot, dtype_name, require_supported_sharding
from ckpttool.writers.plain_data import MAX_LONG1_BITS

_PLAIN = (type(None), bool, float, complex, str, bytes)
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_MAX_DEPTH = 100


def to_tree(value: Any, snapshot: Snapshot, where: str, depth: int = 0) -> Any:
    """Shares nothing that can change with `value`, but for the tensors of a snapshot that does not copy."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is int:
        return value if value.bit_length() <= MAX_LONG1_BITS else _tagged("int", hex(value))
    if depth > _MAX_DEPTH:
        raise _cannot_hold(where[:80], "nested without end")

    def inner(each: Any, key: Any = "") -> Any:
        return to_tree(each, snapshot, f"{where}/{key}", depth + 1)

    if kind in (list, tuple):
        return kind([inner(each, index) for index, each in enumerate(value)])
    if kind in (dict, OrderedDict, Counter) or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
        return _mapping(value, inner)
    if kind is set and all(map(_is_plain_key, value)):
        return set(value)
    if kind in (set, frozenset):
        return _tagged(kind.__name__, inner(list(value)))
    if kind is deque:
        return _tagged("deque", inner(list(value)), maxlen=value.maxlen)
    if kind is InShards:
        return _tagged(SHARDS_TAG, value.way)
    if kind is bytearray:
        return bytearray(value)
    if isinstance(value, PurePath):
        return _tagged("path", str(value))
    return _array_value(value, snapshot, where, inner)


def _tagged(tag: str, value: Any, **fields: Any) -> dict[str, Any]:
    return {TAG: tag, "value": value, **fields}


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return key.bit_length() <= MAX_LONG1_BITS if type(key) is int else type(key) in _PLAIN


def _mapping(value: Any, inner: Callable[..., Any]) -> Any:
    items: dict[Any, Any]
    if TAG in value or not all(map(_is_plain_key, value)):
        items = _tagged("dict", [(inner(key), inner(each, key)) for key, each in value.items()])
        if type(value) in (OrderedDict, Counter):
            return _tagged(type(value).__name__, items)
    else:
        items = {key: inner(each, key) for key, each in value.items()}
    if type(value) is defaultdict:
        return _tagged("defaultdict", items, factory=getattr(value.default_factory, "__name__", None))
    if type(value) is Counter:
        return PickledObject(Global("collections", "Counter"), (items,), value=items)
    if type(value) is OrderedDict:
        items = OrderedState(items)
        if hasattr(value, "_metadata"):
            items.attributes["_metadata"] = inner(value._metadata)
    return items


def _array_value(value: Any, snapshot: Snapshot, where: str, inner: Callable[..., Any]) -> Any:
    """The types of torch and numpy."""
    import numpy as np
    import torch

    require_supported_sharding(value, where)
    if isinstance(value, torch.Tensor):
        if value.layout != torch.sparse_coo:
            return snapshot.take(value, where)
        indices, shape = inner(value._indices()), tuple(value.shape)
        return _tagged("sparse", inner(value._values()), indices=indices, shape=shape, coalesced=value.is_coalesced())
    if isinstance(value, torch.dtype) and dtype_name(value) in BY_NAME:
        return Global("torch", dtype_name(value))
    if isinstance(value, torch.Size):
        return PickledObject(Global("torch", "Size"), (tuple(value),), value=tuple(value))
    if isinstance(value, torch.device):
        return PickledObject(Global("torch", "device"), (str(value),), value=str(value))
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.str[1:] in BY_NUMPY_CODE:
        if isinstance(value, np.generic):
            return _tagged("numpy_scalar", value.item(), dtype=value.dtype.str)
        if not (value.flags.c_contiguous and value.flags.writeable):
            value = value.copy()
        octets = torch.from_numpy(value.reshape(-1).view(np.uint8)) if value.size else torch.empty(0, dtype=torch.uint8)
        return _tagged("numpy_array", inner(octets), dtype=value.dtype.str, shape=value.shape)
    if isinstance(value, Mapping) and not isinstance(value, defaultdict):
        return inner(dict(value))
    raise _cannot_hold(where, f"a {type(value).__module__}.{type(value).__qualname__}")


def _cannot_hold(where: str, what: str) -> RefusedError:
    detail = f"{where} is {what}, which torch.load(weights_only=True) could not restore"
    return RefusedError(None, "cannot_hold", detail, "Give only tensors, numbers, text and containers")


def from_tree(tree: Any, path: Path, made: Mapping[Tensor, Any] | None = None) -> Any:
    """The live value, with its tensors on the CPU and their checksums checked. Nothing that a file names is called.

    The tensors in `made` are not read: it has what to put in their places.
    """
    made = made or {}
    leaves = [tensor for _, tensor in tensor_leaves(tree) if tensor not in made]
    return _Reviver(path, {**dict(zip(leaves, map(_as_saved, leaves, to_torch(leaves)), strict=True)), **made}).revive(
        tree
    )


def _as_saved(tensor: Tensor, value: Any) -> Any:
    return value.numpy() if (tensor.attributes or {}).get("numpy") else value


class _Reviver:
    def __init__(self, path: Path, tensors: Mapping[Tensor, Any]) -> None:
        self._path, self._tensors = path, tensors

    def revive(self, node: Any) -> Any:
        import torch

        if isinstance(node, Tensor):
            return self._tensors[node] if node in self._tensors else _as_saved(node, to_torch([node])[0])
        if isinstance(node, dict):
            items = {self.revive(key): self.revive(value) for key, value in node.items()}
            if not isinstance(node, OrderedState):
                return self._untagged(items) if TAG in items else items
            ordered: Any = OrderedDict(items)
            if "_metadata" in node.attributes:
                ordered._metadata = self.revive(node.attributes["_metadata"])
            return ordered
        if isinstance(node, (list, tuple, set, frozenset)):
            return type(node)(map(self.revive, node))
        if isinstance(node, Global) and node.module == "torch" and node.name in BY_NAME:
            return getattr(torch, node.name)
        if isinstance(node, PickledObject) and node.value is not None:
            kinds = {"collections.Counter": Counter, "torch.Size": torch.Size, "torch.device": torch.device}
            value = self.revive(node.value)
            return kinds[node.class_name](value) if node.class_name in kinds else value
        if isinstance(node, (Global, PickledObject)):
            raise self._foreign(node.class_name if isinstance(node, PickledObject) else str(node))
        return node.read() if isinstance(node, Blob) else node

    def _untagged(self, fields: Mapping[str, Any]) -> Any:
        import numpy as np
        import torch

        tag, value = fields[TAG], fields["value"]
        kinds = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter, "set": set, "frozenset": frozenset}
        if tag in kinds:
            return kinds[tag](value)
        if tag == "path":
            return Path(value)
        if tag == "int":
            return int(value, 16)
        if tag == "deque":
            return deque(value, fields["maxlen"])
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[fields["factory"]], value)
        if tag == "sparse":
            sparse = torch.sparse_coo_tensor(fields["indices"], value, fields["shape"], check_invariants=True)
            return sparse.coalesce() if fields["coalesced"] else sparse
        if tag in ("numpy_scalar", "numpy_array") and fields["dtype"][1:] in BY_NUMPY_CODE:
            dtype = np.dtype(fields["dtype"])
            if tag == "numpy_scalar":
                return dtype.type(value)
            return np.frombuffer(value.numpy().data, dtype).reshape(fields["shape"])
        raise self._foreign(str(tag))

    def _foreign(self, name: str) -> RefusedError:
        detail = f"the state to restore holds a {name}, which only running the file's code could rebuild"
        return RefusedError(self._path, "cannot_restore", detail, "Leave that part out with only=")
