"""Burnpack (`.bpk`): a CBOR table of named tensors, and then their bytes."""

from __future__ import annotations

import base64
import struct
from typing import Any

import cbor2

from ckpttool.containers.burn.tensors import stored_tensor, with_id
from ckpttool.containers.cursor import Budget, Cursor
from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt, require_within, unsupported
from ckpttool.model.limits import MAX_HEADER_BYTES, MAX_NESTING, over_limit
from ckpttool.sources.dense import checked_sizes
from ckpttool.storage.blobs import Slice

_HEADER = struct.Struct("<4sHI")
_ALIGNMENT = 256
_UNPADDED = ("0.19.", "0.20.0-pre")
_BYTES_PER_TABLE_BYTE = 64


def read(blob: Blob, budget: Budget) -> Document:
    """The tree is flat: tensors and scalars by name. An optimizer's is nested as in the other encodings."""
    path, cursor = blob.path, Cursor(blob, "the Burnpack header")
    _, version, size = _HEADER.unpack(cursor.take(_HEADER.size))
    if version != 1:
        raise unsupported(path, f"it is in version {version} of Burnpack, which is not known")
    cursor.require(size)
    if size > MAX_HEADER_BYTES:
        raise over_limit(path, f"a header of {size:,} bytes", MAX_HEADER_BYTES)
    budget.hold(size * _BYTES_PER_TABLE_BYTE)
    with parsing(path, "the Burnpack header"):
        table = _decoded(cursor.take(size))
        scalars = {name: next(iter(tagged.values()), None) for name, tagged in (table.get("scalars") or {}).items()}
        metadata = dict(table.get("metadata") or {})
        tree = _tensors(blob, table["tensors"], _HEADER.size + size, metadata.get("version", ""))
        if not all(isinstance(text, str) for text in (*tree, *scalars, *metadata, *metadata.values())):
            raise ValueError("a name is not text")
        return Document(path, "burnpack", _nested({**scalars, **tree}), metadata)


def _decoded(data: bytes) -> Any:
    _require_plain(data)
    try:
        return cbor2.loads(data)
    except cbor2.CBORError as error:
        raise ValueError(str(error)) from error


def _require_plain(data: bytes) -> None:
    """Burn writes no CBOR tags, with which cbor2 would compile patterns and build cycles, and nothing deep."""
    position, open_counts = 0, [1.0]
    while open_counts:
        major, argument = divmod(data[position], 32)
        width = 1 << (argument - 24) if 24 <= argument < 28 else 0
        length = int.from_bytes(data[position + 1 : position + 1 + width], "big") if width else argument
        endless = argument == 31
        position += 1 + width + (length if major in (2, 3) and not endless else 0)
        open_counts[-1] = 0 if endless and major == 7 else open_counts[-1] - 1
        if major == 6 or len(open_counts) > MAX_NESTING:
            raise ValueError("it is not a plain table")
        if major in (4, 5) or (endless and major != 7):
            open_counts.append(float("inf") if endless else length * (major - 3))
        while open_counts and not open_counts[-1]:
            open_counts.pop()
    if position != len(data):
        raise ValueError("its table does not have the declared length")


def _tensors(blob: Blob, entries: dict[str, Any], table_end: int, version: str) -> dict[str, Any]:
    path = blob.path
    spans = {name: checked_sizes(path, entry["data_offsets"], "data_offsets") for name, entry in entries.items()}
    position = 0
    for name, (begin, end) in sorted(spans.items(), key=lambda item: item[1]):
        if not position <= begin <= end or begin - position >= _ALIGNMENT:
            raise corrupt(path, f"the data of {name} does not follow that of the tensor before it")
        position = end
    start = _data_start(blob, table_end, position, all(begin % _ALIGNMENT == 0 for begin, _ in spans.values()), version)
    tensors = {}
    for name, entry in entries.items():
        begin, end = spans[name]
        tensor = stored_tensor(Slice(path, end - begin, blob, start + begin), entry["shape"], entry["dtype"])
        tensors[name] = tensor if entry.get("param_id") is None else with_id(tensor, _id_text(entry["param_id"]))
    return tensors


def _data_start(blob: Blob, table_end: int, size: int, aligned: bool, version: str) -> int:
    """Burn 0.19 wrote no padding, under the same version number. A cut file of later ones must not pass for that."""
    start = -(-table_end // _ALIGNMENT) * _ALIGNMENT
    seems_padded = size > 0 and not any(blob.read(table_end, start - table_end)) and not version.startswith(_UNPADDED)
    if not aligned or (blob.size == table_end + size and not seems_padded):
        start = table_end
    require_within(blob.path, "the data that the header lists", start + size, blob.size)
    if start + size < blob.size:
        raise corrupt(blob.path, f"{blob.size - start - size:,} bytes follow the last tensor")
    return start


def _id_text(number: int) -> str:
    """As the other encodings spell it."""
    return base64.b32hexencode(number.to_bytes(8, "little")).decode().rstrip("=").lower()


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's names are `<id>.<field>`, and `<id>.__rank` marks each parameter."""
    states: dict[str, dict[str, Any]] = {}
    tree: dict[str, Any] = {}
    for name, rank in flat.items():
        number, _, field = name.partition(".")
        if field == "__rank" and number.isdigit():
            tree[_id_text(int(number))] = {"V1": {f"Rank{rank}": states.setdefault(number, {})}}
    for name, value in flat.items():
        number, _, field = name.partition(".")
        if number not in states:
            tree[name] = value
        elif field != "__rank":
            states[number][field.replace(".", "/")] = value
    return tree
