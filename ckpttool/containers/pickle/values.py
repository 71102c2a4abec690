"""What the pickled forms of Python's and numpy's own types stand for."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.machine import Builder, OldString, PickleMachine
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import BY_NAME, BY_NUMPY_CODE, DType, word_size
from ckpttool.model.errors import corrupt
from ckpttool.model.numbers import decode_one
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import Global, OrderedState, PickledObject, resolve
from ckpttool.sources.dense import checked_sizes, little_endian, view
from ckpttool.sources.strided import c_strides
from ckpttool.storage.blobs import MemoryBlob

_NUMPY = {"numpy": True}
_OLD_NUMPY = {"numpy": True, "module": "numpy.core.multiarray"}  # Most of numpy 1 cannot load the newer name.


def python_builders(machine: PickleMachine) -> dict[str, Builder]:
    """Stand-ins for the calls that pickle uses to spell plain data."""

    def copied(values: Any) -> Any:
        machine.hold(8 * len(values))  # A short pickle can ask for many copies of one long value.
        return values

    def ordered_dict(pairs: Any = ()) -> Any:
        pairs = copied(pairs.items() if isinstance(pairs, dict) else pairs)
        return OrderedState((machine.hashable(key), value) for key, value in pairs)

    def encode(text: Any, encoding: Any = "utf-8") -> Any:
        if not isinstance(text, str) or encoding not in ("latin1", "latin-1"):
            return NotImplemented
        machine.hold(len(text))
        return text.encode("latin-1")

    def make_bytearray(data: Any = b"", encoding: Any = None) -> Any:
        data = encode(data, encoding) if isinstance(data, str) else data
        if isinstance(data, Blob):
            return data
        return bytearray(copied(data)) if isinstance(data, bytes) else NotImplemented

    def make_set(kind: Callable[[Any], Any]) -> Builder:
        return lambda items=(): kind(map(machine.hashable, copied(items)))

    def reconstruct(cls: Any, base: Any, contents: Any) -> PickledObject:
        record = PickledObject(cls, made_by="new")
        if isinstance(contents, dict):
            record.items = contents
        elif contents is not None:
            record.args = (contents,)
        return machine.record(record)

    builtins: dict[str, Builder] = {
        "set": make_set(set),
        "frozenset": make_set(frozenset),
        "bytearray": make_bytearray,
        "bytes": lambda *args: NotImplemented if args else b"",
        "complex": lambda *parts: complex(*parts) if all(type(p) is float for p in parts) else NotImplemented,
    }
    return {
        "collections.OrderedDict": ordered_dict,
        "_codecs.encode": encode,
        "copyreg._reconstructor": reconstruct,
        "copy_reg._reconstructor": reconstruct,
        **{f"{module}.{name}": builder for name, builder in builtins.items() for module in ("builtins", "__builtin__")},
    }


def fill_value(machine: PickleMachine, record: PickledObject) -> None:
    """Set `record.value` if the record is of a well-known type and is complete."""
    callee, args = record.callee, record.args
    if type(callee) is not Global:
        return
    package = callee.module.partition(".")[0]
    if package == "numpy" or str(callee) == "dill._dill._create_array":
        record.value = _as_written_by(callee, _numpy_value(machine, callee.name, record))
    elif package == "pathlib" and all(isinstance(part, str) for part in args):
        record.value = "/".join(args).replace("//", "/", 1)
    elif str(callee) == "collections.Counter" and args and isinstance(args[0], dict):
        record.value = args[0]
    elif str(callee) == "collections.defaultdict":
        record.value = record.items = {}  # Its items arrive later, into this same dict.
    elif package == "torch":
        record.value = _torch_value(str(callee), args) if record.value is None else record.value
    elif str(callee) == "jax._src.array._reconstruct_array":
        record.value = _array(machine, *args[2][-4:])


def _as_written_by(callee: Global, value: Any) -> Any:
    is_old = isinstance(value, Tensor) and callee.module.startswith("numpy.core.")
    return replace(value, attributes=_OLD_NUMPY) if is_old else value


def _torch_value(name: str, args: tuple[Any, ...]) -> Any:
    if name == "torch.Size" and args and isinstance(args[0], (tuple, list)):
        return args[0]
    if name == "torch.device" and all(isinstance(part, (str, int)) for part in args):
        return ":".join(map(str, args))
    if name == "torch.torch_version.TorchVersion" and args and isinstance(args[0], str):
        return args[0]
    return None


def _numpy_value(machine: PickleMachine, name: str, record: PickledObject) -> Any:
    if name == "scalar" and len(record.args) == 2:
        return _scalar(*record.args)
    if name == "_reconstruct" and isinstance(record.state, tuple):
        return _array(machine, *record.state[-4:])
    if name == "_create_array":
        return _array(machine, *record.args[2][-4:])
    if name == "_frombuffer":
        data, dtype, shape, order, *axis_order = record.args
        return _array(machine, shape, dtype, order == "F", data, *axis_order)
    return None


def _numpy_dtype(record: Any) -> tuple[DType | None, bool]:
    """The dtype, where tensors have it too, and whether it is big-endian."""
    if not isinstance(record, PickledObject) or not record.args:
        return None, False
    code = record.args[0]
    dtype = BY_NAME.get(code.name) if isinstance(code, Global) else BY_NUMPY_CODE.get(code)
    order = record.state[1] if isinstance(record.state, tuple) else "<"
    return dtype, order == ">" or (order == "=" and sys.byteorder == "big")


def _as_bytes(data: Any) -> Any:
    return data.as_bytes() if isinstance(data, OldString) else data


def _scalar(dtype_record: Any, data: Any) -> Any:
    dtype, big_endian = _numpy_dtype(dtype_record)
    data = _as_bytes(data)
    if not isinstance(data, bytes):
        return None
    if dtype is None:
        is_text = isinstance(dtype_record, PickledObject) and str(dtype_record.args[0]).startswith("U")
        return data.decode("utf-32-be" if big_endian else "utf-32-le", "replace").rstrip("\0") if is_text else None
    if len(data) != dtype.itemsize:
        raise ValueError("a numpy scalar has the wrong size")
    if big_endian:
        size = word_size(dtype)
        data = b"".join(data[start : start + size][::-1] for start in range(0, len(data), size))
    return decode_one(data, dtype)


def as_blob(machine: PickleMachine, data: Any) -> Blob:
    data = _as_bytes(data)
    if isinstance(data, (bytes, bytearray)):
        return MemoryBlob(machine.path, data)
    if not isinstance(data, Blob):
        raise TypeError("bytes were expected")
    return data


def _array(machine: PickleMachine, shape: Any, dtype_record: Any, fortran: Any, data: Any, axes: Any = None) -> Any:
    if isinstance(data, list):  # An array of objects, which may hold tensors.
        return resolve(data[0]) if shape == () and data else data
    dtype, big_endian = _numpy_dtype(dtype_record)
    if dtype is None:  # Text, dates and records are no tensors: they stay objects.
        return None
    shape, blob = checked_sizes(machine.path, shape), as_blob(machine, data)
    if blob.size != math.prod(shape) * dtype.itemsize:
        raise corrupt(machine.path, f"a numpy array of {dtype} {list(shape)} has {blob.size:,} bytes")
    strides = c_strides(shape[::-1])[::-1] if fortran else c_strides(shape)
    if axes is not None:  # Stored in the order of its memory, to be transposed by `axes`.
        if sorted(axes) != list(range(len(shape))):
            raise ValueError("a numpy array's axis order does not fit its shape")
        shape, strides = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    source = view(blob, dtype, shape, strides, 0, machine.max_memory)
    return Tensor(dtype, shape, little_endian(source, dtype, big_endian), attributes=_NUMPY)
