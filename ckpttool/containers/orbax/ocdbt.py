"""TensorStore's OCDBT: a B+tree of keys whose values lie in its nodes or in data files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckpttool.containers.cursor import Budget
from ckpttool.containers.document import parsing
from ckpttool.containers.named_files import missing_shard, open_inside
from ckpttool.containers.orbax.zstd import decode_whole
from ckpttool.containers.protobuf import read_varint
from ckpttool.model.blob import Blob
from ckpttool.model.crc_kinds import crc32c
from ckpttool.model.errors import DamagedError, corrupt, require_within, unsupported
from ckpttool.model.limits import MAX_HEADER_BYTES, over_limit
from ckpttool.storage.blobs import MemoryBlob, slice_of

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_MAX_NODE_BYTES = 2 * MAX_HEADER_BYTES  # Orbax splits a node at 100 MB.
_EMPTY_TREE = (1 << 64) - 1
_BYTES_PER_KEY = 200


class _Range(NamedTuple):
    base: str  # Paths inside a node at this range are relative to it.
    file: str
    offset: int
    size: int


class _Body:
    """The decoded part of a manifest or node. Lists of records are stored column by column."""

    def __init__(self, data: bytes, budget: Budget) -> None:
        self._data, self._at, self._budget = data, 0, budget

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it ends early")
        return self._data[self._at - size : self._at]

    def number(self) -> int:
        value, self._at = read_varint(self._data, self._at)
        return value

    def column(self, count: int) -> list[int]:
        if count > len(self._data) - self._at:
            raise ValueError("a list is longer than what holds it")
        self._budget.hold(8 * count)
        return [self.number() for _ in range(count)]

    def strings(self, count: int, has_column: bool) -> tuple[list[bytes], list[int]]:
        """Each string starts as the one before does. A further column may lie between their lengths and texts."""
        shared, own = [0, *self.column(max(count - 1, 0))], self.column(count)
        further = self.column(count) if has_column else []
        strings, last = [], b""
        for kept, added in zip(shared, own, strict=False):
            if kept > len(last):
                raise ValueError("a key shares more than the one before it has")
            last = last[:kept] + self.take(added)
            self._budget.hold(len(last) + _BYTES_PER_KEY)
            strings.append(last)
        return strings, further

    def files(self, base: str) -> list[tuple[str, str]]:
        """The base and the path of each file in the table."""
        paths, base_sizes = self.strings(self.number(), has_column=True)
        return [
            (base + path[:size].decode(), base + path.decode()) for path, size in zip(paths, base_sizes, strict=True)
        ]

    def ranges(self, files: list[tuple[str, str]], count: int) -> list[_Range]:
        columns = zip(self.column(count), self.column(count), self.column(count), strict=True)
        return [_Range(*files[file], offset, size) for file, offset, size in columns]


class OcdbtStore:
    """The newest version of the database in a folder. Every node is read, and its CRC checked, on opening."""

    def __init__(self, folder: Path, budget: Budget) -> None:
        self.folder, self._budget = folder, budget
        self._files: dict[str, Blob | None] = {}
        self._entered: set[_Range] = set()
        manifest = self._file(MANIFEST)
        with parsing(manifest.path, "the OCDBT manifest"):
            root = self._root(manifest)
        self._values = dict(self._entries(*root, b"")) if root else {}

    def keys(self) -> list[str]:
        return list(self._values)

    def get(self, key: str) -> Blob | None:
        value = self._values.get(key)
        return self._blob(value, key) if isinstance(value, _Range) else value

    def _file(self, name: str) -> Blob:
        if name not in self._files:
            self._files[name] = open_inside(self.folder, name)
        if (file := self._files[name]) is None:
            raise missing_shard(self.folder / name, "this data file")
        return file

    def _blob(self, place: _Range, what: str) -> Blob:
        return slice_of(self._file(place.file), place.offset, place.size, what)

    def _body(self, blob: Blob, magic: bytes, what: str) -> _Body:
        path = blob.path
        if blob.size > _MAX_NODE_BYTES:
            raise over_limit(path, f"the size of {what}", _MAX_NODE_BYTES)
        data = blob.read()
        if not magic.startswith(data[:4]):
            raise corrupt(path, f"{what} does not start with its magic number")
        require_within(path, what, max(int.from_bytes(data[4:12], "little"), 18), len(data))
        if crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            detail = f"{what} fails its CRC-32C: its bytes have changed since it was saved"
            raise DamagedError(path, "crc_mismatch", detail, "Restore the file from another copy")
        version, compression = data[12:14]
        if version != 0 or compression > 1:
            raise unsupported(path, f"{what} has version {version} and compression {compression}")
        body = decode_whole(path, data[14:-4], _MAX_NODE_BYTES, what) if compression else data[14:-4]
        self._budget.hold(len(body))
        return _Body(body, self._budget)

    def _root(self, manifest: Blob) -> tuple[_Range, int] | None:
        """Where the root node is, and its height."""
        body = self._body(manifest, _MANIFEST_MAGIC, "the OCDBT manifest")
        body.take(16)  # The database's id.
        if body.number() != 0:
            raise unsupported(manifest.path, "the OCDBT database keeps its versions in numbered manifests")
        body.column(2)  # The writer's limits on inline values and on nodes.
        body.take(1)  # The arity of the tree of older versions.
        body.take(4 if body.number() else 0)  # The level of compression.
        files, count = body.files(""), body.number()
        body.column(count)  # Generations.
        heights, root = body.take(count), body.ranges(files, count)[-1]
        return None if root.offset == _EMPTY_TREE else (root, heights[-1])

    def _entries(self, place: _Range, height: int, prefix: bytes) -> Iterator[tuple[str, Blob | _Range]]:
        node = self._blob(place, "an OCDBT node")
        with parsing(node.path, "an OCDBT node"):
            body = self._body(node, _NODE_MAGIC, "an OCDBT node")
            if body.take(1)[0] != height or place in self._entered:
                raise ValueError("it is not where the tree says")
            self._entered.add(place)
            files, count = body.files(place.base), body.number()
            keys, prefix_sizes = body.strings(count, has_column=height > 0)
            self._budget.hold(count * len(prefix))
            if height == 0:
                names = ((prefix + key).decode() for key in keys)
                yield from zip(names, _leaf_values(body, node.path, files, count), strict=True)
                return
            for key, size, child in zip(keys, prefix_sizes, body.ranges(files, count), strict=True):
                yield from self._entries(child, height - 1, prefix + key[:size])


def _leaf_values(body: _Body, path: Path, files: list[tuple[str, str]], count: int) -> Iterator[Blob | _Range]:
    sizes, kinds = body.column(count), body.column(count)
    if not set(kinds) <= {0, 1}:
        raise ValueError("a value is neither inline nor indirect")
    indirect = zip(body.column(sum(kinds)), body.column(sum(kinds)), strict=True)
    for size, is_indirect in zip(sizes, kinds, strict=True):
        if is_indirect:
            file, offset = next(indirect)
            yield _Range(*files[file], offset, size)
        else:
            yield MemoryBlob(path, body.take(size))
