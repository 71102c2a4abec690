"""MessagePack with its byte strings left in the file, which the msgpack package cannot do."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from ckpttool.containers.cursor import Budget, Cursor
from ckpttool.containers.document import parsing
from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MAX_NESTING, MIB, over_limit, require_memory

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + index: struct.Struct(f">{code}") for index, code in enumerate("fdBHIQbhiq")}
_BINARY, _TEXT = {0xC4: 1, 0xC5: 2, 0xC6: 4}, {0xD9: 1, 0xDA: 2, 0xDB: 4}  # To the size of the length that follows.
_ARRAY, _MAP = {0xDC: 2, 0xDD: 4}, {0xDE: 2, 0xDF: 4}
_EXTENSION = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_FIXED_EXTENSION = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}  # To the size of the value.
_BYTES_PER_VALUE = 100

OnMap = Callable[[dict[Any, Any]], Any]
OnExtension = Callable[[int, Blob], Any]


def read(blob: Blob, budget: Budget, on_map: OnMap, packed: Collection[str], on_ext: OnExtension | None = None) -> Any:
    """The one value in a blob, with each map replaced by what `on_map` makes of it.

    A list of numbers under one of the keys in `packed` is handed over as an `array`.
    `on_ext` is given the type and the bytes of each extension value. Without it, they are an error.
    """
    value, left = read_first(blob, budget, on_map, packed, on_ext)
    if left:
        raise corrupt(blob.path, f"{left:,} bytes follow the MessagePack data")
    return value


def read_first(
    blob: Blob, budget: Budget, on_map: OnMap, packed: Collection[str], on_ext: OnExtension | None = None
) -> tuple[Any, int]:
    """The value at the start of a blob, and the number of bytes that follow it."""
    reader = _Reader(blob, budget, on_map, packed, on_ext)
    with parsing(blob.path, "the MessagePack data"):
        return reader.value(0), reader.cursor.left


class _Reader:
    def __init__(
        self, blob: Blob, budget: Budget, on_map: OnMap, packed: Collection[str], on_ext: OnExtension | None
    ) -> None:
        self.cursor = Cursor(blob, "the MessagePack data")
        self._budget, self._on_map, self._packed, self._on_ext = budget, on_map, packed, on_ext

    def value(self, depth: int, pack: bool = False) -> Any:
        if depth > MAX_NESTING:
            raise over_limit(self.cursor.path, "the nesting of values", MAX_NESTING)
        tag = self.cursor.take(1)[0]
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 0x100
        if tag < 0x90 or tag in _MAP:
            return self._map(self._length(tag, _MAP, 0x0F), depth)
        if tag < 0xA0 or tag in _ARRAY:
            return self._array(self._length(tag, _ARRAY, 0x0F), depth, pack)
        if tag < 0xC0 or tag in _TEXT:
            size = self._length(tag, _TEXT, 0x1F)
            self._budget.hold(size)
            return self.cursor.take(size).decode()
        if tag in _BINARY:
            return self.cursor.leave(self._length(tag, _BINARY, 0))
        if tag in _NUMBERS:
            return _NUMBERS[tag].unpack(self.cursor.take(_NUMBERS[tag].size))[0]
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if self._on_ext is not None and (tag in _EXTENSION or tag in _FIXED_EXTENSION):
            size = _FIXED_EXTENSION.get(tag) or self._length(tag, _EXTENSION, 0)
            kind = int.from_bytes(self.cursor.take(1), "big", signed=True)
            return self._on_ext(kind, self.cursor.leave(size))
        raise ValueError(f"byte {self.cursor.file.tell() - 1:,} does not start a plain value")

    def _length(self, tag: int, sized: dict[int, int], mask: int) -> int:
        length = int.from_bytes(self.cursor.take(sized[tag]), "big") if tag in sized else tag & mask
        self.cursor.require(length)
        return length

    def _map(self, count: int, depth: int) -> Any:
        self._budget.hold((2 * count + 2) * _BYTES_PER_VALUE)
        fields: dict[Any, Any] = {}
        for _ in range(count):
            key = self.value(depth + 1)
            if key in fields:
                raise ValueError(f"the key {key} is given twice")
            fields[key] = self.value(depth + 1, key in self._packed)
        return self._on_map(fields)

    def _array(self, count: int, depth: int, pack: bool) -> Any:
        if pack and count:
            first = self.cursor.file.peek(1)[0]
            if first < 0x80 or first >= 0xE0 or first in _NUMBERS:
                return self._numbers(count, {0xCA: "f", 0xCB: "d"}.get(first, "q"))
        self._budget.hold(count * _BYTES_PER_VALUE)
        return [self.value(depth + 1) for _ in range(count)]

    def _numbers(self, count: int, code: str) -> array[Any]:
        import msgpack

        cursor, numbers = self.cursor, array(code)
        require_memory(cursor.path, "a list of numbers", count * numbers.itemsize, self._budget.max_memory)
        start = cursor.file.tell()
        only_scalars = dict.fromkeys(("max_str_len", "max_bin_len", "max_array_len", "max_map_len", "max_ext_len"), 0)
        unpacker = msgpack.Unpacker(cursor.file, read_size=min(9 * count, MIB), **only_scalars)
        numbers.extend(islice(unpacker, count))
        cursor.file.seek(start + unpacker.tell() if len(numbers) == count else cursor.blob.size)
        cursor.require(count - len(numbers))
        return numbers
