"""Burn's `.bin` records. Bincode stores neither names nor structure, so tensors are found by their own form.

An id that no tensor follows is an error, and so is a stretch that is longer than options, enums and counters take.
"""

from __future__ import annotations

import math
import re
from typing import Any

from ckpttool.containers.burn.tensors import DTYPES, METADATA_FIELDS, minor_version, rust_dtype, stored_tensor, with_id
from ckpttool.containers.cursor import Budget, Cursor
from ckpttool.containers.document import Document, parsing
from ckpttool.model.blob import Blob
from ckpttool.model.errors import DamagedError, UnreadableError, corrupt, truncated, unsupported
from ckpttool.model.limits import MIB, over_limit
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous
from ckpttool.storage.blobs import MemoryBlob

_ID = re.compile(rb"\x0d[0-9a-v]{13}|\x0a[0-9a-v]{10}|\x24[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_CUT_ID = re.compile(rb"(\x0d[0-9a-v]{0,12}|\x24[0-9a-f-]{0,35})\Z")
_SHORT_VARINT = re.compile(rb"\xfb..|.", re.DOTALL)
_VARINT_SIZES = {251: 2, 252: 4, 253: 8}
_LONGEST_GAP = 512
_LONGEST_ID = 37
_LONGEST_COUNTERS = 16
_HIGHEST_RANK = 8
_BYTES_PER_TENSOR = 600


def read(blob: Blob, budget: Budget) -> Document:
    """A model's item is its tensors by id. An optimizer's is as in the named encodings, with numbers for fields."""
    with parsing(blob.path, "the bincode data"):
        reader = _Reader(blob, budget)
        return Document(blob.path, "bincode", reader.item(), reader.metadata)


def _dtype_names(minor: int) -> list[str]:
    """Bincode stores an enum's position, which moved as Burn added types."""
    absent = {"Flex32", "U16"} if minor < 16 else {"Flex32"} if minor < 17 else set()
    return [*(name for name in DTYPES if name not in absent), "QFloat"]


class _Reader:
    def __init__(self, blob: Blob, budget: Budget) -> None:
        self._cursor, self._budget, self._path = Cursor(blob, "the bincode data"), budget, blob.path
        self._file = self._cursor.file
        self.metadata = {field: self._cursor.take(min(self._varint(), MIB)).decode() for field in METADATA_FIELDS}
        self._minor = minor_version(self.metadata["version"])
        self._float = rust_dtype(blob.path, self.metadata["float"])
        self._decoded, self._has_tensors = 0, False

    def item(self) -> dict[str, Any]:
        start = self._file.tell()
        entries = self._optimizer_entries()
        if entries is None:
            self._file.seek(start)
        return self._parameters() if entries is None else self._optimizer(entries)

    def _varint(self) -> int:
        first = self._cursor.take(1)[0]
        if first > 253:
            raise ValueError(f"byte {self._file.tell() - 1:,} does not start a number")
        return first if first < 251 else int.from_bytes(self._cursor.take(_VARINT_SIZES[first]), "little")

    def _window(self) -> bytes:
        return self._cursor.blob.read(self._file.tell(), _LONGEST_GAP + _LONGEST_ID)

    def _optimizer_entries(self) -> int | None:
        """An optimizer's item starts with a count, an id and a zero, where a parameter would have its length."""
        first = self._window()[:1]
        if not first or first[0] > 252 or self._cursor.left < _LONGEST_ID // 3:
            return None
        count, window = self._varint(), self._window()
        match = _ID.match(window)
        return count if match and window[match.end() : match.end() + 1] == b"\0" else None

    def _parameters(self) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        while (found := self._next()) is not None:
            self._has_tensors = True
            if isinstance(found, Tensor):
                tensors[f"tensor{len(tensors)}"] = found
            else:  # A parameter that two modules share is stored twice.
                tensors[f"{found}#{len(tensors)}" if found in tensors else found] = with_id(self._own(found), found)
        return tensors

    def _own(self, identifier: str) -> Tensor:
        try:
            return self._tensor()
        except ValueError as error:
            if self._minor >= 14:
                raise
            detail = f"the parameter {identifier} is not of floats: before Burn 0.14 no other kind can be told"
            raise unsupported(self._path, detail) from error

    def _optimizer(self, count: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        found, sizes = self._next(), []
        while isinstance(found, str):
            identifier, version, variant = found, self._varint(), self._varint()
            state: list[Tensor] = []
            # The variants are the ranks, which count from 1 in early versions and from 0 in later ones.
            while isinstance(found := self._next((variant, variant + 1)), Tensor):
                state.append(found)
            entries[identifier] = {f"V{version + 1}": {f"Rank{len(state[0].shape) if state else variant}": state}}
            sizes.append(len(state))
        if len(entries) < count or sizes[-1] < sizes[0]:
            raise truncated(self._path, f"it lacks some of the state of the {count:,} parameters that it declares")
        if len(entries) > count or len(set(sizes)) > 1:
            raise corrupt(self._path, "its parameters' states are not all of one form")
        return entries

    def _next(self, ranks: tuple[int, ...] = ()) -> str | Tensor | None:
        """The next id or bare tensor, or None at the end. `ranks` are those that an optimizer's tensor may have."""
        start, window = self._file.tell(), self._window()
        match = _ID.search(window)
        for skipped in range(match.start() if match else min(len(window), _LONGEST_GAP)):
            self._file.seek(start + skipped)
            tensor = self._tensor_or_none(ranks)
            if tensor is not None and (match is None or self._file.tell() <= start + match.start()):
                return tensor
        if match:
            self._file.seek(start + match.end())
            return match[0][1:].decode()
        if len(window) > _LONGEST_GAP and not ranks:
            raise unsupported(self._path, f"what starts at byte {start:,} is no tensor, and bincode does not say more")
        if (self._has_tensors and _CUT_ID.search(window)) or (ranks and len(window) > _LONGEST_COUNTERS):
            raise truncated(self._path, "it ends in the middle of a parameter")
        return None

    def _tensor_or_none(self, ranks: tuple[int, ...]) -> Tensor | None:
        try:
            tensor = self._tensor()
        except (ValueError, DamagedError):
            return None
        except UnreadableError as error:
            if error.cause != "unsupported":
                raise
            return None
        return tensor if tensor.shape and tensor.numel and (not ranks or len(tensor.shape) in ranks) else None

    def _tensor(self) -> Tensor:
        count = self._varint()
        if self._minor >= 14:
            data, shape = self._cursor.leave(count), self._shape()
            tensor = stored_tensor(data, shape, self._dtype())
        else:
            size = self._float.itemsize
            data = self._halves(count) if size == 2 else self._cursor.leave(count * size)
            if math.prod(shape := self._shape()) != count:
                raise ValueError(f"a tensor of shape {list(shape)} has {count:,} values")
            tensor = Tensor(self._float, shape, Contiguous(data, 0, size))
        self._budget.hold(_BYTES_PER_TENSOR + (data.size if isinstance(data, MemoryBlob) else 0))
        return tensor

    def _shape(self) -> tuple[int, ...]:
        if (rank := self._varint()) > _HIGHEST_RANK:
            raise ValueError(f"a tensor has {rank} dimensions")
        return tuple(self._varint() for _ in range(rank))

    def _dtype(self) -> Any:
        name = dict(enumerate(_dtype_names(self._minor))).get(index := self._varint(), f"number {index}")
        if name == "QFloat":
            raise unsupported(self._path, "it holds quantized tensors, whose end bincode does not mark")
        return {name: "U32" if self._varint() == 2 else "U8"} if name == "Bool" and self._minor >= 21 else name

    def _halves(self, count: int) -> Blob:
        """Before 0.14, each half-precision value is its bits as a varint."""
        self._cursor.require(count)
        self._decoded += count
        if self._decoded > 8 * self._cursor.blob.size + 8 * MIB:  # Each false start decodes bytes again.
            raise over_limit(self._path, "the search for tensors", 8 * self._cursor.blob.size + 8 * MIB)
        data = bytearray()
        while wanted := min(count - len(data) // 2, 1 << 16):
            start = self._file.tell()
            numbers = _SHORT_VARINT.findall(self._file.read(3 * wanted))[:wanted]
            self._file.seek(start + sum(map(len, numbers)))
            if len(numbers) < wanted or b"\xfb" in numbers:
                raise truncated(self._path, "it ends in the middle of a tensor")
            if max(numbers) >= b"\xfc":
                raise ValueError("a half-precision value has more than 16 bits")
            data += b"".join([number[1:] or number + b"\0" for number in numbers])
        return MemoryBlob(self._path, data)
