"""Reading a GGUF file's header: its keys, and where each tensor lies."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt, require_within, unsupported
from ckpttool.model.limits import MAX_HEADER_BYTES, MAX_NESTING, MAX_TENSORS, MIB, over_limit
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor
from ckpttool.sources.blocks import Blocks
from ckpttool.sources.dense import Contiguous, checked_sizes, little_endian
from ckpttool.storage.blobs import slice_of

MAGIC = b"GGUF"
DTYPES = {
    0: DType.FLOAT32, 1: DType.FLOAT16, 2: DType.Q4_0, 3: DType.Q4_1, 6: DType.Q5_0, 7: DType.Q5_1, 8: DType.Q8_0,
    10: DType.Q2_K, 11: DType.Q3_K, 12: DType.Q4_K, 13: DType.Q5_K, 14: DType.Q6_K, 16: DType.IQ2_XXS, 17: DType.IQ2_XS,
    18: DType.IQ3_XXS, 19: DType.IQ1_S, 20: DType.IQ4_NL, 21: DType.IQ3_S, 22: DType.IQ2_S, 23: DType.IQ4_XS,
    24: DType.INT8, 25: DType.INT16, 26: DType.INT32, 27: DType.INT64, 28: DType.FLOAT64, 29: DType.IQ1_M,
    30: DType.BFLOAT16, 34: DType.TQ1_0, 35: DType.TQ2_0, 39: DType.MXFP4, 40: DType.NVFP4, 41: DType.Q1_0,
}  # fmt: skip
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LONGEST_KEPT_ARRAY = 256  # A setting for each layer is kept; a vocabulary is only counted.
_MAX_RANK = 4
_SMALLEST_ENTRY = 13  # Bytes.


@dataclass(frozen=True)
class LongArray:
    """An array that was stepped over."""

    length: int
    of: str

    def __str__(self) -> str:
        return f"<{self.length:,} {self.of}>"


class _Record(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


class _Header:
    """A window on the file that moves forward."""

    def __init__(self, file: Blob) -> None:
        self.file, self.path, self.position = file, file.path, len(MAGIC)
        self._start, self._window = 0, b""
        self.order = "<"

    def require(self, size: int) -> None:
        require_within(self.path, "the header", self.position + size, self.file.size)
        if self.position + size > MAX_HEADER_BYTES:
            raise over_limit(self.path, "the size of the header", MAX_HEADER_BYTES)

    def _reach(self, size: int) -> int:
        """Where in the window the next `size` bytes are."""
        if self.position + size > self._start + len(self._window):
            self.require(size)
            ahead = min(max(2 * self.position, 1 << 16), 4 * MIB)
            self._start, self._window = self.position, self.file.read(self.position, max(size, ahead))
        return self.position - self._start

    def take(self, size: int) -> bytes:
        at = self._reach(size)
        self.position += size
        return self._window[at : at + size]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"{self.order}{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def text(self) -> str:
        return self.take(self.numbers("Q")[0]).decode(errors="replace")

    def value(self, kind: int, key: str, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            return self._array(key, depth)
        if kind not in _NUMBERS:
            raise corrupt(self.path, f"{key} has a value of the unknown type {kind}")
        (number,) = self.numbers(_NUMBERS[kind])
        return _shortest(number) if kind == _FLOAT32 else number

    def _array(self, key: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise over_limit(self.path, "the nesting of arrays", MAX_NESTING)
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        self.require(count * struct.calcsize(f"<{_NUMBERS.get(kind, 'Q')}"))
        if count <= _LONGEST_KEPT_ARRAY and not key.startswith("tokenizer."):
            return [self.value(kind, key, depth + 1) for _ in range(count)]
        if kind in _NUMBERS:
            self.position += count * struct.calcsize(f"<{_NUMBERS[kind]}")
        elif kind == _STRING:
            self._skip_strings(count)
        else:
            for _ in range(count):
                self.value(kind, key, depth + 1)
        return LongArray(count, "numbers" if kind in _NUMBERS else "strings" if kind == _STRING else "arrays")

    def _skip_strings(self, count: int) -> None:
        length_at = struct.Struct(f"{self.order}Q").unpack_from
        while count:
            at = self._reach(8)
            window, last = self._window, len(self._window) - 8
            while count and at <= last:
                at += 8 + length_at(window, at)[0]
                count -= 1
            self.position = self._start + at
        self.require(0)


def _shortest(number: float) -> float:
    """The shortest decimal that is this float32, so that 1e-05 is shown as it was given."""
    stored = struct.pack("<f", number)
    shortened = (float(f"{number:.{digits}g}") for digits in range(1, 9) if abs(number) < 1e38)
    return next((each for each in shortened if struct.pack("<f", each) == stored), number)


def read(file: Blob) -> Document:
    """The tree has the keys under "keys", and the tensors by name under "tensors"."""
    header = _Header(file)
    with parsing(file.path, "the GGUF header"):
        _read_version(header)
        tensor_count, key_count = header.numbers("Q", 2)
        header.require((tensor_count + key_count) * _SMALLEST_ENTRY)
        if tensor_count + key_count > MAX_TENSORS:
            raise over_limit(file.path, "the number of keys and tensors", MAX_TENSORS)
        keys: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := header.text()) in keys:
                raise corrupt(file.path, f"the key {key[:100]} is listed twice")
            keys[key] = header.value(header.numbers("I")[0], key[:100])
        records = [_read_record(header) for _ in range(tensor_count)]
        alignment = keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise corrupt(file.path, f"general.alignment is {str(alignment)[:40]}, which is no power of 2")
        start = header.position + -header.position % alignment
        tensors = {each.name: _tensor(file, each, start, header.order == ">") for each in records}
        if len(tensors) < len(records):
            raise corrupt(file.path, "two tensors have the same name")
        _require_packed(file, records, tensors, alignment)
    return Document(file.path, "gguf", {"keys": keys, "tensors": tensors}, notes=tuple(_unknown_types(records)))


def _read_version(header: _Header) -> None:
    (version,) = header.numbers("I")
    if version & 0xFFFF == 0:
        header.order, version = ">", int.from_bytes(version.to_bytes(4, "little"), "big")
    if version not in (2, 3):
        raise unsupported(header.path, f"it is GGUF version {version}, and only versions 2 and 3 can be read")


def _read_record(header: _Header) -> _Record:
    name, (rank,) = header.text(), header.numbers("I")
    if rank > _MAX_RANK:
        raise corrupt(header.path, f"{name[:100]} has {rank:,} dimensions, and GGUF allows {_MAX_RANK}")
    shape = checked_sizes(header.path, header.numbers("Q", rank)[::-1])
    return _Record(name, shape, *header.numbers("I"), *header.numbers("Q"))


def _tensor(file: Blob, record: _Record, start: int, big_endian: bool) -> Tensor:
    dtype, shape = DTYPES.get(record.type), record.shape
    if dtype is None:
        require_within(file.path, record.name, start + record.offset, file.size)
        return Tensor(DType.BITS8, shape, None, "opaque", attributes={"scheme": f"GGUF type {record.type}"})
    if (shape[-1] if shape else 1) % dtype.block:
        raise corrupt(file.path, f"the rows of {record.name}, {list(shape)}, are no whole number of {dtype} blocks")
    blob = slice_of(file, start + record.offset, math.prod(shape) // dtype.block * dtype.itemsize, record.name)
    if dtype.block > 1:
        return Tensor(dtype, shape, Blocks(blob, dtype, big_endian), "quantized")
    return Tensor(dtype, shape, little_endian(Contiguous(blob, 0, dtype.itemsize), dtype, big_endian))


def _require_packed(file: Blob, records: list[_Record], tensors: dict[str, Tensor], alignment: int) -> None:
    """Each tensor begins where the last one's padding ends, as llama.cpp demands."""
    ordered = sorted(records, key=lambda record: (record.offset, tensors[record.name].numel))
    if ordered and ordered[0].offset:
        raise corrupt(file.path, f"there is a gap before the data of {ordered[0].name}")
    for record, following in pairwise(ordered):
        end = record.offset + tensors[record.name].nbytes
        if record.type in DTYPES and following.offset != end + -end % alignment:
            fault = "overlaps" if following.offset < end else "leaves a gap after"
            raise corrupt(file.path, f"the data of {following.name} {fault} that of {record.name}")


def _unknown_types(records: list[_Record]) -> Iterator[Note]:
    for kind in sorted({record.type for record in records} - DTYPES.keys()):
        names = some([record.name for record in records if record.type == kind])
        yield Note("unknown_quantization", f"the GGUF type {kind} is not known, so {names} cannot be read")
