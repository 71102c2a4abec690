"""nnabla's parameter protobuf. The values stay in the file."""

from __future__ import annotations

import math
from itertools import islice

from ckpttool.containers.document import Document, parsing
from ckpttool.containers.protobuf import Span, fields, varints
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MAX_DIMENSIONS, MAX_TENSORS, over_limit
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous, checked_sizes
from ckpttool.storage.blobs import slice_of

MAGIC = b"\xc2\x0c"  # The tag of the first parameter. The format has no other mark.
_PARAMETER, _NAME, _SHAPE, _DIMENSION, _DATA, _NEED_GRAD = 200, 1, 20, 1, 100, 101


def read(file: Blob) -> Document:
    tensors = {}
    with parsing(file.path, "the protobuf"):
        for number, _, value in fields(file):
            if number == _PARAMETER and isinstance(value, Span):
                name, tensor = _parameter(file, value)
                if name in tensors:
                    raise ValueError(f"{name} is listed twice")
                tensors[name] = tensor
                if len(tensors) > MAX_TENSORS:
                    raise over_limit(file.path, "the number of tensors", MAX_TENSORS)
    return Document(file.path, "protobuf", tensors)


def _parameter(file: Blob, message: Span) -> tuple[str, Tensor]:
    name, sizes, data, need_grad = "", [], slice_of(file, 0, 0, "no data"), False
    for number, _, value in fields(message):
        if not isinstance(value, Span):
            need_grad = bool(value) if number == _NEED_GRAD else need_grad
        elif number == _NAME:
            name = value.read().decode()
        elif number == _SHAPE:
            sizes = _sizes(value)
        elif number == _DATA:
            data = value.blob()
    shape = checked_sizes(file.path, sizes)
    if data.size != 4 * math.prod(shape):
        raise corrupt(file.path, f"{name} is float32 {list(shape)} but has {data.size:,} bytes")
    return name, Tensor(DType.FLOAT32, shape, Contiguous(data, 0, 4), attributes={"need_grad": need_grad})


def _sizes(shape: Span) -> list[int]:
    sizes = (size for number, _, value in fields(shape) if number == _DIMENSION for size in varints(value))
    return list(islice(sizes, MAX_DIMENSIONS + 1))
