"""The protobuf wire format, read without a schema. The values of a message in a file stay there until asked for.

What is malformed raises ValueError: read inside `document.parsing` to report it as damage to the file.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import overload

from ckpttool.model.blob import Blob
from ckpttool.model.errors import require_within, truncated
from ckpttool.model.limits import MAX_HEADER_BYTES, over_limit
from ckpttool.storage.blobs import slice_of

VARINT, FIXED64, COUNTED, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_LONGEST_HEAD = 20  # A tag and a number.
_WINDOW_BYTES = 4096


class _Window:
    """The last few bytes read of a blob. Nested messages share it, so a run of small fields costs one read."""

    def __init__(self, blob: Blob) -> None:
        self.blob, self._start, self._data = blob, 0, b""

    def read(self, start: int, size: int) -> bytes:
        if size > _WINDOW_BYTES:
            return self.blob.read(start, size)
        if not self._start <= start <= start + size <= self._start + len(self._data):
            self._start, self._data = start, self.blob.read(start, _WINDOW_BYTES)
        return self._data[start - self._start : start - self._start + size]


@dataclass(frozen=True, slots=True)
class Span:
    """A string, an array or a nested message that is still in its file."""

    window: _Window
    start: int
    size: int

    def read(self) -> bytes:
        if self.size > MAX_HEADER_BYTES:
            raise over_limit(self.window.blob.path, f"a protobuf field of {self.size:,} bytes", MAX_HEADER_BYTES)
        return self.window.read(self.start, self.size)

    def blob(self) -> Blob:
        """The same bytes, for a tensor to read later."""
        return slice_of(self.window.blob, self.start, self.size, "a protobuf field")


@overload
def fields(message: bytes) -> Iterator[tuple[int, int, int | bytes]]: ...
@overload
def fields(message: Blob | Span) -> Iterator[tuple[int, int, int | Span]]: ...
def fields(message: bytes | Blob | Span) -> Iterator[tuple[int, int, int | bytes | Span]]:
    """Each field's number, wire type and value. A fixed-size value is its bits, as an unsigned integer."""
    if isinstance(message, bytes):
        return _fields_in_memory(message)
    return _fields_in_file(message if isinstance(message, Span) else Span(_Window(message), 0, message.size))


def _fields_in_memory(data: bytes) -> Iterator[tuple[int, int, int | bytes]]:
    position, end = 0, len(data)
    while position < end:
        try:
            number, wire_type, value, position = _field_head(data, position)
        except IndexError:
            raise ValueError("a message ends in the middle of a number") from None
        if wire_type != COUNTED:
            yield number, wire_type, value
        elif (position := position + value) > end:
            raise ValueError("a field runs past the end of its message")
        else:
            yield number, wire_type, data[position - value : position]


def _fields_in_file(message: Span) -> Iterator[tuple[int, int, int | Span]]:
    window, blob = message.window, message.window.blob
    position, end = message.start, message.start + message.size
    while position < end:
        try:
            number, wire_type, value, used = _field_head(window.read(position, _LONGEST_HEAD), 0)
        except IndexError:
            raise truncated(blob.path, "it ends in the middle of a protobuf number") from None
        position += used + (value if wire_type == COUNTED else 0)
        require_within(blob.path, "a protobuf field", position, blob.size)
        if position > end:
            raise ValueError("a field runs past the end of its message")
        yield number, wire_type, Span(window, position - value, value) if wire_type == COUNTED else value


def _field_head(data: bytes, position: int) -> tuple[int, int, int, int]:
    """A field's number, its wire type, its value or length, and where those end. IndexError if the data ends first."""
    tag, position = read_varint(data, position)
    number, wire_type = tag >> 3, tag & 7
    if number == 0:
        raise ValueError("a field has the number 0")
    if wire_type in (VARINT, COUNTED):
        value, position = read_varint(data, position)
        return number, wire_type, value, position
    if wire_type not in _FIXED_SIZES:
        raise ValueError(f"field {number} has the unknown wire type {wire_type}")
    end = position + _FIXED_SIZES[wire_type]
    if end > len(data):
        raise IndexError(end)
    return number, wire_type, int.from_bytes(data[position:end], "little"), end


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at a position, and where it ends. IndexError if the data ends first."""
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for index in range(1, 10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value & (1 << 64) - 1, position + index + 1
    raise ValueError("a number is too long")


def varints(value: int | bytes | Span) -> Iterator[int]:
    """The numbers in one field of a repeated integer, which writers may pack or not."""
    if isinstance(value, int):
        yield value
        return
    data, position = value.read() if isinstance(value, Span) else value, 0
    while position < len(data):
        try:
            number, position = read_varint(data, position)
        except IndexError:
            raise ValueError("a packed list ends in the middle of a number") from None
        yield number


def signed(value: int) -> int:
    """An `int32` or `int64`, whose negative values are stored in 64 bits."""
    return value - (1 << 64) if value >> 63 else value


def as_float(wire_type: int, bits: int) -> float:
    """A `float` or a `double`, by its wire type."""
    if wire_type not in _FIXED_SIZES:
        raise ValueError("a field that should be a float is an integer")
    data = bits.to_bytes(_FIXED_SIZES[wire_type], "little")
    return float(struct.unpack("<f" if wire_type == FIXED32 else "<d", data)[0])
