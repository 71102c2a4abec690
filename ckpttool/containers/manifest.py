"""The manifest: what `convert` adds to a file so that roles, ties and the state tree can be read back.

It is the `ckpttool` entry of a safetensors file's metadata, or a record in a torch file that torch never looks at.
docs/stored-formats.md defines it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.containers.document import Document, parsing
from ckpttool.containers.tree_json import Decoder, tensor_leaves
from ckpttool.model.blob import Blob
from ckpttool.model.errors import DamagedError, UnreadableError
from ckpttool.model.limits import MAX_HEADER_BYTES, over_limit
from ckpttool.model.tensor import ROLES, Source, Tensor

VERSION = 1
METADATA_KEY = "ckpttool"
RECORD_NAME = "ckpttool.json"


@dataclass(frozen=True)
class Restored:
    tensors: list[Tensor]
    state: Any
    facts: dict[str, Any]
    metadata: dict[str, str]


def dumps(fields: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **fields}, separators=(",", ":"), allow_nan=False)


def has_manifest(document: Document) -> bool:
    return METADATA_KEY in document.metadata or _record(document) is not None


def restore(document: Document) -> Restored | None:
    """What the manifest says of a file. None if it describes other tensors, as when a script has copied it."""
    path = document.path
    with parsing(path, "the ckpttool manifest"):
        fields = json.loads(_text(document))
        if fields["version"] != VERSION:
            detail = f"its ckpttool manifest is of version {fields['version']}, and only {VERSION} can be read"
            raise UnreadableError(path, "unsupported", detail, "Upgrade ckpttool")
        if any(entry["role"] not in ROLES or not isinstance(entry["name"], str | None) for entry in fields["tensors"]):
            raise ValueError("a tensor has no valid role and name")
        restored = (_from_safetensors if document.encoding == "safetensors" else _from_torch)(document, fields)
        if restored is not None and not all(isinstance(text, str) for text in restored.metadata.values()):
            raise ValueError("the metadata holds something other than text")
        return restored


def _record(document: Document) -> Blob | None:
    return next((blob for blob in document.checksummed if blob.label.endswith(RECORD_NAME)), None)


def _text(document: Document) -> str | bytes:
    record = _record(document)
    if record is None:
        return document.metadata[METADATA_KEY]
    if record.size > MAX_HEADER_BYTES:
        raise over_limit(document.path, f"a manifest of {record.size:,} bytes", MAX_HEADER_BYTES)
    record.verify()
    return record.read()


def _from_torch(document: Document, fields: dict[str, Any]) -> Restored | None:
    leaves, decoder = list(tensor_leaves(document.tree)), Decoder(())
    if len(leaves) != fields["leaves"]:
        return None
    tensors = []
    for entry in fields["tensors"]:
        where, tensor = leaves[entry["leaf"]]
        if "attributes" in entry:
            tensor = replace(tensor, attributes={**(tensor.attributes or {}), **decoder.decode(entry["attributes"])})
        tensors.append(tensor.placed(entry["role"], entry["name"], where))
    facts = dict(decoder.decode(fields["facts"])) if "facts" in fields else {}
    return Restored(tensors, document.tree, facts, dict(fields.get("metadata", {})))


def _from_safetensors(document: Document, fields: dict[str, Any]) -> Restored | None:
    entries, stored = fields["tensors"], document.tree
    if {entry["key"] for entry in entries} != stored.keys():
        return None
    shared = _stored_once(document, entries)
    if shared is None:
        return None
    # Attributes can hold tensors themselves, so they are filled in once the table is whole.
    attributes: list[Any] = [{} if "attributes" in entry else None for entry in entries]
    table = [
        replace(shared[entry.get("copy_of", entry["key"])], attributes=own)
        for entry, own in zip(entries, attributes, strict=True)
    ]
    decoder = Decoder(table)
    named = [(entry, tensor) for entry, tensor in zip(entries, table, strict=True) if entry["name"] is not None]
    state = decoder.decode(fields["state"]) if "state" in fields else {entry["name"]: t for entry, t in named}
    for entry, own in zip(entries, attributes, strict=True):
        if own is not None:
            own.update(decoder.decode(entry["attributes"]))
    places: dict[Any, Any] = {}
    for where, tensor in tensor_leaves(state):
        places.setdefault(tensor, where)
        places.setdefault(tensor.memory, where)
    tensors = [t.placed(e["role"], e["name"], places.get(t, places.get(t.memory, ()))) for e, t in named]
    aliases = {(entry["name"], entry["key"]) for entry, _ in named}
    metadata = {k: v for k, v in document.metadata.items() if k != METADATA_KEY and (k, v) not in aliases}
    return Restored(tensors, state, dict(decoder.decode(fields["facts"])) if "facts" in fields else {}, metadata)


def _stored_once(document: Document, entries: list[Any]) -> dict[str, Tensor] | None:
    """One tensor for each set of copies, by the key of the first. None if copies are unlike."""
    groups: dict[str, dict[str, Tensor]] = {}
    for entry in entries:
        groups.setdefault(entry.get("copy_of", entry["key"]), {})[entry["key"]] = document.tree[entry["key"]]
    if any(len({(each.dtype, each.shape) for each in group.values()}) > 1 for group in groups.values()):
        return None
    return {first: _as_one(document.path, group) for first, group in groups.items()}


def _as_one(path: Path, copies: dict[str, Tensor]) -> Tensor:
    first, *others = copies.values()
    sources = tuple(each.source for each in copies.values() if each.source)
    return replace(first, source=_Copies(path, tuple(copies), sources)) if others else first


@dataclass(frozen=True, slots=True)
class _Copies(Source):
    """One tensor stored under several names. All are read, so that a change to one copy cannot go unseen."""

    path: Path
    names: tuple[str, ...]
    sources: tuple[Source, ...]

    def blobs(self) -> tuple[Blob, ...]:
        return tuple(blob for source in self.sources for blob in source.blobs())

    def read_into(self, start: int, out: memoryview) -> None:
        self.sources[0].read_into(start, out)
        copy = bytearray(len(out))
        for name, source in zip(self.names[1:], self.sources[1:], strict=True):
            source.read_into(start, memoryview(copy))
            if copy != out:
                detail = f"{name} was written as a copy of {self.names[0]}, and they now differ"
                remedy = f"Restore the file, or if it was edited on purpose, remove `{METADATA_KEY}` from its metadata"
                raise DamagedError(self.path, "corrupt", detail, remedy)
