"""The three files that torch reads, without some values of their pickle and the storages that only those use."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from ckpttool.containers.pickle.machine import PickleMachine
from ckpttool.containers.stripping.pickles import cut
from ckpttool.containers.stripping.spliced import Spliced
from ckpttool.containers.stripping.trees import Where
from ckpttool.containers.stripping.zips import zip_of
from ckpttool.containers.torch.file import zip_root
from ckpttool.containers.torch.tensors import storage_dtype
from ckpttool.containers.zip import read_directory
from ckpttool.model.blob import Blob
from ckpttool.model.stripped import cannot_strip
from ckpttool.storage.blobs import MemoryBlob, slice_of

# This record lets torch work out where each storage lies without looking, from the way its own writer pads them.
_PROMISE_OF_OFFSETS = ".format_version"


def zip_without(
    file: Blob, places: Sequence[Where], added: dict[str, bytes], max_memory: int, *, checksums: bool
) -> Blob:
    """`added` are records that torch never looks at. They come last."""
    members = read_directory(file)
    root = zip_root(members)
    main = cut(members[f"{root}data.pkl"], places, max_memory)
    used = {f"{root}data/{identifier[2]}" for identifier in main.persistent_ids}
    records: dict[str, Blob] = {
        name: member
        for name, member in members.items()
        if name in used or not name.startswith((f"{root}data/", f"{root}{_PROMISE_OF_OFFSETS}"))
    }
    records[f"{root}data.pkl"] = main.blob
    records |= {f"{root}{name}": MemoryBlob(file.path, data) for name, data in added.items()}
    return zip_of(file.path, records, checksums=checksums)


def legacy_without(file: Blob, places: Sequence[Where], max_memory: int) -> Blob:
    """It is three small pickles, the main one, a list of the storages' keys, and then each storage after its count."""
    machine, sizes = PickleMachine(file, max_memory), {}

    def measure(identifier: Any) -> Any:
        if identifier[0] != "storage":
            return identifier[1]
        sizes[str(identifier[2])] = 8 + identifier[4] * storage_dtype(machine, identifier[1]).itemsize
        return None

    for _ in range(3):
        machine.load()
    start, machine.persistent = machine.file.tell(), measure
    machine.load()
    keys = machine.load()
    main = cut(slice_of(file, start, file.size - start, "the pickle"), places, max_memory)
    used = {str(identifier[2]) for identifier in main.persistent_ids if identifier[0] == "storage"}
    out, position = Spliced(file.path), machine.file.tell()
    out.append(file.read(0, start))
    out.append(main.blob)
    out.append(pickle.dumps([str(key) for key in keys if str(key) in used], protocol=2))
    for key in map(str, keys):
        if key in used:
            out.append(slice_of(file, position, sizes[key], f"storage {key}"))
        position += sizes[key]
    _require_nothing_after(file, position)
    return out


def plain_without(file: Blob, places: Sequence[Where], max_memory: int) -> Blob:
    main = cut(file, places, max_memory)
    _require_nothing_after(file, main.original_size)
    return main.blob


def _require_nothing_after(file: Blob, end: int) -> None:
    if end != file.size:
        raise cannot_strip(file.path, "trailing_bytes", f"{file.path.name} has more after its first object")
