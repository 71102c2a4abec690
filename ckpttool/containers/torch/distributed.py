"""The `.metadata` pickle of torch.distributed.checkpoint, and the archives that lie end to end in its data files."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ckpttool.containers.detect import read_document
from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import BY_NAME, DType
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError, corrupt, unsupported
from ckpttool.model.limits import MAX_NESTING, over_limit
from ckpttool.model.tensor import Source, Tensor
from ckpttool.model.tree import PickledObject, lookup, resolve
from ckpttool.sources.dense import checked_sizes

# Where several optimizers are chained, as for dense and expert layers, each has a number before its names.
_OPTIMIZER_NAME = re.compile(r"(chained_\d+\.)*optimizer\.")


class Place(NamedTuple):
    """Where one archive lies."""

    file: str
    offset: int
    length: int
    transforms: tuple[str, ...]


@dataclass
class Item:
    """One flat name in the metadata. A value that is no tensor has no dtype, and one chunk with no dimensions."""

    name: str
    keys: tuple[str | int, ...]  # The way to it in the state dict that was saved.
    dtype: DType | None
    shape: tuple[int, ...]
    chunks: list[tuple[tuple[int, ...], tuple[int, ...], Place | None]]  # Corner, extent and place.


def read_items(metadata: Document) -> list[Item]:
    """In the order of the state dict that was saved."""
    path, entries = metadata.path, lookup(metadata.tree, "state_dict_metadata")
    if not isinstance(entries, dict):
        raise corrupt(path, "it is not the metadata of a distributed checkpoint")
    with parsing(path, "the metadata"):
        places = dict(_places(path, lookup(metadata.tree, "storage_data") or {}))
        planned = lookup(metadata.tree, "planner_data")
        ways = planned if isinstance(planned, dict) else {}
        names = [name for name in dict.fromkeys((*ways, *entries)) if name in entries]
        return [_item(path, name, entries[name], ways.get(name), places) for name in names]


def _places(path: Path, stored: Any) -> Iterator[tuple[tuple[str, tuple[int, ...]], Place]]:
    for index, info in stored.items():
        file, corner = lookup(info, "relative_path"), checked_sizes(path, lookup(index, "offset") or (), "offset")
        if not isinstance(file, str):
            raise unsupported(path, "it was written by a storage plugin other than torch's FileSystemWriter")
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            detail = f"the metadata names {file}, which is outside its folder"
            raise UnreadableError(path, "external_reference", detail, "Put the data files beside the metadata")
        offset, length = checked_sizes(path, (lookup(info, "offset"), lookup(info, "length")), "place in its file")
        transforms = tuple(map(str, lookup(info, "transform_descriptors") or ()))
        yield (lookup(index, "fqn"), corner), Place(file, offset, length, transforms)


def _item(path: Path, name: str, entry: Any, way: Any, places: dict[tuple[str, tuple[int, ...]], Place]) -> Item:
    if way is None or way == (
        name,
    ):  # Flattened by the script, as Megatron does: only the optimizer's names can be told apart.
        way = ("optimizer", name.removeprefix("optimizer.")) if _OPTIMIZER_NAME.match(name) else (name,)
    if not isinstance(name, str) or not way or not all(isinstance(key, (str, int)) for key in way):
        raise TypeError("a name is not text")
    if len(way) > MAX_NESTING:
        raise over_limit(path, "the nesting of values", MAX_NESTING)
    if entry.class_name.endswith(".BytesStorageMetadata"):
        return Item(name, tuple(way), None, (), [((), (), places.get((name, ())))])
    properties: PickledObject = lookup(entry, "properties")
    dtype = (properties.state[0] if isinstance(properties.state, tuple) else lookup(properties, "dtype")).name
    if dtype not in BY_NAME:
        raise unsupported(path, f"the dtype {dtype} is not known")
    item = Item(name, tuple(way), BY_NAME[dtype], checked_sizes(path, lookup(entry, "size")), [])
    for chunk in lookup(entry, "chunks"):
        corner, extent = (checked_sizes(path, lookup(chunk, key), key) for key in ("offsets", "sizes"))
        if 0 not in extent:
            item.chunks.append((corner, extent, places.get((name, corner))))
    return item


def read_archive(archive: Blob, name: str, max_memory: int) -> Document:
    try:
        return read_document(archive, max_memory)
    except CheckpointError as error:
        if error.cause not in ("not_a_checkpoint", "truncated", "empty_file"):
            raise
        raise corrupt(archive.path, f"what the metadata gives as {name} is not a whole archive") from error


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(slots=True, unsafe_hash=True)
class Chunk(Source):
    """One chunk of a tensor. Its archive is opened on first use, as a checkpoint can have a million of them."""

    archive: Blob
    name: str = field(compare=False)
    dtype: DType = field(compare=False)
    shape: tuple[int, ...] = field(compare=False)
    max_memory: int = field(compare=False)
    _values: Source | None = field(default=None, compare=False)

    def open(self) -> Source:
        if self._values is None:
            path, held = self.archive.path, resolve(read_archive(self.archive, self.name, self.max_memory).tree)
            if not isinstance(held, Tensor) or held.source is None or held.layout == "quantized":
                raise unsupported(path, f"a chunk of {self.name} is not a plain tensor")
            if held.dtype != self.dtype or _squeezed(held.shape) != _squeezed(self.shape):
                detail = (
                    f"a chunk of {self.name} is {held.dtype} {list(held.shape)}, "
                    f"and the metadata says {self.dtype} {list(self.shape)}"
                )
                raise DamagedError(path, "index_mismatch", detail, "Restore the files that were saved together")
            self._values = held.source
        return self._values

    def read_into(self, start: int, out: memoryview) -> None:
        self.open().read_into(start, out)

    def blobs(self) -> tuple[Blob, ...]:
        try:
            return self.open().blobs()
        except CheckpointError:  # Reading it will say what is wrong.
            return (self.archive,)

    @property
    def stored_bytes(self) -> int:
        return self.archive.size

    @property
    def is_bare(self) -> bool:
        """An archive always has framing. With none, the writer was set to the safetensors format."""
        return self.archive.size == math.prod(self.shape) * self.dtype.itemsize
