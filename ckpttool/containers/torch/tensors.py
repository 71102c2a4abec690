"""Our stand-ins for the functions that torch pickles call to rebuild tensors. Each gives a lazy `Tensor`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

from ckpttool.containers.pickle.machine import Builder, PickleMachine
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import BY_NAME, DType
from ckpttool.model.errors import corrupt, unsupported
from ckpttool.model.limits import MAX_TENSORS, over_limit
from ckpttool.model.numbers import decode_one
from ckpttool.model.table import Form, Table
from ckpttool.model.tensor import Layout, Source, Tensor, unplaced
from ckpttool.model.tree import Global, PickledObject, resolve
from ckpttool.sources.dense import Adjusted, Contiguous, checked_sizes, little_endian, view
from ckpttool.sources.strided import c_strides

STORAGE_DTYPES = {
    "DoubleStorage": DType.FLOAT64, "FloatStorage": DType.FLOAT32, "HalfStorage": DType.FLOAT16,
    "BFloat16Storage": DType.BFLOAT16, "LongStorage": DType.INT64, "IntStorage": DType.INT32,
    "ShortStorage": DType.INT16, "CharStorage": DType.INT8, "ByteStorage": DType.UINT8, "BoolStorage": DType.BOOL,
    "ComplexFloatStorage": DType.COMPLEX64, "ComplexDoubleStorage": DType.COMPLEX128, "QInt8Storage": DType.QINT8,
    "QUInt8Storage": DType.QUINT8, "QInt32Storage": DType.QINT32, "QUInt4x2Storage": DType.QUINT4X2,
    "QUInt2x4Storage": DType.QUINT2X4, "UntypedStorage": DType.UINT8,
}  # fmt: skip
_PACKED_BITS = {DType.QUINT4X2: 4, DType.QUINT2X4: 2}
_SPARSE_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
_OLD_TENSOR_CLASS = re.compile(
    r"torch\.(nn\.parameter\.Parameter|autograd\.variable\.Variable|(cuda\.)?[A-Z][a-z]+Tensor)"
)
_STORAGE = Global("torch", "Storage")
_NESTED = {"nested": True}
_REQUIRES_GRAD = {"requires_grad": True}


@dataclass(frozen=True, slots=True)
class Storage:
    blob: Blob
    dtype: DType
    big_endian: bool = False


def storage_dtype(machine: PickleMachine, storage_class: Any) -> DType:
    name = storage_class.name if isinstance(storage_class, Global) else None
    if name not in STORAGE_DTYPES:
        raise unsupported(machine.path, f"the storage class {name} is not known")
    return STORAGE_DTYPES[name]


def as_record(storage: Storage) -> PickledObject:
    """What a pickle holds for a storage. Saved by itself, outside any tensor, it shows as its flat contents."""
    count = storage.blob.size // storage.dtype.itemsize
    source = Contiguous(storage.blob, 0, storage.dtype.itemsize)
    flat = Tensor(storage.dtype, (count,), little_endian(source, storage.dtype, storage.big_endian))
    return PickledObject(_STORAGE, state=storage, value=flat)


def _form_in(table: Table, dtype: DType, shape: tuple[int, ...], requires_grad: bool) -> Form:
    return Form(dtype, shape, "dense", _REQUIRES_GRAD if requires_grad else None, table)


class TensorBuilders:
    def __init__(self, machine: PickleMachine) -> None:
        self.machine, self.path = machine, machine.path
        self._form = cache(_form_in)

    def table(self) -> dict[str, Builder]:
        utils: dict[str, Builder] = {
            "_rebuild_tensor": self.dense,
            "_rebuild_tensor_v2": self.dense,
            "_rebuild_tensor_v3": self.dense_untyped,
            "_rebuild_parameter": self.parameter,
            "_rebuild_parameter_with_state": self.parameter,
            "_rebuild_qtensor": self.quantized,
            "_rebuild_sparse_tensor": self.sparse,
            "_rebuild_sparse_csr_tensor": self.sparse,
            "_rebuild_nested_tensor": self.nested,
            "_rebuild_meta_tensor_no_storage": self.meta,
            "_rebuild_wrapper_subclass": self.wrapper,
            "_rebuild_device_tensor_from_cpu_tensor": self.from_device,
            "_rebuild_device_tensor_from_numpy": self.from_device,
            "_rebuild_xla_tensor": self.from_device,
        }
        subclasses = ("_rebuild_from_type", "_rebuild_from_type_v2")
        return {
            **{f"torch._utils.{name}": builder for name, builder in utils.items()},
            **{f"torch.{module}.{name}": self.subclass for module in ("_tensor", "tensor") for name in subclasses},
            "torch.nn.parameter.Parameter": lambda data=None, requires_grad=True: self.parameter(data, requires_grad),
            "torch.nested._internal.nested_tensor._rebuild_njt": self.jagged,
            "torch.nn.parameter.UninitializedParameter": self.uninitialized,
            "torch.nn.parameter.UninitializedBuffer": self.uninitialized,
        }

    def _dtype(self, named: Any) -> DType:
        name = named.name if isinstance(named, Global) else None
        if name not in BY_NAME:
            raise unsupported(self.path, f"the dtype {name} is not known")
        return BY_NAME[name]

    def _shape(self, size: Any) -> tuple[int, ...]:
        return checked_sizes(self.path, resolve(size))

    def _storage(self, record: Any) -> Storage:
        if type(record) is not PickledObject or type(record.state) is not Storage:
            raise TypeError("a tensor's storage is not a storage")
        return record.state

    def _tensor(self, node: Any) -> Tensor:
        tensor = resolve(node)
        if not isinstance(tensor, Tensor):
            raise TypeError("a tensor was expected")
        return tensor

    def _view(self, storage: Storage, dtype: DType, offset: Any, shape: tuple[int, ...], stride: Any) -> Source:
        strides = checked_sizes(self.path, resolve(stride), "stride")
        if type(offset) is not int or offset < 0:
            raise ValueError("a tensor's offset is not a whole number")
        source = view(storage.blob, dtype, shape, strides, offset, self.machine.max_memory)
        return little_endian(source, dtype, storage.big_endian)

    def dense(
        self, record: Any, offset: Any, size: Any, stride: Any, requires_grad: Any = False, hooks: Any = None,
        flags: Any = None, *, dtype: DType | None = None,
    ) -> Tensor:  # fmt: skip
        storage, shape = self._storage(record), self._shape(size)
        dtype = dtype or storage.dtype
        source = self._view(storage, dtype, offset, shape, stride)
        if flags:
            if unknown := [flag for flag in flags if flag not in ("conj", "neg")]:
                raise unsupported(self.path, f"a tensor has the flag {unknown[0]}, whose effect is not known")
            if dtype.category not in ("float", "complex", "int"):
                raise ValueError(f"a {dtype} tensor cannot be negated")
            source = Adjusted(source, dtype, conjugate=bool(flags.get("conj")), negate=bool(flags.get("neg")))
        elif type(source) is Contiguous and (cell := source.blob.cell):
            form = self._form(cell[0], dtype, shape, bool(requires_grad))
            if form.nbytes == source.blob.size:  # It is all of its record, as nearly every tensor is.
                return unplaced(form, cell[1])
        return Tensor(dtype, shape, source, attributes=_REQUIRES_GRAD if requires_grad else None)

    def dense_untyped(self, *args: Any) -> Tensor:
        return self.dense(*args[:6], *args[7:], dtype=self._dtype(args[6]))

    def parameter(self, data: Any, requires_grad: Any, hooks: Any = None, state: Any = None) -> Any:
        tensor = resolve(data)
        if not isinstance(tensor, Tensor):
            return NotImplemented
        added = {"parameter": True, "requires_grad": bool(requires_grad), **({"state": state} if state else {})}
        return replace(tensor, attributes={**(tensor.attributes or {}), **added})

    def with_state(self, target: Any, state: Any) -> Any:
        """torch 0.3 and earlier made a tensor or a parameter first, and gave it one of three states afterwards."""
        if not isinstance(target, Tensor) or not isinstance(state, tuple) or len(state) not in (3, 4, 5):
            return NotImplemented
        if len(state) == 3:  # Flags and hooks, which change no value.
            return target
        values = self.dense(*state) if len(state) == 4 else self._tensor(state[0])
        return replace(values, attributes=target.attributes)

    def fill_old_tensor(self, record: PickledObject) -> None:
        """For the classes of that age that are made empty, or around a tensor, and are no function of ours."""
        if type(record.callee) is not Global or not _OLD_TENSOR_CLASS.fullmatch(record.class_name):
            return
        given = resolve(record.args[0]) if record.args else None
        start = given if isinstance(given, Tensor) else self.uninitialized()
        tensor = start if record.state is None else self.with_state(start, record.state)
        if isinstance(tensor, Tensor) and tensor.has_data:
            record.value = tensor

    def subclass(self, rebuild: Any, cls: Any, args: Any, state: Any) -> Any:
        tensor = resolve(self.machine.call(rebuild, args))
        if not isinstance(tensor, Tensor):
            return NotImplemented
        added = {"class": cls, **({"state": state} if state else {})}
        return replace(tensor, attributes={**(tensor.attributes or {}), **added})

    def wrapper(self, cls: Any, dtype: Any, size: Any, *rest: Any) -> Tensor:
        """A subclass such as DTensor, whose inner tensors are a shard or an encoding of its values, not the values."""
        return Tensor(self._dtype(dtype), self._shape(size), None, "opaque")

    def meta(self, dtype: Any, size: Any, *rest: Any) -> Tensor:
        return Tensor(self._dtype(dtype), self._shape(size), None, "meta")

    def uninitialized(self, *args: Any) -> Tensor:
        return Tensor(DType.FLOAT32, (0,), None, "meta")

    def from_device(self, data: Any, dtype: Any, *rest: Any) -> Tensor:
        # numpy has no bfloat16, so such a tensor was widened to be saved. It is shown as it is stored.
        return replace(self._tensor(data), attributes=None)

    def nested(self, buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Any:
        """A nested tensor, as the list of the tensors in it."""
        flat = self._tensor(buffer)
        place = flat.source.verbatim() if flat.source else None
        if place is None:
            return NotImplemented
        blob, first = place[0], place[1] // flat.dtype.itemsize
        parts = []
        for shape, stride, (offset,) in zip(self._rows(sizes), self._rows(strides), self._rows(offsets), strict=True):
            source = view(blob, flat.dtype, shape, stride, first + offset, self.machine.max_memory)
            parts.append(Tensor(flat.dtype, shape, source, attributes=_NESTED))
        return PickledObject(Global("torch.nested", "nested_tensor"), (parts,), value=parts)

    def jagged(self, fields: Any) -> Any:
        """A nested tensor of the jagged layout stays a record of its call, with its values marked."""
        if isinstance(fields, dict) and isinstance(values := fields.get("values"), Tensor):
            fields["values"] = replace(values, attributes={**(values.attributes or {}), **_NESTED})
        return NotImplemented

    def _rows(self, node: Any) -> list[tuple[int, ...]]:
        table = self._tensor(node)
        if max(table.numel, *table.shape) > MAX_TENSORS:
            raise over_limit(self.path, "the size of a nested tensor's table", MAX_TENSORS)
        self.machine.hold(table.numel * 64)
        raw, size, width = table.read(), table.dtype.itemsize, math.prod(table.shape[1:])
        numbers = [decode_one(raw[start : start + size], table.dtype) for start in range(0, len(raw), size)]
        return [checked_sizes(self.path, numbers[row * width : (row + 1) * width]) for row in range(table.shape[0])]

    def quantized(self, record: Any, offset: Any, size: Any, stride: Any, parameters: Any, *rest: Any) -> Tensor:
        from ckpttool.sources.quantized import Quantized, Unpacked

        storage, shape = self._storage(record), self._shape(size)
        if storage.dtype.category != "quantized":
            raise ValueError(f"a quantized tensor is stored as {storage.dtype}")
        integers: Source
        if bits := _PACKED_BITS.get(storage.dtype):
            if offset or tuple(stride) != c_strides(shape):
                raise unsupported(self.path, f"a {storage.dtype} tensor is a view into a packed storage")
            if math.prod(shape) * bits > storage.blob.size * 8:
                raise corrupt(self.path, f"a {storage.dtype} tensor is larger than {storage.blob.label}")
            integers = Unpacked(storage.blob, bits)
        else:
            integers = self._view(storage, storage.dtype, offset, shape, stride)
        scheme, scale, zero_point, *axis = parameters
        if not scheme.name.startswith("per_channel"):
            return Tensor(storage.dtype, shape, Quantized(integers, float(scale), int(zero_point)), "quantized")
        scales, zero_points, along = self._tensor(scale), self._tensor(zero_point), range(len(shape))[axis[0]]
        if not scales.shape == zero_points.shape == (shape[along],):
            raise ValueError("a quantized tensor does not have one scale for each channel")
        return Tensor(storage.dtype, shape, Quantized(integers, scales, zero_points, along), "quantized")

    def sparse(self, layout: Any, data: Any) -> Tensor:
        from ckpttool.sources.sparse import Compressed, Coordinates, Sparse

        name = str(layout.args[0] if isinstance(layout, PickledObject) else layout).removeprefix("torch.")
        if name not in _SPARSE_LAYOUTS:
            raise unsupported(self.path, f"the tensor layout {name} is not known")
        count = 1 if name == "sparse_coo" else 2
        indices = tuple(self._tensor(part) for part in data[:count])
        values, shape = self._tensor(data[count]), self._shape(data[count + 1])
        source: Sparse
        if name == "sparse_coo":
            dimensions, entries = indices[0].shape
            fits = dimensions <= len(shape) and values.shape == (entries, *shape[dimensions:])
            source = Coordinates(self.path, shape, values, indices)
        else:
            compressed, plain = indices
            batch = len(plain.shape) - 1
            block = values.shape[batch + 1 : batch + 3] if name in ("sparse_bsr", "sparse_bsc") else ()
            fits = values.shape == (*plain.shape, *block, *shape[batch + 2 :]) and len(shape) >= batch + 2
            fits = fits and compressed.shape[:-1] == plain.shape[:-1] == shape[:batch] and bool(compressed.shape)
            height, width = block or (1, 1)
            source = Compressed(self.path, shape, values, indices, name.endswith("r"), (height, width))
        if not fits or any(part.dtype.category != "int" for part in indices) or math.prod(shape) >= 1 << 63:
            raise ValueError("a sparse tensor's parts do not fit its shape")
        attributes = {"coalesced": True} if name == "sparse_coo" and data[3:] == (True,) else None
        return Tensor(values.dtype, shape, source, cast(Layout, name), attributes=attributes)
