"""A lazy tensor, and the interface to where its values come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError, UnreadableError
from ckpttool.model.limits import MIB
from ckpttool.model.numbers import decode
from ckpttool.model.table import Form
from ckpttool.model.table import Layout as Layout

Role = Literal["model", "ema", "optimizer", "scheduler", "rng", "other"]
ROLES: tuple[Role, ...] = get_args(Role)
MODEL: tuple[Role, ...] = ("model",)

CHUNK_BYTES = MIB


class Source(ABC):
    """Where a tensor's elements come from. Picklable and hashable; equal sources are the same memory."""

    __slots__ = ()

    @abstractmethod
    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out` with whole elements from number `start` on, in C order, little-endian."""

    @abstractmethod
    def blobs(self) -> tuple[Blob, ...]:
        """The stored bytes that the elements are made from."""

    def first_blob(self) -> Blob | None:
        """The first of `blobs`, which may be found without making the others."""
        return next(iter(self.blobs()), None)

    def verbatim(self) -> tuple[Blob, int] | None:
        """The blob and offset at which the elements lie exactly as `read_into` gives them, if they do."""
        return None

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        """Taking the elements as a matrix: these columns of it, if they can be read without the others."""
        return None

    def decoded(self, tensor: Tensor) -> Source | None:
        """The float32 values that `tensor`, whose source this is, stands for. None unless it holds codes for them."""
        return None

    @property
    def scheme(self) -> str | None:
        """The quantization that the elements are stored in, such as "GPTQ 4-bit"."""
        return None

    @property
    def chunk_bytes(self) -> int:
        """How much is best asked for at once."""
        return CHUNK_BYTES

    @property
    def stored_bytes(self) -> int:
        return sum(blob.size for blob in self.blobs())


def _source_of(tensor: Tensor) -> Any:
    form = tensor.form
    return tensor.origin if form.table is None else form.table.source(tensor.origin, form.dtype)


def _where_of(tensor: Tensor) -> tuple[Any, ...]:
    return () if tensor.key is _NO_KEY else (*tensor.above, tensor.key)


_NO_KEY: Any = ...
_shared_form = lru_cache(maxsize=1024, typed=True)(Form)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Tensor:
    """A named array whose values stay in the file until they are read.

    A sparse tensor reads as its dense values and a quantized one as its integers or blocks. A `meta` tensor has no
    values, and an `opaque` one keeps them in a form that only its own class understands.
    """

    # A model can have hundreds of thousands, so each keeps only what tells it from its neighbours.
    __slots__ = ("above", "form", "key", "name", "origin", "role")

    role: Role
    name: str
    dtype: DType
    shape: tuple[int, ...]
    layout: Layout
    source: Source | None
    where: tuple[Any, ...]  # The keys that lead to it in `Checkpoint.state`.
    attributes: Mapping[str, Any] | None  # What the format adds, such as need_grad.

    if TYPE_CHECKING:
        form: ClassVar[Form]
        origin: ClassVar[Any]  # Its source, or its row where its form has a table.
        above: ClassVar[tuple[Any, ...]]  # All of `where` but the last key.
        key: ClassVar[Any]
    else:  # These fields are worked out from the slots.
        dtype, shape = property(attrgetter("form.dtype")), property(attrgetter("form.shape"))
        layout, attributes = property(attrgetter("form.layout")), property(attrgetter("form.attributes"))
        source, where = property(_source_of), property(_where_of)

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        source: Source | None,
        layout: Layout = "dense",
        role: Role = "other",
        name: str = "",
        where: tuple[Any, ...] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        _set_form(
            self, _shared_form(dtype, shape, layout) if attributes is None else Form(dtype, shape, layout, attributes)
        )
        _set_origin(self, source)
        _set_place(self, role, name, where[:-1], where[-1] if where else _NO_KEY)

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in ("dtype", "shape", "layout", "role", "name"))
        return f"Tensor({', '.join(fields)})"

    def __getstate__(self) -> tuple[Any, ...]:
        """Without its table, which has all the other tensors of its file."""
        return self.dtype, self.shape, self.source, self.layout, self.role, self.name, self.where, self.attributes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Tensor.__init__(self, *state)

    @property
    def numel(self) -> int:
        return self.form.numel

    @property
    def nbytes(self) -> int:
        """The size of the elements as read. A sparse or broadcast tensor takes less room in its file."""
        return self.form.nbytes

    @property
    def has_data(self) -> bool:
        return self.origin is not None

    @property
    def memory(self) -> Hashable | None:
        """Equal for tied tensors, which are one array under several names. None where there is nothing to share."""
        if self.origin is None or not self.form.numel:
            return None
        return self.source, self.dtype, self.shape

    @property
    def scheme(self) -> str | None:
        """The quantization that its values are stored in, such as "Q4_K"."""
        if self.form.table is not None:
            return None
        return (self.source.scheme if self.source else None) or (self.attributes or {}).get("scheme")

    @property
    def stored_as(self) -> str:
        """Its dtype, or its scheme where the dtype does not say that it is quantized."""
        dtype = self.form.dtype
        return (dtype.category != "quantized" and self.scheme) or dtype._value_

    def dequantized(self) -> Tensor:
        """A quantized tensor as the float32 values that it stands for. What cannot be decoded stays as it is."""
        values = self.source.decoded(self) if self.form.table is None and self.source else None
        if values is None:
            return self
        return Tensor(DType.FLOAT32, self.shape, values, "dense", self.role, self.name, self.where, self.attributes)

    def placed(self, role: Role, name: str, where: tuple[Any, ...]) -> Tensor:
        copy = unplaced(self.form, self.origin)
        _set_place(copy, role, name, where[:-1], where[-1] if where else _NO_KEY)
        return copy

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Elements `start` to `stop` in C order, little-endian. Checksums cover whole records and are not checked."""
        stop = self.numel if stop is None else stop
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside {self.name!r}, which has {self.numel}")
        if start % self.dtype.block or stop % self.dtype.block:
            raise IndexError(f"{self.name!r} is read in blocks of {self.dtype.block}, not from {start} to {stop}")
        out = bytearray((stop - start) // self.dtype.block * self.dtype.itemsize)
        self.read_into(start, memoryview(out))
        return bytes(out)

    def numpy(self) -> Any:
        """All its values as a new numpy array, with the file's checksums checked.

        bfloat16, the float8 types and complex32, which numpy lacks, are widened exactly to 32-bit floats.
        """
        import numpy as np

        if self.dtype.category == "bits":
            raise no_such_type(self, "numpy")
        octets = np.empty(self.nbytes if self.has_data else 0, np.uint8)
        read_whole(self, octets.data)
        verify_checksums([self])
        return decode(octets.data, self.dtype).reshape(self.shape)

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out`, a writable view of bytes, with the elements from number `start` on."""
        source = self.source
        if source is None:
            detail = f"{self.name} has no values that can be read (it is {self.layout})"
            raise UnreadableError(None, "no_data", detail, "Leave it out with --exclude")
        if len(out):
            source.read_into(start, out)


# The setters that a frozen class hides.
_set_above, _set_form, _set_key, _set_name, _set_origin, _set_role = (
    vars(Tensor)[slot].__set__ for slot in Tensor.__slots__
)


def _set_place(tensor: Tensor, role: Role, name: str, above: tuple[Any, ...], key: Any) -> None:
    _set_role(tensor, role)
    _set_name(tensor, name)
    _set_above(tensor, above)
    _set_key(tensor, key)


def unplaced(form: Form, origin: Source | int | None) -> Tensor:
    """A tensor with no role or name yet. `origin` is a row where the form has a table."""
    tensor = object.__new__(Tensor)
    _set_form(tensor, form)
    _set_origin(tensor, origin)
    _set_role(tensor, "other")
    _set_name(tensor, "")
    _set_above(tensor, ())
    _set_key(tensor, _NO_KEY)
    return tensor


def settled(tensor: Tensor, role: Role, name: str, above: tuple[Any, ...], key: Any) -> Tensor:
    """As `placed`, for a tensor in a tree that was just read. The first place is given to the tree's own record."""
    if tensor.key is not _NO_KEY or tensor.name:
        tensor = unplaced(tensor.form, tensor.origin)
    _set_role(tensor, role)
    _set_name(tensor, name)
    _set_above(tensor, above)
    _set_key(tensor, key)
    return tensor


def stored_bytes(tensor: Tensor) -> int:
    """Its share of its file. A sparse or broadcast tensor takes less room than its values."""
    if tensor.form.table is not None:
        return tensor.form.nbytes
    return 0 if tensor.source is None else min(tensor.nbytes, tensor.source.stored_bytes)


def no_such_type(tensor: Tensor, library: str) -> RefusedError:
    detail = f"{tensor.name} is {tensor.dtype}, which cannot be given to {library}"
    remedy = "Take its values with Tensor.dequantized()" if tensor.scheme else "Take its bytes with Tensor.read()"
    return RefusedError(None, "cannot_hold", detail, remedy)


def read_whole(tensor: Tensor, out: memoryview) -> None:
    itemsize = tensor.dtype.itemsize
    step = max(8 * CHUNK_BYTES, tensor.source.chunk_bytes if tensor.source else 0) // itemsize
    for start in range(0, max(tensor.numel, 1), step):
        tensor.read_into(start, out[start * itemsize : (start + step) * itemsize])


def verify_checksums(tensors: Iterable[Tensor]) -> None:
    records: dict[Blob, str] = {}
    for tensor in tensors:
        for blob in tensor.source.blobs() if tensor.source else ():
            records.setdefault(blob.enclosing()[0], tensor.name)
    for record, name in records.items():
        record.verify(name)


def forms_of(tensors: Iterable[Tensor]) -> set[Form]:
    """For a question about dtypes or shapes, which need not be put to each tensor."""
    return set(map(attrgetter("form"), tensors))


def files_of(tensors: Iterable[Tensor]) -> set[Path]:
    """The files that their values are read from."""
    listed = list(tensors)
    blobs = [file for form in forms_of(listed) if form.table for file in form.table.files]
    return {blob.path for blob in chain(blobs, blobs_outside_tables(listed))}


def blobs_outside_tables(tensors: Iterable[Tensor]) -> Iterator[Blob]:
    return (blob for t in tensors if t.form.table is None and t.source for blob in t.source.blobs())
