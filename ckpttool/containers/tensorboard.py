"""The scalars in a TensorBoard event file, decoded with tensorboardX's protobuf classes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckpttool.model.errors import corrupt
from ckpttool.model.limits import MIB
from ckpttool.storage.blobs import stream
from ckpttool.storage.files import open_file

_FRAME_HEAD = struct.Struct("<QI")  # The length and its checksum. Another checksum follows the record.
_PACKED_FLOATS = {1: "<f", 2: "<d"}  # By TensorFlow's number for the dtype.


def read_scalars(path: Path) -> Iterator[tuple[int, str, float]]:
    """Each scalar's step, tag and value. A last record that is still being written is left out."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    blob = open_file(path)
    file = stream(blob)
    while len(head := file.read(_FRAME_HEAD.size)) == _FRAME_HEAD.size:
        size, checksum = _FRAME_HEAD.unpack(head)
        if masked_crc32c(head[:8]) != checksum:
            raise corrupt(path, f"the record at byte {file.tell() - len(head):,} has a damaged length")
        if file.tell() + size + 4 > blob.size:
            return
        if size > MIB:  # An image or a graph.
            file.seek(size + 4, 1)
            continue
        record, checksum = file.read(size), int.from_bytes(file.read(4), "little")
        try:
            event = Event.FromString(record)
        except DecodeError as error:
            raise corrupt(path, f"the record before byte {file.tell():,} is not an event") from error
        scalars = [(value.tag, number) for value in event.summary.value if (number := _scalar(value)) is not None]
        if scalars and masked_crc32c(record) != checksum:
            raise corrupt(path, f"the record of step {event.step} fails its checksum")
        yield from ((event.step, tag, number) for tag, number in scalars)


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if not value.HasField("tensor") or tensor.tensor_shape.dim or tensor.dtype not in _PACKED_FLOATS:
        return None
    if listed := [*tensor.float_val, *tensor.double_val]:
        return float(listed[0])
    code = _PACKED_FLOATS[tensor.dtype]
    is_whole = len(tensor.tensor_content) == struct.calcsize(code)
    return float(struct.unpack(code, tensor.tensor_content)[0]) if is_whole else None
