"""The entries of a bundle as tensors and values. A variable that was saved in slices is one tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from ckpttool.containers.cursor import Budget
from ckpttool.containers.document import parsing
from ckpttool.containers.named_files import missing_shard, open_inside
from ckpttool.containers.protobuf import fields, signed
from ckpttool.containers.tensorflow.records import Record, strings_as_summed, variants_as_summed
from ckpttool.containers.tensorflow.table import read_table, unmasked
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import DamagedError, corrupt
from ckpttool.model.limits import MAX_HEADER_BYTES
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.dense import Contiguous, checked_sizes, little_endian
from ckpttool.sources.sharded import Tile, Tiled, coverage_fault
from ckpttool.storage.blobs import slice_of
from ckpttool.storage.files import exists

_STRING, _VARIANT = 7, 21
_DTYPES = {
    1: DType.FLOAT32, 2: DType.FLOAT64, 3: DType.INT32, 4: DType.UINT8, 5: DType.INT16, 6: DType.INT8,
    8: DType.COMPLEX64, 9: DType.INT64, 10: DType.BOOL, 11: DType.INT8, 12: DType.UINT8, 13: DType.INT32,
    14: DType.BFLOAT16, 15: DType.INT16, 16: DType.UINT16, 17: DType.UINT16, 18: DType.COMPLEX128, 19: DType.FLOAT16,
    22: DType.UINT32, 23: DType.UINT64, 24: DType.FLOAT8_E5M2, 25: DType.FLOAT8_E4M3FN, 26: DType.FLOAT8_E4M3FNUZ,
    28: DType.FLOAT8_E5M2FNUZ,
}  # fmt: skip
_WHOLE_AXIS = -1
_MAX_SHARDS = 99_999  # Their names have five digits.
Extents = list[tuple[int, int]]  # A slice's start and length on each axis.


def last_fields(message: Any) -> dict[int, Any]:
    """For a message with no repeated field. Protobuf leaves out those that are zero."""
    return {number: value for number, _, value in fields(_message(message))}


def repeated(message: Any, wanted: int) -> list[Any]:
    return [value for number, _, value in fields(_message(message)) if number == wanted]


def _message(value: Any) -> bytes:
    if not isinstance(value, bytes):
        raise ValueError("a number stands where a message should")
    return value


def _extent(axis: dict[int, Any]) -> tuple[int, int]:
    return axis.get(1, 0), signed(axis[2]) if 2 in axis else _WHOLE_AXIS


@dataclass(frozen=True)
class _Entry:
    name: str
    type_code: int
    shape: tuple[int, ...]
    slices: list[Extents]
    fields: dict[int, Any]

    @classmethod
    def parse(cls, path: Path, name: str, message: bytes) -> _Entry:
        known = last_fields(message)
        shape = checked_sizes(path, [last_fields(axis).get(1, 0) for axis in repeated(known.get(2, b""), 2)])
        slices = [[_extent(last_fields(axis)) for axis in repeated(each, 1)] for each in repeated(message, 7)]
        return cls(name, known.get(1, 0), shape, slices, known)


@dataclass
class Bundle:
    """Opening reads the index. Each entry is then read by itself, so that one missing data file hides no other."""

    index: Blob
    max_memory: int
    records: list[Blob] = field(default_factory=list)  # Of the entries that have been read.
    unread: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._budget = Budget(self.index.path, self.max_memory)
        self._table = read_table(self.index, self._budget)
        self._shards: dict[int, Blob] = {}
        with parsing(self.index.path, "the header of the index"):
            header = last_fields(self._table.pop(b""))
            self._shard_count, self._big_endian = int(header.get(1, 0)), header.get(2) == 1
            if self._shard_count > _MAX_SHARDS:
                raise ValueError(f"it has {self._shard_count:,} data files")
            self.keys = [key.decode() for key in self._table if not key.startswith(b"\0")]

    def read(self, key: str, largest_text: int = 1 << 20) -> Any:
        """A tensor, bytes or a list of bytes; or a description of what is not read."""
        with parsing(self.index.path, f"the entry {key}"):
            entry = _Entry.parse(self.index.path, key, self._table[key.encode()])
            if dtype := _DTYPES.get(entry.type_code):
                source = self._assembled(entry, dtype) if entry.slices else self._elements(entry, dtype)
                return Tensor(dtype, entry.shape, source)
            for _, part in self._slices(entry):
                self._not_numbers(part, largest_text=0)
            if not entry.slices and (texts := self._not_numbers(entry, largest_text)) is not None:
                return texts if entry.shape else texts[0]
        if entry.type_code not in (_STRING, _VARIANT):
            return Tensor(DType.BITS8, entry.shape, None, "opaque")
        self.unread.append(key)
        return f"<{'strings' if entry.type_code == _STRING else 'variants'} {list(entry.shape)}>"

    def read_message(self, key: str) -> bytes:
        """A string entry that describes the others, with its CRC checked."""
        message = self.read(key, MAX_HEADER_BYTES)
        if not isinstance(message, bytes):
            raise corrupt(self.index.path, f"{key} is not a string")
        self.records[-1].verify()
        return message

    def data_files(self) -> list[Path]:
        """Those that exist. TensorFlow also writes ones that hold no entry."""
        paths = (self.index.path.parent / self._data_name(number) for number in range(self._shard_count))
        return [path for number, path in enumerate(paths) if number in self._shards or exists(path)]

    def _data_name(self, number: int) -> str:
        return f"{self.index.path.name.removesuffix('.index')}.data-{number:05}-of-{self._shard_count:05}"

    def _stored(self, entry: _Entry) -> Blob:
        number = entry.fields.get(3, 0)
        if number not in self._shards:
            if not number < self._shard_count:
                raise ValueError(f"it lies in data file {number} of {self._shard_count}")
            name = self._data_name(number)
            if (file := open_inside(self.index.path.parent, name)) is None:
                raise missing_shard(self.index.path.parent / name, "this data file")
            self._shards[number] = file
        return slice_of(self._shards[number], entry.fields.get(4, 0), entry.fields.get(5, 0), entry.name)

    def _record(self, entry: _Entry, summed: Blob) -> Record:
        record = Record(summed.path, summed.size, summed, unmasked(entry.fields.get(6, 0)), entry.name)
        self.records.append(record)
        return record

    def _elements(self, entry: _Entry, dtype: DType) -> Source:
        stored = self._stored(entry)
        if stored.size != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"{dtype} {list(entry.shape)} does not take {stored.size:,} bytes")
        return little_endian(Contiguous(self._record(entry, stored), 0, dtype.itemsize), dtype, self._big_endian)

    def _not_numbers(self, entry: _Entry, largest_text: int) -> list[bytes] | None:
        """Keeps the entry's checksum, and gives its texts if it has any that are small enough to hold."""
        stored, count = self._stored(entry), math.prod(entry.shape)
        if entry.type_code != _STRING:
            is_variant = entry.type_code == _VARIANT
            self._record(entry, variants_as_summed(stored, count, self._budget) if is_variant else stored)
            return None
        summed, lengths = strings_as_summed(stored, count, self._budget)
        self._record(entry, summed)
        if stored.size > largest_text:
            return None
        self._budget.hold(stored.size)
        data = stored.read(stored.size - sum(lengths))
        return [data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]

    def _slices(self, whole: _Entry) -> list[tuple[Extents, _Entry]]:
        found = []
        for extents in whole.slices:
            if (message := self._table.get(_slice_key(whole.name, extents))) is None:
                raise ValueError("one of its slices is not in the index")
            found.append((extents, _Entry.parse(self.index.path, whole.name, message)))
        return found

    def _assembled(self, whole: _Entry, dtype: DType) -> Source:
        tiles = []
        for extents, part in self._slices(whole):
            axes = zip(extents, whole.shape, strict=True)
            sizes = tuple(size if length == _WHOLE_AXIS else length for (_, length), size in axes)
            if (part.type_code, math.prod(part.shape)) != (whole.type_code, math.prod(sizes)) or min(
                sizes, default=0
            ) < 0:
                raise ValueError("one of its slices has another type or size than it says")
            source = self._elements(part, dtype)
            tiles += [Tile(tuple(start for start, _ in extents), sizes, source)] if 0 not in sizes else []
        if fault := coverage_fault(self.index.path, whole.shape, tiles):
            detail = f"the slices of {whole.name} {fault}"
            raise DamagedError(self.index.path, "chunk_coverage", detail, "Restore it from another copy")
        return Tiled.of(whole.shape, dtype.itemsize, tiles)


def _slice_key(name: str, extents: Extents) -> bytes:
    """In an encoding that sorts as its parts do. UTF-8 has no byte 255, the only other one that is escaped."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + name.encode().replace(b"\0", b"\0\xff") + b"\0\x01" + rank + numbers


def _ordered(number: int) -> bytes:
    """The fewest k bytes that hold it in 7k bits, with the top k bits flipped."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")
