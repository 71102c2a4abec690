"""The state dict that a torch.distributed.checkpoint folder holds."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.draft import Draft
from ckpttool.containers.detect import HEAD_BYTES, stand_in
from ckpttool.containers.document import Document
from ckpttool.containers.torch.distributed import Chunk, Item, Place, read_archive, read_items
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import PickleUse, Problem
from ckpttool.model.errors import CheckpointError, DamagedError, corrupt, truncated, unsupported
from ckpttool.model.notes import Note
from ckpttool.model.tensor import ROLES, Role, Tensor
from ckpttool.sources.sharded import Tile, Tiled, coverage_fault
from ckpttool.storage.blobs import slice_of
from ckpttool.storage.files import open_file

_RESTORE = "Restore the files that were saved together"
_NOT_WEIGHTS: tuple[Role, ...] = ("optimizer", "scheduler", "rng", "other")


class _Branch(dict[Any, Any]):
    """A level of nesting that flattening removed, as against a dict that was saved whole."""


class StateReader:
    """Fills a draft's state. Call `report_damage` once the tensors have their roles."""

    def __init__(self, draft: Draft, metadata_names: list[str]) -> None:
        self.draft, self.folder = draft, draft.probe
        self.metadata = self.folder.path / metadata_names[0]
        self._files: dict[str, Blob | CheckpointError] = {}
        self._pickles: dict[Path, PickleUse] = {}
        self._lost: dict[tuple[Any, ...], CheckpointError] = {}
        items = self._items(metadata_names)
        self._open_files(items)
        root = _Branch()
        for item in items:
            self._insert(root, item.keys, self._value(item))
        draft.state = _with_lists(root)
        draft.documents += [Document(path, "torch", None, pickle=use) for path, use in self._pickles.items()]

    def _items(self, names: list[str]) -> list[Item]:
        """With collectives off each rank has metadata of its own, and saves replicated values again."""
        merged: dict[str, Item] = {}
        repeated = False
        for name in names:
            document = self.draft.read(self.folder / name)
            self.draft.documents[-1] = replace(document, tree=None)
            for item in read_items(document):
                if (first := merged.setdefault(item.name, item)) is item:
                    continue
                if (first.dtype, first.shape) != (item.dtype, item.shape):
                    detail = f"the ranks disagree on the dtype or shape of {item.name}"
                    raise DamagedError(document.path, "index_mismatch", detail, _RESTORE)
                known = {chunk[:2] for chunk in first.chunks}
                repeated |= any(chunk[:2] in known for chunk in item.chunks)
                first.chunks += [chunk for chunk in item.chunks if chunk[:2] not in known]
        if repeated:
            text = "each rank saved by itself; a value that several saved is read from the lowest"
            self.draft.notes.append(Note("lowest_rank_read", text))
        return list(merged.values())

    def _open_files(self, items: list[Item]) -> None:
        ends: dict[str, int] = {}
        for place in (place for item in items for _, _, place in item.chunks if place):
            ends[place.file] = max(ends.get(place.file, 0), place.offset + place.length)
        for name, end in sorted(ends.items()):
            path = self.folder.path / name
            try:
                file = open_file(path)
                self.draft.files.append(path)
                if file.size < end:
                    cut = truncated(path, f"the metadata needs {end:,} bytes of it, but there are only {file.size:,}")
                    raise stand_in(file, file.read(0, HEAD_BYTES)) or cut
                self._files[name] = file
            except CheckpointError as error:
                detail = f"this data file is missing; {self.metadata.name} places values in it"
                missing = DamagedError(path, "missing_shard", detail, "Copy it again, from the node that wrote it")
                self._files[name] = missing if error.cause == "not_found" else error

    def _archive(self, item: Item, place: Place | None) -> Blob:
        if place is None:
            detail = f"the metadata does not say which file holds a chunk of {item.name}"
            raise DamagedError(self.metadata, "index_mismatch", detail, _RESTORE)
        if isinstance(file := self._files[place.file], CheckpointError):
            raise file.with_traceback(None)
        if place.transforms:
            how = ", ".join(place.transforms)
            detail = f"this distributed checkpoint is compressed or encoded ({how}), and such chunks are not read"
            raise unsupported(file.path, detail)
        return slice_of(file, place.offset, place.length, item.name)

    def _value(self, item: Item) -> Any:
        try:
            return self._plain(item) if item.dtype is None else self._tensor(item)
        except CheckpointError as error:
            self._lost[item.keys] = error
            return None if item.dtype is None else Tensor(item.dtype, item.shape, None, "meta")

    def _plain(self, item: Item) -> Any:
        document = read_archive(self._archive(item, item.chunks[0][2]), item.name, self.folder.max_memory)
        if use := document.pickle:  # One account for each file, not for each of the values in it.
            seen = self._pickles.get(use.path, use)
            names, refused = tuple(sorted({*seen.names, *use.names})), tuple(sorted({*seen.refused, *use.refused}))
            calls = tuple(dict.fromkeys((*seen.calls, *use.calls)))
            self._pickles[use.path] = PickleUse(use.path, names, refused, seen.obstacle or use.obstacle, calls)
        self.draft.documents.append(replace(document, pickle=None, notes=()))
        return document.tree

    def _tensor(self, item: Item) -> Tensor:
        assert item.dtype is not None
        tiles = []
        for corner, extent, place in item.chunks:
            chunk = Chunk(self._archive(item, place), item.name, item.dtype, extent, self.folder.max_memory)
            if chunk.is_bare:
                raise unsupported(chunk.archive.path, "it was written with SerializationFormat.SAFETENSORS")
            tiles.append(Tile(corner, extent, chunk))
        if fault := coverage_fault(self.metadata, item.shape, tiles):
            raise DamagedError(self.metadata, "chunk_coverage", f"the chunks of {item.name} {fault}", _RESTORE)
        return Tensor(item.dtype, item.shape, Tiled.of(item.shape, item.dtype.itemsize, tiles))

    def _insert(self, branch: Any, keys: tuple[Any, ...], value: Any) -> None:
        for key in keys[:-1]:
            if type(branch) is _Branch:
                branch = branch.setdefault(key, _Branch())
        if type(branch) is not _Branch or keys[-1] in branch:
            raise corrupt(self.metadata, f"two values have the place {'/'.join(map(str, keys))}")
        branch[keys[-1]] = value

    def report_damage(self) -> None:
        """Take out the tensors that cannot be read, and record one problem for each file and cause."""
        roles = {tensor.where: tensor.role for tensor in self.draft.tensors}
        found: dict[tuple[Path | None, str], tuple[CheckpointError, set[Role]]] = {}
        for keys, error in self._lost.items():
            touched = found.setdefault((error.path, error.cause), (error, set()))[1]
            touched.update((roles[keys],) if keys in roles else _NOT_WEIGHTS)
        for failure in self._files.values():  # A tensor reports only the first of its files that is damaged.
            if isinstance(failure, CheckpointError):
                found.setdefault((failure.path, failure.cause), (failure, {"other"}))
        for error, touched in found.values():
            opens = error.cause in ("chunk_coverage", "index_mismatch")
            self.draft.problems.append(Problem(error, tuple(role for role in ROLES if role in touched), not opens))
        self.draft.tensors = [tensor for tensor in self.draft.tensors if tensor.where not in self._lost]


def _with_lists(node: Any) -> Any:
    """A whole number among the keys is a position in a list."""
    if type(node) is not _Branch:
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}
