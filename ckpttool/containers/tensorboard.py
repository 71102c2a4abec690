"""The scalars and restarts in a TensorBoard event file."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ckpttool.containers.protobuf import FIXED32, as_float, fields, read_varint, signed
from ckpttool.model.crc_kinds import crc32c
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MIB
from ckpttool.storage.blobs import stream
from ckpttool.storage.files import open_file

_FRAME_HEAD = struct.Struct("<QI")  # The length and its checksum. Another checksum follows the record.
_WALL_TIME, _STEP, _SUMMARY, _SESSION_LOG = 1, 2, 5, 7  # The fields of an event,
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8  # of a value in its summary,
_DTYPE, _SHAPE, _CONTENT, _FLOAT_VALUES, _DOUBLE_VALUES = 1, 2, 4, 5, 6  # and of a tensor.
_STATUS, _START = 1, 1
_PLAIN_SCALAR = re.compile(rb"\t(.{8})\x10([\x80-\xff]{0,8}[\x00-\x7f])(.{6,125})\x15(.{4})", re.DOTALL)
_TIME_AND_VALUE = struct.Struct("<df")
_PACKED_FLOATS = {1: "<f", 2: "<d"}  # By TensorFlow's number for the dtype.


class Event(NamedTuple):
    time: float
    step: int
    scalars: list[tuple[str, float]]
    is_restart: bool  # What was logged at this step and after it no longer holds. `purge_step` writes one.


def read_events(path: Path) -> Iterator[Event]:
    """A last record that is still being written is left out."""
    for end, record, checksum in _records(path):
        try:
            event = _plain_scalar(record) or _event(record)
        except ValueError as error:
            raise corrupt(path, f"the record before byte {end:,} is not an event") from error
        if (event.scalars or event.is_restart) and _masked_crc(record) != checksum:
            raise corrupt(path, f"the record of step {event.step} fails its checksum")
        yield event


def _records(path: Path) -> Iterator[tuple[int, bytes, int]]:
    blob, end = open_file(path), 0
    file, checked = stream(blob, MIB), set()
    while len(head := file.read(_FRAME_HEAD.size)) == _FRAME_HEAD.size:
        size, checksum = _FRAME_HEAD.unpack(head)
        if head not in checked:
            if _masked_crc(head[:8]) != checksum:
                raise corrupt(path, f"the record at byte {end:,} has a damaged length")
            checked.add(head)
        end += _FRAME_HEAD.size + size + 4
        if end > blob.size:
            return
        if size > MIB:  # An image or a graph.
            file.seek(end)
        else:
            yield end, file.read(size), int.from_bytes(file.read(4), "little")


def _masked_crc(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _plain_scalar(record: bytes) -> Event | None:
    """Nearly all of a long log is events of a time, a step and one float, which are decoded in one go."""
    if (match := _PLAIN_SCALAR.fullmatch(record)) is None or (tag := _tag_in(match[3])) is None:
        return None
    time, value = _TIME_AND_VALUE.unpack(match[1] + match[4])
    return Event(time, read_varint(match[2], 0)[0], [(tag, value)], False)


@lru_cache(maxsize=4096)
def _tag_in(summary: bytes) -> str | None:
    """Of the bytes between an event's step and its float, if they hold nothing but the tag."""
    tag = summary[6:]
    is_plain = len(tag) < 119 and summary[:6] == b"*%c\n%c\n%c" % (len(tag) + 9, len(tag) + 7, len(tag))
    return tag.decode() if is_plain else None


def _event(record: bytes) -> Event:
    time, step, is_restart = 0.0, 0, False
    scalars: list[tuple[str, float]] = []
    for number, wire_type, value in fields(record):
        if isinstance(value, int):
            if number == _WALL_TIME:
                time = as_float(wire_type, value)
            elif number == _STEP:
                step = signed(value)
        elif number == _SUMMARY:
            scalars += filter(None, (_scalar(each) for _, _, each in fields(value) if isinstance(each, bytes)))
        elif number == _SESSION_LOG:
            is_restart = any((field, status) == (_STATUS, _START) for field, _, status in fields(value))
    return Event(time, step, scalars, is_restart)


def _scalar(message: bytes) -> tuple[str, float] | None:
    tag, scalar = "", None
    for number, _, value in fields(message):
        if isinstance(value, int):
            scalar = as_float(FIXED32, value & 0xFFFFFFFF) if number == _SIMPLE_VALUE else scalar
        elif number == _TAG:
            tag = value.decode()
        elif number == _TENSOR:
            scalar = _only_element(value)
    return None if scalar is None else (tag, scalar)


def _only_element(tensor: bytes) -> float | None:
    """TensorFlow 2 logs a scalar as a tensor with no dimensions."""
    found = {number: (wire_type, value) for number, wire_type, value in fields(tensor)}
    dtype, shape = (found.get(number, (0, b""))[1] for number in (_DTYPE, _SHAPE))
    if shape or not isinstance(dtype, int) or dtype not in _PACKED_FLOATS:
        return None
    for wire_type, value in (found[number] for number in (_FLOAT_VALUES, _DOUBLE_VALUES, _CONTENT) if number in found):
        if isinstance(value, int):
            return as_float(wire_type, value)
        if len(value) == struct.calcsize(_PACKED_FLOATS[dtype]):
            return float(struct.unpack(_PACKED_FLOATS[dtype], value)[0])
    return None
