"""HDF5 through h5py, as a flat dict from dataset path to tensor. Nothing outside the file is ever opened."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from ckpttool.containers.document import Document
from ckpttool.containers.hdf5_heaps import HeapChecker
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import BY_NAME, BY_NUMPY_CODE, DType
from ckpttool.model.errors import UnreadableError, corrupt, truncated, unsupported
from ckpttool.model.limits import MAX_NESTING, MAX_TENSORS, MIB, over_limit, require_memory
from ckpttool.model.notes import Note
from ckpttool.model.tensor import Source, Tensor
from ckpttool.model.tree import OrderedState
from ckpttool.sources.dense import Contiguous, little_endian
from ckpttool.sources.strided import boxes
from ckpttool.storage.blobs import MemoryBlob, slice_of

MAGIC = b"\x89HDF\r\n\x1a\n"
# Deflate, shuffle, Fletcher-32, szip, n-bit, scale-offset and LZF. Any other would make HDF5 look for a plugin to load.
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}
_MAX_ATTRIBUTE_ITEMS = 100_000


@contextmanager
def _opened(file: Blob) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(HeapChecker(file), "r") as root:
            yield root
    except BaseException as error:
        # These frames hold HDF5 handles on a Python file object. One still alive at exit crashes the interpreter.
        traceback.clear_frames(error.__traceback__)
        if not isinstance(error, (OSError, RuntimeError, ValueError, TypeError, LookupError, OverflowError)):
            raise
        if "truncated file" in str(error) or file.size < 96:
            raise truncated(file.path, f"HDF5 finds only {file.size:,} bytes of it") from error
        raise corrupt(file.path, f"HDF5 cannot read it ({error})") from error


@dataclass(frozen=True, slots=True)
class _Decoded(Source):
    """A dataset that is chunked, compressed or kept in the header, and so must be read through HDF5."""

    file: Blob
    name: str | bytes
    dtype: DType
    shape: tuple[int, ...]

    def blobs(self) -> tuple[Blob, ...]:
        return (self.file,)

    @property
    def chunk_bytes(self) -> int:
        return 8 * MIB

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        done = 0
        with _opened(self.file) as root:
            dataset = root[self.name]
            for corner, extent in boxes(self.shape, start, start + len(out) // self.dtype.itemsize):
                block = np.asarray(dataset[tuple(slice(c, c + n) for c, n in zip(corner, extent, strict=True))])
                raw = block.astype(self.dtype.numpy or block.dtype, copy=False).tobytes()
                out[done : done + len(raw)] = raw
                done += len(raw)


def read(file: Blob, max_memory: int) -> Document:
    """The tree's `attributes` hold each group's HDF5 attributes by path ("" is the root), and a tensor's its own."""
    import h5py

    if file.sequential:
        require_memory(file.path, f"the compressed {file.label}", file.size, max_memory)
        file = MemoryBlob(file.path, file.read())
    tree, notes = OrderedState(), []
    with _opened(file) as root:
        pending, visited = [("", root)], set()
        while pending:
            prefix, group = pending.pop()
            if group.id in visited:  # Hard links can make a cycle.
                text = f"{prefix.rstrip('/')} is a second link to a group, and is not listed again"
                notes.append(Note("link_not_followed", text))
                continue
            visited.add(group.id)
            if prefix.count("/") > MAX_NESTING:
                raise over_limit(file.path, "the nesting of groups", MAX_NESTING)
            if attributes := _attributes(group):
                tree.attributes[prefix.rstrip("/")] = attributes
            groups = []
            for key in group:
                name, link = f"{prefix}{key}", group.get(key, getlink=True)
                if isinstance(link, h5py.ExternalLink):
                    raise _external(file, f"{name} is a link to the file {link.filename}")
                if isinstance(link, h5py.SoftLink):
                    notes.append(
                        Note("link_not_followed", f"{name} is a soft link to {link.path}, and is not followed")
                    )
                elif isinstance(node := group[key], h5py.Group):
                    groups.append((f"{name}/", node))
                elif isinstance(node, h5py.Dataset):
                    if (tensor := _tensor(file, name, node, max_memory)) is not None:
                        tree[name] = tensor
                    else:
                        notes.append(Note("not_numbers", f"{name} is not an array of numbers, and is not read"))
            pending += reversed(groups)
            if len(tree) > MAX_TENSORS:
                raise over_limit(file.path, "the number of tensors", MAX_TENSORS)
    return Document(file.path, "hdf5", tree, notes=tuple(notes))


def has_many_names_unlike(file: Blob, pattern: re.Pattern[bytes], many: int) -> bool:
    """Whether it has more groups and datasets than this, and the pattern is in neither the first nor the top ones."""
    seen = count(1)

    def is_alike(name: bytes) -> bool | None:
        return True if pattern.search(name) else None  # Anything but None ends h5py's walk.

    with _opened(file) as root:
        ending = root.id.links.visit(lambda name: is_alike(name) or ("many" if next(seen) > many else None))
        return ending == "many" and not root.id.links.iterate(is_alike)[0]


def _external(file: Blob, detail: str) -> UnreadableError:
    remedy = "For safety, links to other files are not followed: copy the data into one file, for example with h5repack"
    return UnreadableError(file.path, "external_reference", detail, remedy)


def _attributes(node: Any) -> dict[str, Any]:
    found = {}
    for name in node.attrs:
        shape = node.attrs.get_id(name).shape
        if shape is not None and math.prod(shape) <= _MAX_ATTRIBUTE_ITEMS:
            found[name] = _plain(node.attrs[name])
    return found


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    return value if isinstance(value, (str, int, float)) else None


def _tensor(file: Blob, name: str, dataset: Any, max_memory: int) -> Tensor | None:
    import h5py

    layout = dataset.id.get_create_plist()
    if layout.get_external_count() or dataset.is_virtual:
        raise _external(file, f"the values of {name} are kept in other files")
    for index in range(layout.get_nfilters()):
        if (code := layout.get_filter(index)[0]) not in _BUILT_IN_FILTERS:
            raise unsupported(file.path, f"{name} is compressed with the HDF5 plugin filter {code}")
    attributes, stored = _attributes(dataset), dataset.dtype
    dtype = BY_NUMPY_CODE.get(f"{stored.kind}{stored.itemsize}")
    if stored.kind == "V" and stored.names is None:  # Opaque bytes, with the real type named in an attribute.
        dtype = BY_NAME.get(str(attributes.get("dtype")))
    if dtype is None or dataset.shape is None or dtype.itemsize != stored.itemsize:
        return None
    shape = tuple(map(int, dataset.shape))
    size, offset = math.prod(shape) * dtype.itemsize, dataset.id.get_offset()
    source: Source
    if offset is not None and dataset.id.get_type() == h5py.h5t.py_create(stored, logical=True):
        source = Contiguous(slice_of(file, offset, size, name), 0, dtype.itemsize)
        source = little_endian(source, dtype, stored.str.startswith(">"))
    else:
        chunk_size = math.prod(dataset.chunks or (0,)) * dtype.itemsize
        require_memory(file.path, f"one compressed chunk of {name}", chunk_size, max_memory)
        source = _Decoded(file, dataset.name, dtype, shape)
    return Tensor(dtype, shape, source, attributes=attributes or None)
