"""Writing the zip that `torch.save` does, without torch: stored, aligned for mmap, with CRCs and ZIP64."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ckpttool.containers import manifest
from ckpttool.containers.detect import read_document
from ckpttool.containers.tree_json import Encoder, tensor_leaves
from ckpttool.model.errors import corrupt
from ckpttool.model.limits import DEFAULT_MAX_MEMORY
from ckpttool.model.tensor import Tensor
from ckpttool.storage import crc
from ckpttool.storage.files import open_file
from ckpttool.writers.bundle import Bundle, ForeignObject, Packaging, cannot_hold, has_frozen
from ckpttool.writers.plain_data import foreign_objects, plain_data
from ckpttool.writers.plan import FilePlan, Pairs, Piece, Plan
from ckpttool.writers.torch_pickle import Pickler

_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
_FIRST_DATE = 0x21  # 1 January 1980: the same input must give the same bytes.
Segment = bytes | bytearray | Tensor


def plan(bundle: Bundle, destination: Path, packaging: Packaging) -> Plan:
    file, objects = torch_file(destination.name, bundle.state, bundle.path, packaging.keep_objects, bundle)
    return Plan(path=destination, folder=destination.parent, files=[file], objects=objects)


def torch_file(
    name: str, tree: Any, source: Path, keep_objects: bool, described: Bundle | None = None
) -> tuple[FilePlan, list[ForeignObject]]:
    """`described` is the bundle to write a manifest for, if it holds more than the tree itself can show."""
    tree, objects = (tree, foreign_objects(tree, "kept")) if keep_objects else plain_data(tree)
    leaves = [tensor for _, tensor in tensor_leaves(tree)]
    if unfit := [tensor for tensor in leaves if tensor.layout == "opaque"]:
        raise cannot_hold(source, unfit, "opaque tensors have no values to write", "Leave them out with --exclude")
    if unfit := [tensor for tensor in leaves if tensor.dtype.startswith("float6_")]:
        raise cannot_hold(source, unfit, f"torch has no {unfit[0].dtype}", "Use --to safetensors")
    pickler = Pickler(keep_objects)
    pickler.dump(tree)
    # There is no .format_version: it would let torch assume its own writer's exact layout.
    records: list[tuple[str, Sequence[Segment]]] = [("data.pkl", pickler.segments), ("byteorder", [b"little"])]
    records += [(f"data/{key}", [tensor]) for key, tensor in enumerate(pickler.storages)]
    records.append(("version", [b"3\n"]))
    if described is not None and (text := _manifest(described, leaves)):
        records.append((manifest.RECORD_NAME, [text.encode()]))
    return _zip(name, records, leaves), objects


def _manifest(bundle: Bundle, leaves: Sequence[Tensor]) -> str | None:
    metadata = {key: value for key, value in bundle.metadata.items() if key not in ("format", manifest.METADATA_KEY)}
    if not bundle.whole and not metadata and not has_frozen(bundle.tensors):
        return None
    numbers: dict[Any, int] = {}
    for number, leaf in enumerate(leaves):
        numbers.setdefault(leaf, number)
        numbers.setdefault(leaf.memory or leaf, number)
    encoder, entries = Encoder(numbers.__getitem__), []
    for tensor in bundle.tensors:
        entry = {"role": tensor.role, "name": tensor.name, "leaf": numbers.get(tensor, numbers.get(tensor.memory))}
        if entry["leaf"] is None:
            raise cannot_hold(bundle.path, [tensor], "plain data has no place for", "Add --keep-objects")
        if own := {key: value for key, value in (tensor.attributes or {}).items() if key in ("need_grad", "index")}:
            entry["attributes"] = encoder.encode(own)
        entries.append(entry)
    facts = {"facts": encoder.encode(dict(bundle.facts))} if bundle.whole else {}
    return manifest.dumps({"leaves": len(leaves), "tensors": entries, "metadata": metadata, **facts})


@dataclass(frozen=True, slots=True)
class _Record:
    name: bytes
    offset: int  # Of its local header.
    size: int
    segments: Sequence[Segment]

    def _common(self, checksum: int, extra: bytes) -> bytes:
        size = min(self.size, _ZIP64_FROM)
        return struct.pack("<5H3I2H", 45, 0, 0, 0, _FIRST_DATE, checksum, size, size, len(self.name), len(extra))

    def local_header(self, checksum: int) -> bytes:
        extra = struct.pack("<2H2Q", 1, 16, self.size, self.size) if self.size >= _ZIP64_FROM else b""
        padding = -(self.offset + 30 + len(self.name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        return b"PK\x03\x04" + self._common(checksum, extra) + self.name + extra

    def central_header(self, checksum: int) -> bytes:
        wide = [value for value in (self.size, self.size, self.offset) if value >= _ZIP64_FROM]
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        place = struct.pack("<3H2I", 0, 0, 0, 0, min(self.offset, _ZIP64_FROM))
        return b"PK\x01\x02" + struct.pack("<H", 45) + self._common(checksum, extra) + place + self.name + extra


def _size(segment: Segment) -> int:
    return segment.nbytes if isinstance(segment, Tensor) else len(segment)


def _zip(name: str, contents: Sequence[tuple[str, Sequence[Segment]]], leaves: Sequence[Tensor]) -> FilePlan:
    records, pieces, tensors, position = [], [], [], 0
    for record_name, segments in contents:
        record = _Record(f"archive/{record_name}".encode(), position, sum(map(_size, segments)), segments)
        records.append(record)
        position += len(record.local_header(0))
        for segment in segments:
            if isinstance(segment, Tensor):
                tensors.append((position, segment))
            else:
                pieces.append((position, bytes(segment)))
            position += _size(segment)
    directory_size = sum(len(record.central_header(0)) for record in records)
    return FilePlan(
        name=name,
        size=position + directory_size + len(_end(len(records), position, directory_size)),
        pieces=pieces,
        tensors=tensors,
        closing=partial(_headers, records, position),
        read_back=partial(_read_back, leaves),
    )


def _headers(records: Sequence[_Record], directory_offset: int, tensor_crcs: Sequence[int]) -> Iterator[Piece]:
    known, directory = iter(tensor_crcs), bytearray()
    for record in records:
        checksum = 0
        for segment in record.segments:
            own = next(known) if isinstance(segment, Tensor) else crc.crc32(memoryview(segment))
            checksum = crc.combine(checksum, own, _size(segment))
        directory += record.central_header(checksum)
        yield record.offset, record.local_header(checksum)
    yield directory_offset, bytes(directory) + _end(len(records), directory_offset, len(directory))


def _end(count: int, offset: int, size: int) -> bytes:
    short = min(count, 0xFFFF)
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
        + struct.pack(
            "<4s4H2IH", b"PK\x05\x06", 0, 0, short, short, min(size, _ZIP64_FROM), min(offset, _ZIP64_FROM), 0
        )
    )


def _read_back(meant: Sequence[Tensor], path: Path) -> Pairs:
    found = [tensor for _, tensor in tensor_leaves(read_document(open_file(path), DEFAULT_MAX_MEMORY).tree)]
    if len(found) != len(meant):
        raise corrupt(path, "it holds another number of tensors than was written")
    return list(zip(meant, found, strict=True))
