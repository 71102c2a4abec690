"""The three files that torch reads: the zip, the legacy stream of pickles, and a plain pickle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ckpttool.containers.document import Document, parsing
from ckpttool.containers.pickle.machine import PickleMachine
from ckpttool.containers.pickle.values import as_blob, fill_value, python_builders
from ckpttool.containers.torch import torchscript
from ckpttool.containers.torch.tensors import Storage, TensorBuilders, as_record, storage_dtype
from ckpttool.containers.torch.weights_only import pickle_use
from ckpttool.containers.zip import Member, read_small
from ckpttool.model.blob import Blob
from ckpttool.model.errors import UnreadableError, corrupt, require_within, unsupported
from ckpttool.model.notes import Note
from ckpttool.model.tree import Global, PickledObject
from ckpttool.storage.blobs import slice_of

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAGIC_SPELLINGS = (_LEGACY_MAGIC.to_bytes(10, "little"), str(_LEGACY_MAGIC).encode())
_MANY_RECORDS = 2000
_EXPORTED = "a torch.export archive (.pt2)", "torch.export.load(path).state_dict"
# torch's other zip files, by a record that only they have: what each is, and how torch gets at its weights.
_OTHER_ARCHIVES = {
    "archive_format": _EXPORTED,
    "serialized_exported_program.json": _EXPORTED,
    ".data/extern_modules": ("a torch.package archive", "the model that torch.package.PackageImporter loads"),
}


def _machine(blob: Blob, max_memory: int) -> PickleMachine:
    machine = PickleMachine(blob, max_memory)
    tensors = TensorBuilders(machine)
    machine.builders = {
        **python_builders(machine),
        **tensors.table(),
        **torchscript.BUILDERS,
        "torch.storage._load_from_bytes": partial(_embedded_storage, machine),
    }

    def on_record(record: PickledObject) -> None:
        fill_value(machine, record)
        tensors.fill_old_tensor(record)

    machine.on_record, machine.with_state = on_record, tensors.with_state
    return machine


def _embedded_storage(machine: PickleMachine, data: Any) -> Any:
    """Under plain pickle, each storage is a whole legacy file inside a bytes value."""
    inner = read_legacy(as_blob(machine, data), machine.max_memory)
    if inner.pickle is not None:  # torch loads it without restriction, so what it names counts as the outer one's.
        machine.names |= {name: Global(*name.rsplit(".", 1)) for name in inner.pickle.refused}
        machine.calls += inner.pickle.calls
    return inner.tree if isinstance(inner.tree, PickledObject) else NotImplemented


def zip_root(members: Iterable[str]) -> str | None:
    """The folder, with its slash, that holds a torch archive's records."""
    roots = [name.removesuffix("data.pkl") for name in members if name.endswith("/data.pkl") and name.count("/") == 1]
    return roots[0] if len(roots) == 1 else None


def refuse_other_archives(path: Path, members: Mapping[str, Member]) -> None:
    root = next(iter(members), "").partition("/")[0]
    for record, (kind, weights) in _OTHER_ARCHIVES.items():
        if record in members or f"{root}/{record}" in members:
            detail = f"this is {kind}, which holds a program and is not read"
            raise UnreadableError(path, "unsupported", detail, f"If you trust it, save {weights} with torch.save")


def read_zip(archive: Blob, members: Mapping[str, Member], root: str, max_memory: int) -> Document:
    path, main = archive.path, members[f"{root}data.pkl"]
    for stray in (members[name] for name in members if not name.startswith(root)):
        stray.read(0, 1)  # Its own header shows whether its name in the directory is damaged.
    byteorder = read_small(members[f"{root}byteorder"]) if f"{root}byteorder" in members else b"little"
    if byteorder not in (b"little", b"big"):
        raise corrupt(path, "its byteorder record says neither little nor big")
    main.verify()
    machine = _machine(main, max_memory)
    if len(members) > _MANY_RECORDS:
        machine.spare_the_memo()

    def storage(identifier: Any) -> PickledObject:
        kind, storage_class, key, _location, count = identifier
        if kind != "storage" or not isinstance(key, str):
            raise unsupported(path, "the pickle refers to outside objects that are not storages")
        dtype = storage_dtype(machine, storage_class)
        member = members.get(f"{root}data/{key}")
        if member is None:
            raise corrupt(path, f"the record data/{key}, which holds a tensor's values, is missing")
        if member.size != count * dtype.itemsize:
            raise corrupt(path, f"{member.label} has {member.size:,} bytes, not {count * dtype.itemsize:,}")
        return as_record(Storage(member, dtype, byteorder == b"big"))

    machine.persistent = storage
    tree = machine.load()
    del machine.persistent  # The machine is in a cycle, and would keep every member alive.
    scripted = f"{root}constants.pkl" in members
    if scripted:
        with parsing(path, "the TorchScript module"):
            tree = torchscript.as_module(tree, members, root)
    use = pickle_use(machine, "it is a TorchScript archive" if scripted else None)
    checksummed = main.directory.checksummed()
    notes = _zip_notes(members, root, scripted)
    return Document(path, "torchscript" if scripted else "torch", tree, {}, use, checksummed, notes)


def _zip_notes(members: Mapping[str, Member], root: str, scripted: bool) -> tuple[Note, ...]:
    main = members[f"{root}data.pkl"]
    name, notes = main.path.name, []
    crcs = (member.crc for key, member in members.items() if key.startswith(f"{root}data/") and member.size)
    if main.crc is None:
        notes.append(Note("no_checksums", f"{name} was saved without checksums, so changed bytes cannot be detected"))
    elif next(crcs, 0) is None and not any(crcs):
        text = f"{name} has no checksums on its tensors, as under skip_data(): they may never have been written"
        notes.append(Note("no_checksums", text))
    if scripted and any(key.startswith(f"{root}constants/") for key in members):
        text = f"{name} also has tensors that are constants of its code, as frozen weights are; they are not read"
        notes.append(Note("constants_not_read", text))
    return tuple(notes)


def is_legacy(head: bytes) -> bool:
    return any(magic in head[:32] for magic in _MAGIC_SPELLINGS)


class _LaterBlob(Blob):
    """A legacy storage. Its place in the file is known only once the whole pickle before it has been read."""

    __slots__ = ("file", "key", "path", "size", "start")

    def __init__(self, file: Blob, key: str, size: int) -> None:
        self.file, self.key, self.path, self.size, self.start = file, key, file.path, size, -1

    @property
    def label(self) -> str:
        return f"storage {self.key}"

    @property
    def position(self) -> int:
        return self.file.position + self.start

    def read_into(self, offset: int, out: memoryview) -> None:
        self.gather((offset,), len(out), out)

    def gather(self, offsets: Iterable[int], size: int, out: memoryview) -> None:
        if self.start < 0:
            raise unsupported(self.path, "a legacy file holds a nested tensor")
        self.file.gather((self.start + offset for offset in offsets), size, out)


def read_legacy(file: Blob, max_memory: int) -> Document:
    path, machine = file.path, _machine(file, max_memory)
    stored: dict[str, tuple[_LaterBlob, int]] = {}

    def storage(identifier: Any) -> Any:
        if identifier[0] == "module":  # A class, followed by its source code.
            return identifier[1]
        _kind, storage_class, key, _location, count, part = identifier
        dtype = storage_dtype(machine, storage_class)
        if type(count) is not int or count < 0 or not isinstance(key, (str, int)):
            raise ValueError("a storage has no key or size")
        require_within(path, f"storage {key}", count * dtype.itemsize, file.size)
        blob: Blob = stored.setdefault(str(key), (_LaterBlob(file, str(key), count * dtype.itemsize), count))[0]
        if part is not None:
            start, size = (number * dtype.itemsize for number in part[1:])
            if min(start, size) < 0:
                raise ValueError("a storage view has a negative offset or size")
            blob = slice_of(blob, start, size, f"a view of storage {key}")
        return as_record(Storage(blob, dtype))  # Always little-endian: torch swaps as it writes.

    magic, _version, _system = machine.load(), machine.load(), machine.load()
    if magic != _LEGACY_MAGIC:
        raise corrupt(path, "it does not start with torch's magic number")
    machine.persistent = storage
    tree, keys = machine.load(), machine.load()
    position = machine.file.tell()
    with parsing(path, "the list of storages"):
        for key in keys:
            blob, count = stored.pop(key if isinstance(key, str) else str(int(key)))
            blob.start = position + 8
            require_within(path, blob.label, blob.start + blob.size, file.size)
            if int.from_bytes(file.read(position, 8), "little") != count:
                raise corrupt(path, f"{blob.label} does not have the {count:,} elements that the pickle declares")
            position = blob.start + blob.size
    if stored:
        raise corrupt(path, f"storage {next(iter(stored))}, which holds a tensor's values, is missing")
    use = pickle_use(machine)
    return Document(path, "torch-legacy", tree, pickle=use, notes=_trailing(file, position))


def read_plain(file: Blob, max_memory: int) -> Document:
    machine = _machine(file, max_memory)
    tree = machine.load()
    use = pickle_use(machine, "it is a plain pickle, not a torch.save file")
    return Document(file.path, "pickle", tree, pickle=use, notes=_trailing(file, machine.file.tell()))


def _trailing(file: Blob, end: int) -> tuple[Note, ...]:
    extra = file.size - end
    text = f"{file.path.name} has {extra:,} more bytes after its first object; they are not read"
    return (Note("trailing_bytes", text),) if extra else ()
