"""zarr 2 and 3 arrays as Orbax writes them: chunks that are raw or zstd frames, in zarr 3 grouped into shards."""

from __future__ import annotations

import itertools
import json
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.containers.cursor import Budget
from ckpttool.containers.document import parsing
from ckpttool.containers.flax import dtype_named
from ckpttool.containers.named_files import missing_shard
from ckpttool.containers.orbax.stores import Store
from ckpttool.containers.orbax.zstd import Frame, require_uncut_start
from ckpttool.model.blob import Blob
from ckpttool.model.crc_kinds import crc32c
from ckpttool.model.dtypes import BY_NUMPY_CODE, DType
from ckpttool.model.errors import DamagedError, corrupt, require_within, unsupported
from ckpttool.model.limits import MIB, over_limit
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.dense import checked_sizes, little_endian, view
from ckpttool.sources.sharded import Tile, Tiled
from ckpttool.sources.small_integers import widened
from ckpttool.sources.strided import c_strides
from ckpttool.storage.blobs import MemoryBlob, slice_of
from ckpttool.storage.local.blob import FileBlob

Sizes = tuple[int, ...]
METADATA_FILES = (".zarray", "zarr.json")
_ABSENT = (1 << 64) - 1
_BYTES_PER_CHUNK = 700
_STREAMS_KEPT = 40


@dataclass(frozen=True)
class _Layout:
    dtype: DType | None
    shape: Sizes
    chunk: Sizes  # What one key holds.
    key_parts: tuple[str, ...]  # What a chunk's key has before its numbers.
    separator: str
    fill: Any
    is_compressed: bool = False
    big_endian: bool = False
    is_fortran: bool = False
    inner: Sizes | None = None  # The chunks that a shard is made of, where each key holds a shard.


def read_array(store: Store, name: str, budget: Budget, *, all_chunks_stored: bool) -> Tensor:
    """Unless `all_chunks_stored`, the writer left out the chunks that hold only zeros."""
    for file, parse in zip(METADATA_FILES, (_version_2, _version_3), strict=True):
        if (metadata := store.get(f"{name}/{file}")) is not None:
            if metadata.size > MIB:
                raise over_limit(metadata.path, f"the size of {name}/{file}", MIB)
            with parsing(metadata.path, f"the zarr metadata of {name}"):
                layout = parse(metadata.path, json.loads(metadata.read()))
                return _Array(store, name, layout, budget, all_chunks_stored).tensor()
    raise missing_shard(store.folder, f"the array {name}")


def _version_2(path: Path, fields: Any) -> _Layout:
    code, compressor = fields["dtype"], fields["compressor"] and fields["compressor"]["id"]
    if fields.get("filters") or compressor not in (None, "zstd"):
        raise unsupported(path, f"an array is encoded with {compressor or 'filters'}; only zstd can be read")
    return _Layout(
        dtype=dtype_named(code) or BY_NUMPY_CODE.get(code[1:]),
        shape=checked_sizes(path, fields["shape"]),
        chunk=checked_sizes(path, fields["chunks"], "chunk shape"),
        key_parts=(),
        separator=fields.get("dimension_separator", "."),
        fill=fields["fill_value"],
        is_compressed=compressor is not None,
        big_endian=code[0] == ">",
        is_fortran=fields["order"] == "F",
    )


def _version_3(path: Path, fields: Any) -> _Layout:
    keys, codecs = fields["chunk_key_encoding"], fields["codecs"]
    is_default = keys["name"] == "default"
    layout = _Layout(
        dtype=dtype_named(fields["data_type"]),
        shape=checked_sizes(path, fields["shape"]),
        chunk=checked_sizes(path, fields["chunk_grid"]["configuration"]["chunk_shape"], "chunk shape"),
        key_parts=("c",) if is_default else (),
        separator=keys.get("configuration", {}).get("separator", "/" if is_default else "."),
        fill=fields["fill_value"],
    )
    if _names(codecs) == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        index = shard["index_codecs"]
        if _names(index) != ["bytes", "crc32c"] or _is_big(index[0]) or shard.get("index_location", "end") != "end":
            raise unsupported(path, "an array's shards have an index of another kind than Orbax writes")
        layout, codecs = replace(layout, inner=checked_sizes(path, shard["chunk_shape"])), shard["codecs"]
    if _names(codecs) not in (["bytes"], ["bytes", "zstd"]):
        raise unsupported(path, f"an array is encoded with {', '.join(_names(codecs))}; only zstd can be read")
    return replace(layout, is_compressed=len(codecs) > 1, big_endian=_is_big(codecs[0]))


def _names(codecs: Any) -> list[str]:
    return [str(codec["name"]) for codec in codecs]


def _is_big(codec: Any) -> bool:
    return bool(codec.get("configuration", {}).get("endian") == "big")


@dataclass(frozen=True, slots=True)
class _ManyColumns(Source):
    """More frames lie side by side than streams are kept. Each read restarts some, so reads are few and large."""

    tiled: Source

    def read_into(self, start: int, out: memoryview) -> None:
        self.tiled.read_into(start, out)

    def blobs(self) -> tuple[Blob, ...]:
        return self.tiled.blobs()

    @property
    def chunk_bytes(self) -> int:
        return 16 * MIB


@dataclass(frozen=True)
class _Array:
    store: Store
    name: str
    layout: _Layout
    budget: Budget
    all_chunks_stored: bool

    def tensor(self) -> Tensor:
        dtype, shape = self.layout.dtype, self.layout.shape
        if dtype is None:
            return Tensor(DType.BITS8, shape, None, "opaque")
        if 0 in shape:
            return Tensor(dtype, shape, view(MemoryBlob(self.store.folder, b""), dtype, shape, (), 0, 0))
        tiles = [self._tile(dtype, corner, stored, key) for corner, stored, key in self._chunks()]
        source = Tiled.of(shape, dtype.itemsize, tiles)
        if self.layout.is_compressed and sum(not any(tile.corner[:1]) for tile in tiles) > _STREAMS_KEPT:
            source = _ManyColumns(source)
        return Tensor(dtype, shape, widened(source, dtype))

    def _grid(self, whole: Sizes, part: Sizes) -> list[Sizes]:
        """The corner of each part, in C order."""
        counts = [-(-size // step) for size, step in zip(whole, part, strict=True)]
        self.budget.hold(math.prod(counts) * _BYTES_PER_CHUNK)
        return list(itertools.product(*(range(0, size, step) for size, step in zip(whole, part, strict=True))))

    def _chunks(self) -> Iterator[tuple[Sizes, Blob | None, str]]:
        """Each chunk's corner, its stored bytes if it has any, and its key."""
        layout = self.layout
        for corner in self._grid(layout.shape, layout.chunk):
            numbers = (str(start // step) for start, step in zip(corner, layout.chunk, strict=True))
            key = f"{self.name}/{layout.separator.join((*layout.key_parts, *numbers)) or '0'}"
            stored = self.store.get(key)
            if layout.inner is None:
                yield corner, stored, key
                continue
            offsets = self._grid(layout.chunk, layout.inner)
            if len(offsets) * math.prod(layout.inner) != math.prod(layout.chunk):
                raise ValueError("its chunks do not divide its shards")
            parts = [None] * len(offsets) if stored is None else _shard_parts(stored, len(offsets), key)
            for offset, part in zip(offsets, parts, strict=True):
                inner = tuple(a + b for a, b in zip(corner, offset, strict=True))
                if all(start < size for start, size in zip(inner, layout.shape, strict=True)):
                    yield inner, part, key

    def _tile(self, dtype: DType, corner: Sizes, stored: Blob | None, key: str) -> Tile:
        """A chunk at the edge is stored whole, with padding."""
        layout, max_memory = self.layout, self.budget.max_memory
        full = layout.chunk if layout.inner is None else layout.inner
        extent = tuple(min(step, size - start) for step, size, start in zip(full, layout.shape, corner, strict=True))
        if stored is None:
            return Tile(corner, extent, view(self._zero(dtype, key), dtype, extent, (0,) * len(extent), 0, max_memory))
        size = math.prod(full) * dtype.itemsize
        if layout.is_compressed:
            if isinstance(stored, FileBlob):  # Nothing else records the size of a chunk that is a local file.
                require_uncut_start(stored, f"chunk {key}")
            stored = Frame.of(stored, size, f"chunk {key}")
        elif stored.size != size:
            require_within(stored.path, f"chunk {key}", size, stored.size)
            raise corrupt(stored.path, f"chunk {key} has {stored.size:,} bytes and should have {size:,}")
        strides = c_strides(full[::-1])[::-1] if layout.is_fortran else c_strides(full)
        source = view(stored, dtype, extent, strides, 0, max_memory)
        return Tile(corner, extent, little_endian(source, dtype, layout.big_endian))

    def _zero(self, dtype: DType, key: str) -> Blob:
        if self.all_chunks_stored:
            raise missing_shard(self.store.folder, f"chunk {key}")
        if self.layout.fill not in (None, 0, [0, 0]):
            raise unsupported(self.store.folder, f"{self.name} has chunks left out that are not zeros")
        return MemoryBlob(self.store.folder, bytes(dtype.itemsize))


def _shard_parts(shard: Blob, count: int, key: str) -> Sequence[Blob | None]:
    index_size = 16 * count + 4
    require_within(shard.path, f"the index of {key}", index_size, shard.size)
    index = shard.read(shard.size - index_size)
    if crc32c(index[:-4]) != int.from_bytes(index[-4:], "little"):
        detail = f"the index of {key} fails its CRC-32C: its bytes have changed since it was saved, or it is cut short"
        raise DamagedError(shard.path, "crc_mismatch", detail, "Restore the file from another copy")
    ranges = struct.iter_unpack("<QQ", index[:-4])
    return [None if start == _ABSENT else slice_of(shard, start, size, f"a chunk of {key}") for start, size in ranges]
