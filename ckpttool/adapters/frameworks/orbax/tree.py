"""One saved tree: its structure from `_METADATA`, and its arrays from the store beside that."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.jax_trees import role_of_path
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.frameworks import flax
from ckpttool.adapters.frameworks.orbax.layout import AGGREGATE, COMMITTED, MANIFEST, TREE_METADATA
from ckpttool.adapters.probe import Probe
from ckpttool.containers.cursor import Budget
from ckpttool.containers.document import parsing
from ckpttool.containers.orbax.ocdbt import OcdbtStore
from ckpttool.containers.orbax.stores import FileStore, Store
from ckpttool.containers.orbax.zarr import read_array
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Problem
from ckpttool.model.errors import CheckpointError
from ckpttool.model.limits import MAX_NESTING, over_limit
from ckpttool.model.numbers import decode_one
from ckpttool.model.tensor import ROLES, Role
from ckpttool.storage.files import files_under

Keys = tuple[str, ...]
_STRINGS, _PLACEHOLDER = "_strings.json", "PLACEHOLDER://"
_OWN_FILES = (TREE_METADATA, MANIFEST, AGGREGATE, COMMITTED, _STRINGS, "_sharding")
_OWN_FOLDER = re.compile(r"d|array_metadatas|ocdbt\.(process|replica)_[\w.-]+")
_EMPTY: dict[str, Any] = {"Dict": dict, "List": list, "Tuple": tuple}


class Tree:
    """What cannot be read becomes a problem of the draft, with the role that its keys give."""

    def __init__(self, draft: Draft, folder: Probe, above: Keys) -> None:
        self._draft, self._folder, self._above = draft, folder, above
        self._budget = Budget(folder.path, folder.max_memory)
        self._reported: set[tuple[Path | None, str, Role | None]] = set()
        self._array_folders: set[str] = set()
        self.metadata: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        folder = self._folder
        try:
            if TREE_METADATA in folder.files:
                self.metadata = read_json_object(folder.path / TREE_METADATA)
            with parsing(folder.path / TREE_METADATA, "the tree's description"):
                return self._assemble()
        finally:
            self._draft.files += [folder.path / name for name in _OWN_FILES if name in folder.files]
            for name in folder.listing.folders:
                if _OWN_FOLDER.fullmatch(name) or name in self._array_folders:
                    self._draft.files += files_under(folder.path / name)

    def _assemble(self) -> dict[str, Any]:
        root: dict[str, Any] = {}
        leaves = list(self._leaves())
        store = self._store() if any(kind != "held" for _, kind, _ in leaves) else FileStore(self._folder.path)
        for keys, kind, value in leaves:
            if len(keys) > MAX_NESTING:
                raise over_limit(self._folder.path, "the nesting of the tree", MAX_NESTING)
            node = root
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            try:
                node[keys[-1] if keys else "array"] = (
                    value if kind == "held" else self._stored(store, keys, kind, value)
                )
            except CheckpointError as error:
                self._report(error, keys)
        return root

    def _leaves(self) -> Iterator[tuple[Keys, str, Any]]:
        """Each leaf's keys, with "held" and its value, or with its type and the name that it is stored under."""
        held: dict[Keys, Any] = {}
        if AGGREGATE in self._folder.files:
            aggregate = flax.read_tree(self._draft, self._folder / AGGREGATE)
            held = {tuple(map(str, where)): value for where, value in flax.leaves_of(aggregate) if where}
        if TREE_METADATA not in self._folder.files:
            for keys, value in held.items():
                is_stored = isinstance(value, str) and value.startswith(_PLACEHOLDER)
                yield (keys, "array", value.removeprefix(_PLACEHOLDER)) if is_stored else (keys, "held", value)
            return
        for entry in self.metadata["tree_metadata"].values():
            keys, about = tuple(str(key["key"]) for key in entry["key_metadata"]), entry["value_metadata"]
            kind = about["value_type"]
            if not about["skip_deserialize"]:
                yield keys, kind, ".".join(keys)
            elif keys in held:
                yield keys, "held", held[keys]
            elif kind in ("jax.Array", "np.ndarray", "scalar", "string"):
                self._report(missing_file(self._folder.path / AGGREGATE, ".".join(keys)), keys)
            else:
                yield keys, "held", _EMPTY[kind]() if kind in _EMPTY else None

    def _store(self) -> Store:
        folder = self._folder
        if MANIFEST in folder.files:
            return OcdbtStore(folder.path, self._budget)
        if self.metadata.get("use_ocdbt") or any(name.startswith("ocdbt.") for name in folder.listing.folders):
            raise missing_file(folder.path / MANIFEST, "the tree")
        return FileStore(folder.path)

    def _stored(self, store: Store, keys: Keys, kind: str, name: str) -> Any:
        if name in self._strings:
            return self._strings[name]
        if kind == "string" and _STRINGS not in self._folder.files:
            raise missing_file(self._folder.path / _STRINGS, name)
        self._array_folders.add(name.partition("/")[0])
        all_stored = bool(self.metadata.get("store_array_data_equal_to_fill_value"))
        array = read_array(store, name, self._budget, all_chunks_stored=all_stored)
        if kind == "scalar" and not array.shape and array.has_data and "params" not in (*self._above, *keys):
            return decode_one(array.read(), array.dtype)
        return array

    @cached_property
    def _strings(self) -> dict[str, Any]:
        return read_json_object(self._folder.path / _STRINGS) if _STRINGS in self._folder.files else {}

    def _report(self, error: CheckpointError, keys: Keys) -> None:
        """One cut data file is one problem, however many arrays lay in it."""
        role = role_of_path((*self._above, *keys))
        if (error.path, error.cause, role) not in self._reported:
            self._reported.add((error.path, error.cause, role))
            self._draft.problems.append(Problem(error, (role,) if role else ROLES))
