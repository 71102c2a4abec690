"""Reading safetensors. The header is held to the rules of the reference parser, which gives no byte offsets."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt, require_within, unsupported
from ckpttool.model.limits import MAX_HEADER_BYTES, MAX_TENSORS, over_limit
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous, checked_sizes
from ckpttool.storage.blobs import Slice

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


def is_safetensors(head: bytes) -> bool:
    """There is no magic number: a plausible length and the start of a JSON object stand in for one."""
    return head[6:8] == b"\0\0" and head[8:].lstrip()[:1] == b"{" and head[8:].lstrip()[1:].lstrip()[:1] in b'"}'


def read(file: Blob) -> Document:
    path = file.path
    header_size = int.from_bytes(file.read(0, 8), "little")
    require_within(path, "the header", 8 + header_size, file.size)
    if header_size > MAX_HEADER_BYTES:
        raise over_limit(path, f"a header of {header_size:,} bytes", MAX_HEADER_BYTES)
    with parsing(path, "the safetensors header"):
        header = json.loads(file.read(8, header_size).decode(), object_pairs_hook=_without_conflicts)
        metadata = header.pop(METADATA_KEY, None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata holds something other than text")
        if len(header) > MAX_TENSORS:
            raise over_limit(path, "the number of tensors", MAX_TENSORS)
        tensors, position = {}, 0
        for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
            entry = header.pop(name)
            begin, end = checked_sizes(path, entry["data_offsets"], "data_offsets")
            dtype, shape = _dtype_and_shape(path, name, entry)
            if begin != position:
                raise corrupt(
                    path, f"the data of {name} {'overlaps' if begin < position else 'leaves a gap after'} the last"
                )
            if end - begin != math.prod(shape) * dtype.itemsize:
                raise corrupt(path, f"{name} is {dtype} {list(shape)} but is given {end - begin:,} bytes")
            blob = Slice(path, end - begin, file, 8 + header_size + begin)
            tensors[name], position = Tensor(dtype, shape, Contiguous(blob, 0, dtype.itemsize)), end
    declared = 8 + header_size + position
    require_within(path, "the data that the header lists", declared, file.size)
    if declared < file.size:
        raise corrupt(path, f"{file.size - declared:,} bytes follow the last tensor")
    return Document(path, "safetensors", tensors, metadata)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs) and (twice := [key for key, value in pairs if merged[key] != value]):
        raise ValueError(f"{twice[0]} is listed twice, differently")
    return merged


def _dtype_and_shape(path: Path, name: str, entry: dict[str, Any]) -> tuple[DType, tuple[int, ...]]:
    dtype, shape = DTYPES.get(entry["dtype"]), checked_sizes(path, entry["shape"])
    if dtype is None:
        raise unsupported(path, f"{name} has the dtype {entry['dtype']}, which is not known")
    if packed := VALUES_PER_ELEMENT.get(dtype):
        if not shape or shape[-1] % packed:
            raise unsupported(path, f"the rows of {name}, {entry['dtype']} {list(shape)}, do not end on a whole byte")
        shape = (*shape[:-1], shape[-1] // packed)
    return dtype, shape
