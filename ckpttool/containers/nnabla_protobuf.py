"""nnabla's parameter protobuf, walked by hand so that the values stay in the file."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator

from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt, require_within, truncated
from ckpttool.model.limits import MAX_DIMENSIONS, MAX_HEADER_BYTES, MAX_TENSORS, over_limit
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous, checked_sizes
from ckpttool.storage.blobs import slice_of, stream

MAGIC = b"\xc2\x0c"  # The tag of the first parameter. The format has no other mark.
_PARAMETER, _NAME, _SHAPE, _DIMENSION, _DATA, _NEED_GRAD = 200, 1, 20, 1, 100, 101
_VARINT, _COUNTED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Reader:
    def __init__(self, blob: Blob) -> None:
        self.blob, self.file = blob, stream(blob, 4096)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self.file.read(1)):
                raise truncated(self.blob.path, "it ends in the middle of a protobuf number")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise ValueError("a number is too long")

    def fields(self, end: int) -> Iterator[tuple[int, int, int]]:
        """Each field's number, wire type, and value or length. A counted field's contents are next in the file."""
        while self.file.tell() < end:
            number, wire_type = divmod(self.varint(), 8)
            value = self.varint() if wire_type in (_VARINT, _COUNTED) else _FIXED_SIZES[wire_type]
            after = self.file.tell() + (0 if wire_type == _VARINT else value)
            require_within(self.blob.path, "a protobuf field", after, self.blob.size)
            if after > end:
                raise ValueError("a field runs past the end of its message")
            yield number, wire_type, value
            self.file.seek(after, io.SEEK_SET)

    def shape(self, end: int) -> list[int]:
        sizes: list[int] = []
        for number, wire_type, value in self.fields(end):
            if number == _DIMENSION and wire_type == _VARINT:
                sizes.append(value)
            elif number == _DIMENSION:
                stop = self.file.tell() + value
                while self.file.tell() < stop and len(sizes) <= MAX_DIMENSIONS:
                    sizes.append(self.varint())
        return sizes

    def parameter(self, end: int) -> tuple[str, Tensor]:
        path = self.blob.path
        name, sizes, start, size, need_grad = "", [], 0, 0, False
        for number, wire_type, value in self.fields(end):
            if (number, wire_type) == (_NAME, _COUNTED):
                name = self.file.read(min(value, MAX_HEADER_BYTES)).decode()
            elif (number, wire_type) == (_SHAPE, _COUNTED):
                sizes = self.shape(self.file.tell() + value)
            elif (number, wire_type) == (_DATA, _COUNTED):
                start, size = self.file.tell(), value
            elif (number, wire_type) == (_NEED_GRAD, _VARINT):
                need_grad = bool(value)
        shape = checked_sizes(path, sizes)
        if size != 4 * math.prod(shape):
            raise corrupt(path, f"{name} is float32 {list(shape)} but has {size:,} bytes")
        source = Contiguous(slice_of(self.blob, start, size, name), 0, 4)
        return name, Tensor(DType.FLOAT32, shape, source, attributes={"need_grad": need_grad})


def read(file: Blob) -> Document:
    reader, tensors = _Reader(file), {}
    with parsing(file.path, "the protobuf"):
        for number, wire_type, size in reader.fields(file.size):
            if (number, wire_type) == (_PARAMETER, _COUNTED):
                name, tensor = reader.parameter(reader.file.tell() + size)
                if name in tensors:
                    raise ValueError(f"{name} is listed twice")
                tensors[name] = tensor
                if len(tensors) > MAX_TENSORS:
                    raise over_limit(file.path, "the number of tensors", MAX_TENSORS)
    return Document(file.path, "protobuf", tensors)
