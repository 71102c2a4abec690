"""A `TensorProto`, whose values are raw bytes, a typed list, or a range of another file."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.containers.cursor import Budget
from ckpttool.containers.named_files import open_inside
from ckpttool.containers.onnx.varints import Varints
from ckpttool.containers.protobuf import Span, fields, varints
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType, word_size
from ckpttool.model.errors import DamagedError
from ckpttool.model.tensor import Tensor
from ckpttool.sources import small_integers
from ckpttool.sources.dense import Contiguous, checked_sizes
from ckpttool.sources.quantized import Unpacked
from ckpttool.storage.blobs import MemoryBlob, slice_of

Message = defaultdict[int, list[Any]]
STRING = 8
_DTYPES = {
    1: DType.FLOAT32, 2: DType.UINT8, 3: DType.INT8, 4: DType.UINT16, 5: DType.INT16, 6: DType.INT32, 7: DType.INT64,
    9: DType.BOOL, 10: DType.FLOAT16, 11: DType.FLOAT64, 12: DType.UINT32, 13: DType.UINT64, 14: DType.COMPLEX64,
    15: DType.COMPLEX128, 16: DType.BFLOAT16, 17: DType.FLOAT8_E4M3FN, 18: DType.FLOAT8_E4M3FNUZ,
    19: DType.FLOAT8_E5M2, 20: DType.FLOAT8_E5M2FNUZ, 21: DType.UINT4, 22: DType.INT4, 23: DType.FLOAT4_E2M1FN,
    24: DType.FLOAT8_E8M0FNU, 25: DType.UINT2, 26: DType.INT2,
}  # fmt: skip
_PACKED_BITS = {**small_integers.BITS, DType.FLOAT4_E2M1FN: 4}
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
_FLOATS, _INT32S, _STRINGS, _INT64S, _DOUBLES, _UINT64S = 4, 5, 6, 7, 10, 11
_TYPED_FIELDS = {
    DType.FLOAT32: _FLOATS, DType.COMPLEX64: _FLOATS, DType.FLOAT64: _DOUBLES, DType.COMPLEX128: _DOUBLES,
    DType.INT64: _INT64S, DType.UINT32: _UINT64S, DType.UINT64: _UINT64S,
}  # fmt: skip
_DECODED_AT_ONCE = 4096
_BYTES_PER_FIELD = 100


def parse(message: Blob | Span, budget: Budget) -> Message:
    """Each field's values. Nested messages and long values stay in the file."""
    if not isinstance(message, (Blob, Span)):
        raise ValueError("a number stands where a message should")
    found: Message = defaultdict(list)
    for number, _, value in fields(message):
        found[number].append(value)
        if len(found[number]) % 1000 == 0:
            budget.hold(1000 * _BYTES_PER_FIELD)
    return found


def text(message: Message, number: int) -> str:
    return str(message[number][-1].read().decode("utf-8", "replace")) if message[number] else ""


def integer(message: Message, number: int) -> int:
    return int(message[number][-1]) if message[number] else 0


def entries(messages: list[Any], budget: Budget) -> dict[str, str]:
    return {text(each, 1): text(each, 2) for each in (parse(message, budget) for message in messages)}


def name_of(tensor: Message) -> str:
    return text(tensor, _NAME)


@dataclass
class TensorReader:
    path: Path
    budget: Budget
    data_files: dict[str, Blob | None] = field(default_factory=dict)
    unknown_types: set[int] = field(default_factory=set)

    def shape(self, dims: list[Any]) -> tuple[int, ...]:
        return checked_sizes(self.path, [size for value in dims for size in varints(value)])

    def read(self, message: Message, name: str) -> Tensor | list[str]:
        shape, code = self.shape(message[_DIMS]), integer(message, _DATA_TYPE)
        if code == STRING:
            self.budget.hold(sum(each.size for each in message[_STRINGS]))
            return [each.read().decode("utf-8", "replace") for each in message[_STRINGS]]
        is_external = integer(message, _DATA_LOCATION) == 1
        stored = self._external(message, name) if is_external else None
        if (dtype := _DTYPES.get(code)) is None:
            self.unknown_types.add(code)
            return Tensor(DType.BITS8, shape, None, "opaque")
        bits = _PACKED_BITS.get(dtype, 8 * dtype.itemsize)
        size = -(-math.prod(shape) * bits // 8)
        if stored is None:
            stored = message[_RAW_DATA][-1].blob() if message[_RAW_DATA] else self._typed(message, dtype, size)
        elif "length" not in entries(message[_EXTERNAL_DATA], self.budget):  # Then it runs to the end of its file.
            stored = slice_of(stored, 0, size, name)
        if stored.size != size:
            raise ValueError(f"{name} is {dtype} {list(shape)}, and has {stored.size:,} bytes")
        source = Unpacked(stored, bits) if bits < 8 else Contiguous(stored, 0, dtype.itemsize)
        return Tensor(dtype, shape, small_integers.widened(source, dtype))

    def floats(self, values: list[Any]) -> Tensor:
        """An attribute's list of floats."""
        stored = self._fixed(values, 4)
        return Tensor(DType.FLOAT32, (stored.size // 4,), Contiguous(stored, 0, 4))

    def _external(self, message: Message, name: str) -> Blob:
        about = entries(message[_EXTERNAL_DATA], self.budget)
        location, offset = about["location"], int(about.get("offset") or 0)
        if location not in self.data_files:
            self.data_files[location] = open_inside(self.path.parent, location)
        if (file := self.data_files[location]) is None:
            detail = f"the file is missing, and {self.path.name} has its weights in it"
            raise DamagedError(self.path.parent / location, "missing_file", detail, "Copy it too, under this name")
        size = int(about["length"]) if "length" in about else max(file.size - offset, 0)
        if min(offset, size) < 0:
            raise ValueError(f"{name} has a negative offset or length")
        return slice_of(file, offset, size, name)

    def _typed(self, message: Message, dtype: DType, size: int) -> Blob:
        number = _TYPED_FIELDS.get(dtype, _INT32S)
        values, width = message[number], word_size(dtype)
        if number in (_FLOATS, _DOUBLES):
            return self._fixed(values, width)
        if len(values) == 1 and isinstance(values[0], Span) and values[0].size > _DECODED_AT_ONCE:
            if size > values[0].size * width:
                raise ValueError("a tensor has fewer numbers than its shape needs")
            return Varints(self.path, size, values[0].blob(), width)
        self.budget.hold(sum(width * (value.size if isinstance(value, Span) else 1) for value in values))
        data = bytearray()
        for value in values:
            for each in varints(value):
                data += each.to_bytes(8, "little")[:width]
        return MemoryBlob(self.path, data)

    def _fixed(self, values: list[Any], width: int) -> Blob:
        """Packed, the values are a plain array. Otherwise each is a field of its own."""
        if len(values) == 1 and isinstance(values[0], Span):
            return values[0].blob()
        self.budget.hold(sum(value.size if isinstance(value, Span) else width for value in values))
        pieces = (value.read() if isinstance(value, Span) else value.to_bytes(width, "little") for value in values)
        return MemoryBlob(self.path, b"".join(pieces))
