"""Reading safetensors. The header is held to the rules of the reference parser, which gives no byte offsets."""

from __future__ import annotations

import json
import struct
from functools import lru_cache
from sys import intern
from typing import Any

from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import CheckpointError, corrupt, require_within, unsupported
from ckpttool.model.limits import MAX_HEADER_BYTES, MAX_TENSORS, over_limit
from ckpttool.model.table import Form, row_numbers
from ckpttool.model.tensor import Tensor, unplaced
from ckpttool.sources.dense import checked_sizes
from ckpttool.sources.tables import Packed

METADATA_KEY = "__metadata__"
DTYPES = {
    "BOOL": DType.BOOL, "U8": DType.UINT8, "I8": DType.INT8, "U16": DType.UINT16, "I16": DType.INT16,
    "U32": DType.UINT32, "I32": DType.INT32, "U64": DType.UINT64, "I64": DType.INT64, "F16": DType.FLOAT16,
    "BF16": DType.BFLOAT16, "F32": DType.FLOAT32, "F64": DType.FLOAT64, "C64": DType.COMPLEX64,
    "F8_E4M3": DType.FLOAT8_E4M3FN, "F8_E5M2": DType.FLOAT8_E5M2, "F8_E4M3FNUZ": DType.FLOAT8_E4M3FNUZ,
    "F8_E5M2FNUZ": DType.FLOAT8_E5M2FNUZ, "F8_E8M0": DType.FLOAT8_E8M0FNU, "F4": DType.FLOAT4_E2M1FN_X2,
    "F6_E2M3": DType.FLOAT6_E2M3FN_X4, "F6_E3M2": DType.FLOAT6_E3M2FN_X4,
}  # fmt: skip
# The format's shapes count single values, where torch's count packed elements.
VALUES_PER_ELEMENT = {DType.FLOAT4_E2M1FN_X2: 2, DType.FLOAT6_E2M3FN_X4: 4, DType.FLOAT6_E3M2FN_X4: 4}
_ENTRY = struct.Struct(">2QI")  # Where its data begins and ends, which it sorts by, and the number of its form.
_PLACE_BYTES = 16


def is_safetensors(head: bytes) -> bool:
    """There is no magic number: a plausible length and the start of a JSON object stand in for one."""
    return head[6:8] == b"\0\0" and head[8:].lstrip()[:1] == b"{" and head[8:].lstrip()[1:].lstrip()[:1] in b'"}'


def read(file: Blob) -> Document:
    path = file.path
    header_size = int.from_bytes(file.read(0, 8), "little")
    require_within(path, "the header", 8 + header_size, file.size)
    if header_size > MAX_HEADER_BYTES:
        raise over_limit(path, f"a header of {header_size:,} bytes", MAX_HEADER_BYTES)
    header = _Header(Packed(file, 8 + header_size))
    with parsing(path, "the safetensors header"):
        entries = header.parse(file.read(8, header_size).decode())
        metadata = entries.pop(METADATA_KEY, None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata holds something other than text")
        if len(entries) > MAX_TENSORS:
            raise over_limit(path, "the number of tensors", MAX_TENSORS)
        tensors = header.tensors(entries)
    declared = header.table.positions[-1]
    require_within(path, "the data that the header lists", declared, file.size)
    if declared < file.size:
        raise corrupt(path, f"{file.size - declared:,} bytes follow the last tensor")
    return Document(path, "safetensors", tensors, metadata)


class _Header:
    def __init__(self, table: Packed) -> None:
        self.table, self._forms = table, list[Form]()

    def parse(self, text: str) -> Any:
        """Each tensor's entry is packed as soon as it is read, as a header can have a great many."""

        @lru_cache(None, typed=True)  # By type too, since 2.0 equals 2 and is no size.
        def form_number(code: Any, *shape: Any) -> int:
            self._forms.append(_form(self.table, "a tensor", code, shape))
            return len(self._forms) - 1

        def decode_object(pairs: list[tuple[str, Any]]) -> Any:
            merged = dict(pairs)
            if len(merged) < len(pairs) and (twice := [key for key, value in pairs if merged[key] != value]):
                raise ValueError(f"{twice[0]} is listed twice, differently")
            try:
                (begin, end), shape = merged["data_offsets"], merged["shape"]
                if type(begin) is type(end) is int and type(shape) is list:
                    return _ENTRY.pack(begin, end, form_number(merged["dtype"], *shape))
            except (LookupError, TypeError, ValueError, struct.error, CheckpointError):
                pass  # It is no entry, or a faulty one, which `tensors` reports with its name.
            return merged

        return json.loads(text, object_pairs_hook=decode_object)

    def tensors(self, entries: dict[str, Any]) -> dict[str, Tensor]:
        """In the order of their data, which must cover the file with no gap or overlap."""
        path, positions, first = self.table.file.path, self.table.positions, self.table.positions[0]
        for name in (name for name, entry in entries.items() if type(entry) is not bytes):
            checked_sizes(path, entries[name]["data_offsets"], "data_offsets")
            _form(self.table, name, entries[name]["dtype"], entries[name]["shape"])
            raise ValueError(f"{name} does not have two data_offsets")
        tensors, position = {}, 0
        for row, name in zip(row_numbers(len(entries)), self._by_place(entries), strict=False):
            begin, end, number = _ENTRY.unpack(entries.pop(name))
            form = self._forms[number]
            if begin != position:
                raise corrupt(
                    path, f"the data of {name} {'overlaps' if begin < position else 'leaves a gap after'} the last"
                )
            if end - begin != form.nbytes:
                raise corrupt(path, f"{name} is {form.dtype} {list(form.shape)} but is given {end - begin:,} bytes")
            tensors[intern(name)], position = unplaced(form, row), end  # Checkpoints of one model share their names.
            positions.append(first + end)
        return tensors

    def _by_place(self, entries: dict[str, Any]) -> list[str]:
        """Empty tensors can share a place, and then keep the header's order."""
        if all(form.nbytes for form in self._forms):
            return sorted(entries, key=entries.__getitem__)
        return sorted(entries, key=lambda name: entries[name][:_PLACE_BYTES])


def _form(table: Packed, name: str, code: Any, sizes: Any) -> Form:
    path = table.file.path
    dtype, shape = DTYPES.get(code), checked_sizes(path, sizes)
    if dtype is None:
        raise unsupported(path, f"{name} has the dtype {code}, which is not known")
    if packed := VALUES_PER_ELEMENT.get(dtype):
        if not shape or shape[-1] % packed:
            raise unsupported(path, f"the rows of {name}, {code} {list(shape)}, do not end on a whole byte")
        shape = (*shape[:-1], shape[-1] // packed)
    return Form(dtype, shape, table=table)
