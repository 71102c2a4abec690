"""Burn's tensors, in the forms that its encodings share."""

from __future__ import annotations

import math
import re
import struct
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.containers.cursor import Budget
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt, unsupported
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous, checked_sizes, little_endian
from ckpttool.sources.quantized import Quantized
from ckpttool.storage.blobs import MemoryBlob

METADATA_FIELDS = ("float", "int", "format", "version", "settings")
DTYPES = {
    "F64": DType.FLOAT64, "F32": DType.FLOAT32, "Flex32": DType.FLOAT32, "F16": DType.FLOAT16, "BF16": DType.BFLOAT16,
    "I64": DType.INT64, "I32": DType.INT32, "I16": DType.INT16, "I8": DType.INT8, "U64": DType.UINT64,
    "U32": DType.UINT32, "U16": DType.UINT16, "U8": DType.UINT8, "Bool": DType.BOOL,
}  # fmt: skip
_ARRAY_CODES = {
    DType.FLOAT64: "d", DType.FLOAT32: "f", DType.FLOAT16: "H", DType.BFLOAT16: "H", DType.INT64: "q",
    DType.INT32: "i", DType.INT16: "h", DType.INT8: "b", DType.UINT8: "B", DType.BOOL: "B",
}  # fmt: skip
_BIG_ENDIAN = array("H", [1]).tobytes() == b"\0\x01"
_TENSOR_FIELDS = {"bytes", "shape", "dtype"}


def rust_dtype(path: Path, name: str) -> DType:
    """The dtype for a Rust type in a record's metadata, such as `half::binary16::f16`."""
    dtype = DTYPES.get(name.rpartition("::")[2].upper())
    if dtype not in _ARRAY_CODES:
        raise unsupported(path, f"its numbers are of the Rust type {name}, which is not known")
    return dtype


def minor_version(version: str) -> int:
    """The 18 of 0.18.0. Any other form is taken to be newer than all that are known."""
    return int(match[1]) if (match := re.match(r"0\.(\d{1,4})\.", version)) else 10_000


def stored_tensor(blob: Blob, sizes: Any, stored: Any) -> Tensor:
    """From 0.14 on, a tensor is bytes with a shape and a dtype."""
    shape = checked_sizes(blob.path, sizes)
    if isinstance(stored, dict) and "QFloat" in stored:
        return _quantized(blob, shape, stored["QFloat"])
    if isinstance(stored, dict) and "Bool" in stored:
        stored = "U32" if stored["Bool"] == "U32" else "Bool"
    dtype = DTYPES.get(stored) if isinstance(stored, str) else None
    if dtype is None:
        raise unsupported(blob.path, f"a tensor has the dtype {str(stored)[:60]}, which is not known")
    if blob.size != math.prod(shape) * dtype.itemsize:
        raise corrupt(blob.path, f"a tensor is {dtype} {list(shape)} but has {blob.size:,} bytes")
    return Tensor(dtype, shape, Contiguous(blob, 0, dtype.itemsize))


def _quantized(blob: Blob, shape: tuple[int, ...], scheme: Any) -> Tensor:
    """int8 codes padded to whole words, then an int32 zero point if the scheme is affine, then a float32 scale."""
    mode, count = _per_tensor_mode(scheme, shape), math.prod(shape)
    size = 8 if mode == "Affine" else 4
    if mode not in ("Affine", "Symmetric") or blob.size - size != count + -count % 4:
        return Tensor(DType.BITS8, shape, None, "opaque", attributes={"scheme": "Burn's QFloat"})
    zero_point, scale = struct.unpack("<if", blob.read(blob.size - size).rjust(8, b"\0"))
    return Tensor(DType.QINT8, shape, Quantized(Contiguous(blob, 0, 1), scale, zero_point), "quantized")


def _per_tensor_mode(scheme: Any, shape: tuple[int, ...]) -> Any:
    """Each version spells int8 with one scale in its own way. The other schemes are packed differently in each."""
    match scheme:
        case {"PerTensorAffine": "QInt8"}:
            return "Affine"
        case {"PerTensorSymmetric": "QInt8"}:
            return "Symmetric"
        case {"PerTensor": [mode, "QInt8"]} | {"level": "Tensor", "mode": mode, "q_type": "QInt8"}:
            return mode
        case {"level": "Tensor", "mode": mode, "value": "Q8S" | "Q8F", "param": "F32", "store": store}:
            is_in_order = store in ("Native", "U32", {"PackedU32": 0}) and shape and shape[-1] % 4 == 0
            return mode if is_in_order else None
    return None


def with_id(tensor: Tensor, identifier: str) -> Tensor:
    """A parameter's id is all that ties it to its optimizer state."""
    return replace(tensor, attributes={"id": identifier})


class Assembler:
    """Is given each map of a named record, innermost first, and turns those that are tensors into them."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._path = budget, budget.path
        self.metadata: dict[str, str] = {}

    def __call__(self, fields: dict[Any, Any]) -> Any:
        keys = fields.keys()
        if not self.metadata and keys == set(METADATA_FIELDS):
            self.metadata = {key: str(value) for key, value in fields.items()}
        elif keys == _TENSOR_FIELDS:
            data = fields["bytes"]
            blob = data if isinstance(data, Blob) else self._packed(data, "B")
            return stored_tensor(blob, fields["shape"], fields["dtype"])
        elif keys == {"value", "shape"} and isinstance(fields["value"], (list, array)):
            return self._listed_tensor(fields["value"], checked_sizes(self._path, fields["shape"]))
        elif keys == {"id", "param"} and isinstance(fields["id"], str):
            if not isinstance(fields["param"], Tensor):
                raise corrupt(self._path, f"the parameter {fields['id'][:40]} holds no tensor")
            return with_id(fields["param"], fields["id"])
        elif len(keys & _TENSOR_FIELDS) > 1 and any(isinstance(value, (Blob, array)) for value in fields.values()):
            raise corrupt(self._path, f"a tensor has the fields {', '.join(map(str, keys))[:100]}")
        return {key: value.tolist() if isinstance(value, array) else value for key, value in fields.items()}

    def _listed_tensor(self, values: Any, shape: tuple[int, ...]) -> Tensor:
        """Up to 0.13, a tensor is a list of numbers, and only the record's metadata has a dtype."""
        if len(values) != math.prod(shape):
            raise corrupt(self._path, f"a tensor of shape {list(shape)} has {len(values):,} values")
        dtype = rust_dtype(self._path, self.metadata["float"])
        first = values[0] if len(values) else 0.0
        if type(first) is bool:
            dtype = DType.BOOL
        elif type(first) is int and dtype.itemsize == 2:  # The bits of half-precision floats, which are never negative.
            dtype = rust_dtype(self._path, self.metadata["int"]) if min(values) < 0 else dtype
        elif type(first) is int and all(type(value) is int for value in values):
            dtype = rust_dtype(self._path, self.metadata["int"])
        elif isinstance(values, list):  # JSON has null for NaN and the infinities alike.
            values = [math.nan if value is None else value for value in values]
        source = Contiguous(self._packed(values, _ARRAY_CODES[dtype]), 0, dtype.itemsize)
        return Tensor(dtype, shape, little_endian(source, dtype, _BIG_ENDIAN))

    def _packed(self, values: Any, code: str) -> Blob:
        if not isinstance(values, (list, array)):
            raise TypeError("a tensor's values are not a list")
        self._budget.hold(len(values) * array(code).itemsize)
        return MemoryBlob(self._path, array(code, values).tobytes())
