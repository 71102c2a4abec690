"""numpy's `.npy` (one array) and `.npz` (a zip of them). Object arrays are read as inert records."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ckpttool.containers.document import Document, parsing
from ckpttool.containers.zip import read_directory
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import PickleUse
from ckpttool.model.dtypes import BY_NUMPY_CODE, DType
from ckpttool.model.errors import CheckpointError, corrupt, require_within, unsupported
from ckpttool.model.limits import MIB, over_limit
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import resolve
from ckpttool.sources.dense import checked_sizes, little_endian, view
from ckpttool.sources.strided import c_strides
from ckpttool.storage.blobs import slice_of

MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_MAX_TEXT_BYTES = MIB
# numpy writes the types that ml_dtypes adds as raw records, without their names.
_NAMELESS = {"V2": DType.BFLOAT16, "V1": DType.BITS8}
_PYTHON_2_LONG = re.compile(r"(?<=\d)L\b")


class _Header(NamedTuple):
    descr: Any
    is_fortran: bool
    shape: tuple[int, ...]
    size: int


def read_npy(file: Blob, max_memory: int) -> Document:
    reader = _Reader(file.path, max_memory)
    return reader.document("npy", reader.array(file, "the array"))


def read_npz(file: Blob, max_memory: int) -> Document:
    """The tree is a dict from each key to its array."""
    reader, tree, members = _Reader(file.path, max_memory), {}, read_directory(file)
    for name, member in members.items():
        if name.endswith(".npy"):
            tree[name.removesuffix(".npy")] = reader.array(member, name.removesuffix(".npy"))
        else:
            reader.unread.append(f"{name} (not an array)")
    return reader.document("npz", tree, (member for member in members.values() if member.crc is not None))


def _read_header(blob: Blob, name: str) -> _Header:
    path, start = blob.path, blob.read(0, 12)
    if not MAGIC.startswith(start[:6]):
        raise corrupt(path, f"{name} does not start as a numpy array does")
    require_within(path, f"the header of {name}", 12, blob.size)
    version = start[6]
    if version not in (1, 2, 3):
        raise unsupported(path, f"{name} is in version {version} of the .npy format")
    text_start = 10 if version == 1 else 12
    length = int.from_bytes(start[8:text_start], "little")
    require_within(path, f"the header of {name}", text_start + length, blob.size)
    if length > _MAX_HEADER_BYTES:
        raise over_limit(path, f"the size of the header of {name}", _MAX_HEADER_BYTES)
    text = blob.read(text_start, length).decode("utf-8" if version == 3 else "latin-1")
    try:
        fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text))
    except (SyntaxError, MemoryError) as error:  # The parser's stack overflows as a MemoryError.
        raise ValueError("it is not a Python literal") from error
    if type(fields["fortran_order"]) is not bool:
        raise ValueError("fortran_order is neither True nor False")
    return _Header(fields["descr"], fields["fortran_order"], checked_sizes(path, fields["shape"]), text_start + length)


@dataclass
class _Reader:
    """Reads the arrays of one file, and collects what has to be said about them."""

    path: Path
    max_memory: int
    unread: list[str] = field(default_factory=list)
    nameless: dict[DType, list[str]] = field(default_factory=dict)
    pickles: list[PickleUse] = field(default_factory=list)

    def array(self, blob: Blob, name: str) -> Any:
        with parsing(self.path, f"the header of {name}"):
            header = _read_header(blob, name)
            order, code = (header.descr[:1], header.descr[1:]) if isinstance(header.descr, str) else ("", "")
            dtype = BY_NUMPY_CODE.get(code) or _NAMELESS.get(code)
            if dtype is None or order not in ("<", ">", "|"):
                return self._value(blob, header, name)
        if code in _NAMELESS:
            self.nameless.setdefault(dtype, []).append(name)
        shape = header.shape
        strides = c_strides(shape[::-1])[::-1] if header.is_fortran else c_strides(shape)
        source = view(self._elements(blob, header, dtype.itemsize, name), dtype, shape, strides, 0, self.max_memory)
        return Tensor(dtype, shape, little_endian(source, dtype, order == ">"))

    def _elements(self, blob: Blob, header: _Header, itemsize: int, name: str) -> Blob:
        elements = slice_of(blob, header.size, math.prod(header.shape) * itemsize, name)
        if extra := blob.size - header.size - elements.size:
            self.unread.append(f"{extra:,} bytes after {name}")
        return elements

    def _value(self, blob: Blob, header: _Header, name: str) -> Any:
        """An array of objects, text, dates or records."""
        import numpy as np

        try:
            kind = np.lib.format.descr_to_dtype(header.descr)  # type: ignore[no-untyped-call, unused-ignore]
        except SyntaxError as error:
            raise ValueError("its descr is no type") from error
        if kind.hasobject:
            return self._objects(blob, header.size, name)
        elements = self._elements(blob, header, kind.itemsize, name)
        if kind.kind in "US" and 0 < elements.size <= _MAX_TEXT_BYTES:
            data, width = elements.read(), kind.itemsize
            encoding = "utf-8" if kind.kind == "S" else "utf-32-be" if kind.str[0] == ">" else "utf-32-le"
            texts = [
                data[at : at + width].decode(encoding, "replace").rstrip("\0") for at in range(0, len(data), width)
            ]
            return np.array(texts, object).reshape(header.shape, order="F" if header.is_fortran else "C").tolist()
        self.unread.append(f"{name} ({kind.name})")
        return f"<numpy array of {kind.name} {list(header.shape)}>"

    def _objects(self, blob: Blob, start: int, name: str) -> Any:
        from ckpttool.containers.torch.file import read_plain

        try:
            document = read_plain(slice_of(blob, start, blob.size - start, name), self.max_memory)
        except CheckpointError as error:
            if blob.crc is None or error.cause in ("file_changed", "io_error"):
                raise
            self.unread.append(f"{name} ({error.detail})")  # Its CRC tells damage from a pickle that we cannot read.
            return "<numpy array of objects>"
        self.pickles += filter(None, [document.pickle])
        return resolve(document.tree)

    def document(self, encoding: str, tree: Any, checksummed: Iterable[Blob] = ()) -> Document:
        notes = [Note("values_not_read", f"not read: {some(self.unread)}")] if self.unread else []
        for dtype, names in self.nameless.items():
            taken = "taken as bfloat16" if dtype is DType.BFLOAT16 else "kept as bits; they may be float8"
            notes.append(Note("dtype_assumed", f"numpy recorded no type for {some(names)}: the elements are {taken}"))
        use = None
        if self.pickles:
            named = tuple(dict.fromkeys(name for each in self.pickles for name in each.names))
            refused = tuple(dict.fromkeys(name for each in self.pickles for name in each.refused))
            use = PickleUse(self.path, named, refused, "it has object arrays, which need numpy's allow_pickle=True")
        return Document(self.path, encoding, tree, pickle=use, checksummed=tuple(checksummed), notes=tuple(notes))
