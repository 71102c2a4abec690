"""The MessagePack that `flax.serialization` writes: a tree whose arrays are ext values."""

from __future__ import annotations

import math
from typing import Any

from ckpttool.containers import messagepack
from ckpttool.containers.cursor import Budget
from ckpttool.containers.document import Document
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import BY_NAME, DType
from ckpttool.model.errors import corrupt, unsupported
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous, checked_sizes
from ckpttool.sources.sharded import Joined, Stretch
from ckpttool.sources.small_integers import BITS, widened

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


def read(file: Blob, max_memory: int) -> Document:
    budget = Budget(file.path, max_memory)
    tree = messagepack.read(file, budget, _joined_if_chunked, (), lambda code, data: _ext_value(code, data, budget))
    return Document(file.path, "flax", tree)


def dtype_named(name: str) -> DType | None:
    """By the name that numpy or ml_dtypes has for it."""
    dtype = BY_NAME.get(name)
    return dtype if dtype is not None and (dtype.category not in ("bits", "quantized") or dtype in BITS) else None


def _ext_value(code: int, data: Blob, budget: Budget) -> Any:
    if code not in (_ARRAY, _COMPLEX, _SCALAR):
        raise unsupported(data.path, f"it has a MessagePack ext value of type {code}, which flax does not write")
    fields = messagepack.read(data, budget, dict, ())
    if code == _COMPLEX:
        return complex(*map(float, fields))
    sizes, type_name, elements = fields
    shape, dtype = checked_sizes(data.path, sizes), dtype_named(type_name)
    if dtype is None:
        return Tensor(DType.BITS8, shape, None, "opaque")
    if elements.size != math.prod(shape) * dtype.itemsize:
        raise corrupt(data.path, f"an array of {dtype} {list(shape)} has {elements.size:,} bytes")
    return Tensor(dtype, shape, widened(Contiguous(elements, 0, dtype.itemsize), dtype))


def _joined_if_chunked(fields: dict[Any, Any]) -> Any:
    """An array over 1 GiB is a map of flat pieces."""
    if _CHUNKED not in fields:
        return fields
    sizes, chunks = ([fields[key][str(at)] for at in range(len(fields[key]))] for key in ("shape", "chunks"))
    dtype = chunks[0].dtype
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError("the shape of a chunked array is not whole numbers")
    if any(chunk.dtype is not dtype for chunk in chunks) or sum(chunk.numel for chunk in chunks) != math.prod(sizes):
        raise ValueError(f"the chunks of an array do not make up its shape {sizes}")
    if not all(chunk.has_data for chunk in chunks):
        return Tensor(dtype, tuple(sizes), None, "opaque")
    return Tensor(dtype, tuple(sizes), Joined.of([Stretch(c.source, 0, c.numel) for c in chunks], dtype.itemsize))
