"""A tree as the pickle of a torch file, in only the opcodes that `torch.load(weights_only=True)` knows.

The standard pickler would import every class that it names, so it cannot write one that is only a record.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.torch.tensors import STORAGE_DTYPES
from ckpttool.containers.tree_json import in_stable_order, unwritable
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.limits import MIB
from ckpttool.model.tensor import Tensor, forms_of
from ckpttool.model.ties import tied_groups
from ckpttool.model.tree import CONTAINERS, Global, OrderedState, PickledObject
from ckpttool.sources.quantized import Quantized, Unpacked
from ckpttool.sources.sparse import Sparse
from ckpttool.sources.strided import c_strides
from ckpttool.writers.plain_data import has_own_class
from ckpttool.writers.plan import as_tensor

_STORAGE_CLASSES = {dtype: name for name, dtype in STORAGE_DTYPES.items() if name != "UntypedStorage"}
_ORDERED_DICT = Global("collections", "OrderedDict")


@dataclass(frozen=True)
class _Storage:
    tensor: Tensor
    dtype: DType


@dataclass(frozen=True)
class _RawBytes:
    """A tensor's elements as a byte string inside the pickle."""

    tensor: Tensor


_NO_HOOKS = object()  # An empty OrderedDict that nothing refers to again.


def _rebuild(function: str, *args: Any) -> PickledObject:
    return PickledObject(Global("torch._utils", function), args)


class Pickler:
    """After `dump`, `segments` is the pickle, with tensors standing for their bytes, and `storages` its records."""

    def __init__(self, keep_objects: bool, leaves: Sequence[Tensor]) -> None:
        """`leaves` are the tensors of the tree that will be dumped."""
        # With no tie, and no tensor that is made of others, a storage is never looked for again.
        is_plain = all(form.layout == "dense" and not form.attributes for form in forms_of(leaves))
        self._may_share = not is_plain or bool(tied_groups(leaves))
        self.segments: list[bytearray | Tensor] = []
        self.storages: list[Tensor] = []
        self._keep_objects = keep_objects
        self._out = bytearray()
        self._memo: dict[Hashable, int] = {}
        self._puts = 0
        self._alive: list[Any] = []  # So that no id in the memo is reused.
        self._keys: dict[Hashable, str] = {}

    def dump(self, tree: Any) -> None:
        self._out += pickle.PROTO + b"\x02"
        self._save(tree)
        self._out += pickle.STOP
        self.segments.append(self._out)
        self._memo.clear()

    def _put(self, key: Hashable, node: Any = None) -> None:
        self._memo[key], self._puts = self._puts, self._puts + 1
        self._alive += [node] * (node is not None)
        self._out += pickle.LONG_BINPUT + struct.pack("<I", self._memo[key])

    def _recall(self, key: Hashable) -> bool:
        if (index := self._memo.get(key)) is not None:
            self._out += pickle.LONG_BINGET + struct.pack("<I", index)
        return index is not None

    def _save(self, node: Any) -> None:
        if node is None or isinstance(node, bool):
            self._out += pickle.NONE if node is None else pickle.NEWTRUE if node else pickle.NEWFALSE
        elif isinstance(node, int):
            self._integer(node)
        elif isinstance(node, str):
            data = node.encode("utf-8", "surrogatepass")
            self._out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif isinstance(node, float):
            self._out += pickle.BINFLOAT + struct.pack(">d", node)
        elif isinstance(node, Global):
            self._global(node)
        elif isinstance(node, Tensor):
            self._tensor(node)
        elif node is _NO_HOOKS:
            self._call(_ORDERED_DICT)
            self._put(_NO_HOOKS)
        elif isinstance(node, _Storage):
            self._storage(node)
        elif isinstance(node, CONTAINERS):
            if not self._recall(id(node)):
                self._container(node)
        elif isinstance(node, complex):
            self._call(Global("builtins", "complex"), node.real, node.imag)
        elif isinstance(node, bytearray):
            self._call(Global("builtins", "bytearray"), bytes(node))
        elif isinstance(node, (bytes, Blob, _RawBytes)):
            self._bytes(_RawBytes(as_tensor(node, "bytes")) if isinstance(node, Blob) else node)
        else:
            raise unwritable(f"a value of the type {type(node).__name__}, which cannot be written")

    def _integer(self, value: int) -> None:
        if 0 <= value < 256:
            self._out += pickle.BININT1 + bytes([value])
        elif -(1 << 31) <= value < 1 << 31:
            self._out += pickle.BININT + struct.pack("<i", value)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            size = len(data)
            self._out += (pickle.LONG1 + bytes([size]) if size < 256 else pickle.LONG4 + struct.pack("<I", size)) + data

    def _bytes(self, node: bytes | _RawBytes) -> None:
        if isinstance(node, _RawBytes) and self._keep_objects and node.tensor.nbytes > MIB:
            # Protocol 2 spells bytes as text, whose length depends on the values. This opcode can be streamed.
            self.segments += [self._out + pickle.BINBYTES8 + struct.pack("<Q", node.tensor.nbytes), node.tensor]
            self._out = bytearray()
        else:
            data = node if isinstance(node, bytes) else node.tensor.read()
            self._call(Global("_codecs", "encode"), data.decode("latin-1"), "latin1")

    def _global(self, node: Global) -> None:
        if self._recall(node):
            return
        outer, _, inner = node.name.rpartition(".")
        if outer:  # Protocol 2 has no qualified names.
            self._call(Global("builtins", "getattr"), Global(node.module, outer), inner)
        elif not str(node).isprintable():
            raise unwritable(f"the class {node}, whose name cannot be written")
        else:
            self._out += pickle.GLOBAL + f"{node.module}\n{node.name}\n".encode()
        self._put(node)

    def _tuple(self, members: Iterable[Any]) -> None:
        self._out += pickle.MARK
        for member in members:
            self._save(member)
        self._out += pickle.TUPLE

    def _call(self, callee: Any, *args: Any) -> None:
        self._save(callee)
        self._tuple(args)
        self._out += pickle.REDUCE

    def _add(self, opcode: bytes, values: list[Any] | None) -> None:
        if values:
            self._out += pickle.MARK
            for value in values:
                self._save(value)
            self._out += opcode

    def _container(self, node: Any) -> None:
        items: dict[Any, Any] | None = None
        elements, state = None, None
        if isinstance(node, tuple):
            self._tuple(node)
            if not any(isinstance(member, CONTAINERS) for member in node):
                return
        elif isinstance(node, (set, frozenset)):
            self._call(Global("builtins", type(node).__name__), in_stable_order(node))
        elif isinstance(node, OrderedState):
            self._call(_ORDERED_DICT)
            items, state = node, node.attributes or None
        elif isinstance(node, dict):
            self._out += pickle.EMPTY_DICT
            items = node
        elif isinstance(node, list):
            self._out += pickle.EMPTY_LIST
            elements = node
        else:
            self._instantiate(node)
            items, elements, state = node.items, node.elements, node.state
        self._put(id(node), node)
        self._add(pickle.APPENDS, elements)
        self._add(pickle.SETITEMS, [part for pair in (items or {}).items() for part in pair])
        if state is not None:
            self._save(state)
            self._out += pickle.BUILD

    def _instantiate(self, record: PickledObject) -> None:
        if record.made_by == "call":
            return self._call(record.callee, *record.args)
        self._save(record.callee)
        self._tuple(record.args)
        if record.kwargs:
            self._save(record.kwargs)
        self._out += pickle.NEWOBJ_EX if record.kwargs else pickle.NEWOBJ
        return None

    def _storage(self, storage: _Storage) -> None:
        tensor, kind = storage.tensor, _STORAGE_CLASSES.get(storage.dtype)
        key = str(len(self.storages))
        if self._may_share:
            key = self._keys.setdefault(tensor.memory or tensor, key)
        if int(key) == len(self.storages):
            self.storages.append(tensor)
        if kind is None:
            self._tuple(("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", tensor.nbytes))
        else:
            self._tuple(("storage", Global("torch", kind), key, "cpu", tensor.numel))
        self._out += pickle.BINPERSID

    def _tensor(self, tensor: Tensor) -> None:
        attributes = tensor.attributes or {}
        is_array = self._keep_objects and attributes.get("numpy") and tensor.dtype.numpy is not None
        # A parameter is one object wherever it appears: an optimizer finds its state by that.
        kind = "array" if is_array else "parameter" if attributes.get("parameter") else None
        identity = (kind, tensor.memory) if kind and tensor.memory else tensor
        if self._recall(identity):
            return
        record = _numpy_array(tensor) if is_array else self._wrapped(tensor, _plain_tensor(tensor))
        self._instantiate(record)
        self._put(identity)
        if record.state is not None:
            self._save(record.state)
            self._out += pickle.BUILD

    def _wrapped(self, tensor: Tensor, record: PickledObject) -> PickledObject:
        attributes = tensor.attributes or {}
        is_kept = bool(attributes) and (self._keep_objects or not has_own_class(tensor))
        state = attributes.get("state") if is_kept else None
        if attributes.get("parameter"):
            args = record, bool(attributes.get("requires_grad")), OrderedState()
            if state and "class" not in attributes:
                return _rebuild("_rebuild_parameter_with_state", *args, state)
            record = _rebuild("_rebuild_parameter", *args)
        if is_kept and "class" in attributes:
            args_of_type = record.callee, attributes["class"], record.args, state or {}
            return PickledObject(Global("torch._tensor", "_rebuild_from_type_v2"), args_of_type)
        return record


def _plain_tensor(tensor: Tensor) -> PickledObject:
    attributes, source, shape = tensor.attributes or {}, tensor.source, tensor.shape
    requires_grad = bool(attributes.get("requires_grad")) and not attributes.get("parameter")
    strides, dtype = c_strides([max(size, 1) for size in shape]), Global("torch", str(tensor.dtype))
    if source is None:
        return _rebuild("_rebuild_meta_tensor_no_storage", dtype, shape, strides, requires_grad)
    if isinstance(source, Sparse) and tensor.layout != "dense":
        layout = PickledObject(Global("torch.serialization", "_get_layout"), (f"torch.{tensor.layout}",))
        size = PickledObject(Global("torch", "Size"), (shape,))
        coalesced = (True,) if attributes.get("coalesced") else ()
        return _rebuild("_rebuild_sparse_tensor", layout, (*source.indices, source.values, size, *coalesced))
    if isinstance(source, Quantized):
        stored = as_tensor(source.integers.blob, tensor.name) if isinstance(source.integers, Unpacked) else tensor
        scheme = Global("torch", "per_tensor_affine" if source.axis is None else "per_channel_affine")
        parameters = scheme, source.scale, source.zero_point, *(() if source.axis is None else (source.axis,))
        storage = _Storage(stored, tensor.dtype)
        return _rebuild("_rebuild_qtensor", storage, 0, shape, strides, parameters, False, OrderedState())
    args = _Storage(tensor, tensor.dtype), 0, shape, strides, requires_grad, _NO_HOOKS
    if tensor.dtype in _STORAGE_CLASSES:
        return _rebuild("_rebuild_tensor_v2", *args)
    return _rebuild("_rebuild_tensor_v3", *args, dtype)


def _numpy_array(tensor: Tensor) -> PickledObject:
    code = str(tensor.dtype.numpy)
    dtype = PickledObject(Global("numpy", "dtype"), (code[1:], False, True))
    dtype.state = 3, code[0], None, None, None, -1, -1, 0
    module = (tensor.attributes or {}).get("module", "numpy._core.multiarray")
    record = PickledObject(Global(module, "_reconstruct"), (Global("numpy", "ndarray"), (0,), b"b"))
    record.state = 1, tensor.shape, dtype, False, _RawBytes(tensor)
    return record
