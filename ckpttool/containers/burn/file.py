"""One of Burn's records, in whichever encoding its first bytes show."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpttool.containers.compressed import GZIP, unpacked
from ckpttool.containers.detect import HEAD_BYTES, diagnose
from ckpttool.containers.document import Document, parsing
from ckpttool.containers.text.files import decode_text, parse_json
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, UnreadableError, corrupt, not_a_checkpoint, truncated
from ckpttool.model.limits import MAX_NESTING, over_limit, require_memory
from ckpttool.model.notes import Note

if TYPE_CHECKING:
    from ckpttool.containers.burn.tensors import Assembler
    from ckpttool.containers.cursor import Budget

_MAGICS = {
    "burnpack": re.compile(rb"NRUB"),
    "mpk": re.compile(rb"[\x82\x83]\xa8metadata\x85\xa5float"),
    "json": re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"metadata"\s*:\s*\{\s*"float"\s*:\s*"[\w:]+"\s*,\s*"int"'),
    "bincode": re.compile(rb"[\x03-\x20][\w:]*f(16|32|64)[\x02-\x20][\w:]{2,32}(\xfb..|.)burn(_core)?::", re.DOTALL),
}
_MORE_OF_A_RECORD = re.compile(rb"[\x80-\xdf]")  # MessagePack's tags, but for small integers.
_SHORTEST_RECORD = 32
# What the json module needs for a value, by the sign that comes with it. A float is an object; a byte is not.
_JSON_COSTS = {b",": 10, b".": 32, b"[": 80, b"{": 200, b'"': 40}


def encoding_of(head: bytes) -> str | None:
    """From the first bytes inside any compression."""
    return next((name for name, magic in _MAGICS.items() if magic.match(head)), None)


def read(file: Blob, max_memory: int) -> Document:
    """The tree is the record's item. A parameter is a tensor whose attributes hold its `id`."""
    blob = unpacked(file, max_memory)
    encoding = encoding_of(blob.read(0, HEAD_BYTES))
    if encoding is None:
        raise _not_a_record(file)
    return replace(_decoded(blob, encoding, max_memory), checksummed=() if blob.crc is None else (blob,))


def _decoded(blob: Blob, encoding: str, max_memory: int) -> Document:
    from ckpttool.containers.burn.tensors import Assembler
    from ckpttool.containers.cursor import Budget

    path, budget = blob.path, Budget(blob.path, max_memory)
    if encoding == "burnpack":
        from ckpttool.containers.burn import burnpack

        return burnpack.read(blob, budget)
    if encoding == "bincode":
        from ckpttool.containers.burn import bincode

        return bincode.read(blob, budget)
    assembler = Assembler(budget)
    if encoding == "mpk":
        from ckpttool.containers import messagepack

        root, left = messagepack.read_first(blob, budget, assembler, ("bytes", "value"))
    else:
        root, left = _read_json(blob, budget, assembler), 0
    if not assembler.metadata or not isinstance(root, dict) or "item" not in root:
        raise corrupt(path, "the record lacks its metadata or its item")
    return Document(
        path, encoding, root["item"], assembler.metadata, notes=(_after_the_record(blob, left),) if left else ()
    )


def _after_the_record(blob: Blob, size: int) -> Note:
    """Burn reads one value and stops. But more of a record there means that a length in this one may be wrong."""
    what = f"{size:,} bytes follow the record" if size > 1 else "one byte follows the record"
    if _MORE_OF_A_RECORD.match(blob.read(blob.size - size, 1)):
        detail = f"{what}, and they look like more of one"
        raise UnreadableError(blob.path, "trailing_data", detail, "Load it with Burn and save it again")
    return Note("trailing_data", f"{what}; Burn reads no further either")


def _not_a_record(file: Blob) -> CheckpointError:
    if 0 < file.size < _SHORTEST_RECORD:
        return truncated(file.path, f"it has only {file.size} bytes")
    if file.read(0, len(GZIP)) == GZIP:
        return not_a_checkpoint(file.path, "it is gzip data that holds no record of Burn's")
    return diagnose(file)


def _read_json(blob: Blob, budget: Budget, assembler: Assembler) -> Any:
    require_memory(blob.path, "JSON", 2 * blob.size, budget.max_memory)
    data = blob.read()
    needed = 2 * blob.size + sum(data.count(sign) * cost for sign, cost in _JSON_COSTS.items())
    require_memory(blob.path, "JSON", needed, budget.max_memory)
    text = decode_text(blob.path, data)
    del data
    if not text[-HEAD_BYTES:].rstrip().endswith("}"):
        raise truncated(blob.path, "the JSON stops unfinished")

    def assembled(node: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise over_limit(blob.path, "the nesting of the JSON", MAX_NESTING)
        if isinstance(node, dict):
            return assembler({key: assembled(value, depth + 1) for key, value in node.items()})
        if isinstance(node, list) and not {dict, list}.isdisjoint(map(type, node)):
            return [assembled(value, depth + 1) for value in node]
        return node

    with parsing(blob.path, "the record"):
        return assembled(parse_json(blob.path, text), 0)
