"""The logged rows in a `.wandb` file: protobuf messages in the framing of LevelDB's log."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from ckpttool.containers.document import parsing
from ckpttool.containers.protobuf import fields
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MIB
from ckpttool.storage.blobs import stream
from ckpttool.storage.files import open_file

_MAGIC, _HEADER_BYTES, _BLOCK_BYTES = b":W&B", 7, 32768
_PIECE_HEAD = struct.Struct("<IHB")  # The checksum, the length, and which part of a record it is.
_WHOLE, _FIRST, _LAST = 1, 2, 4
_LARGEST_ROW = 4 * MIB
_ROW, _ITEM = 2, 1
_KEY, _NESTED_KEY, _VALUE = 1, 2, 16


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The numbers of each `wandb.log`, with `_step` and `_timestamp`. A last record that is cut short is left out."""
    with parsing(path, "a W&B record"):
        for record in _records(path):
            for number, _, row in fields(record):
                if number == _ROW and isinstance(row, bytes):
                    items = (
                        _item(item) for field, _, item in fields(row) if field == _ITEM and isinstance(item, bytes)
                    )
                    yield {name: float(value) for name, value in items if type(value) in (int, float)}


def _item(message: bytes) -> tuple[str, Any]:
    texts = [(number, value.decode()) for number, _, value in fields(message) if isinstance(value, bytes)]
    name = "/".join(text for number, text in texts if number in (_KEY, _NESTED_KEY))
    return name, json.loads(dict(texts).get(_VALUE, "null"))


def _records(path: Path) -> Iterator[bytes]:
    record = bytearray()
    for part, data in _pieces(path):
        if part in (_WHOLE, _FIRST):
            record.clear()
        if len(record) <= _LARGEST_ROW:
            record += data
        if part in (_WHOLE, _LAST) and len(record) <= _LARGEST_ROW:
            yield bytes(record)


def _pieces(path: Path) -> Iterator[tuple[int, bytes]]:
    file, start = stream(open_file(path), MIB), 0
    while block := file.read(_BLOCK_BYTES):
        if start == 0 and not block.startswith(_MAGIC):
            raise corrupt(path, "it does not start as a W&B run does")
        position = 0 if start else _HEADER_BYTES
        while position + _PIECE_HEAD.size <= len(block):
            checksum, size, part = _PIECE_HEAD.unpack_from(block, position)
            end = position + _PIECE_HEAD.size + size
            if (checksum, size, part) == (0, 0, 0) or len(block) < end <= _BLOCK_BYTES:  # Padding, or the live end.
                break
            if zlib_ng.crc32(block[end - size - 1 : end]) != checksum:
                raise corrupt(path, f"the record at byte {start + position:,} fails its checksum")
            yield part, block[end - size : end]
            position = end
        start += len(block)
