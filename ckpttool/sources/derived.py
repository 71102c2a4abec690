"""Work on many small tensors, element by element, kept as rows of a table and done for many rows at once."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.table import SMALL_ELEMENTS, Form, Table, row_numbers
from ckpttool.model.tensor import Source, Tensor, settled, unplaced
from ckpttool.storage.scratch import scratch


class Elementwise:
    """`make`, for calling on many tensors. Where they are small rows of tables, so is what it gives.

    `make` gives a lazy tensor of its arguments' shape, in the place of the first. Each of its elements may depend only
    on the arguments' dtypes and on their elements at that position.
    """

    def __init__(self, make: Callable[..., Tensor]) -> None:
        self._make = make
        self._forms: dict[tuple[Form, ...], tuple[Form, _Derived] | None] = {}

    def __call__(self, *tensors: Tensor) -> Tensor:
        inputs, first = tuple([tensor.form for tensor in tensors]), tensors[0]
        if inputs not in self._forms:
            self._forms[inputs] = self._form_for(tensors)
        if (found := self._forms[inputs]) is None:
            return self._make(*tensors)
        form, table = found
        return settled(unplaced(form, table.add(tensors)), first.role, first.name, first.above, first.key)

    def _form_for(self, tensors: Sequence[Tensor]) -> tuple[Form, _Derived] | None:
        tables = [tensor.form.table for tensor in tensors if tensor.form.table]
        if len(tables) < len(tensors) or not 0 < tensors[0].numel <= SMALL_ELEMENTS:
            return None
        like, table = self._make(*tensors), _Derived(self._make, [tensor.form for tensor in tensors], tables)
        return Form(like.dtype, like.shape, like.layout, like.attributes, table), table


class _Derived(Table):
    """A row's file, position and blob are those of its first input."""

    positions: array[int]

    def __init__(self, make: Callable[..., Tensor], forms: Sequence[Form], tables: Sequence[Table]) -> None:
        self._make, self._forms, self._tables = make, forms, tables
        self._inputs = [array("I") for _ in forms]  # For each input, its row in its own table.
        self.file, self.positions = tables[0].file, array("Q")
        self.has_checksums = any(table.is_checked for table in tables)
        self._is_used = bytearray()  # For each row of the first input's table.

    @property
    def files(self) -> tuple[Blob, ...]:
        return tuple(file for table in self._tables for file in table.files)

    def add(self, tensors: Sequence[Tensor]) -> int:
        for rows, tensor in zip(self._inputs, tensors, strict=True):
            rows.append(tensor.origin)
        table, row = self._tables[0], tensors[0].origin
        self._is_used += bytes(max(row + 1 - len(self._is_used), 0))
        self.has_repeats |= table.has_repeats or bool(self._is_used[row])
        self._is_used[row] = True
        self.positions.append(table.positions[row])
        return row_numbers(len(self.positions))[len(self.positions) - 1]

    def blob(self, row: int) -> Blob:
        return self._tables[0].blob(self._inputs[0][row])

    def source(self, row: int, dtype: DType) -> Source | None:
        inputs = (unplaced(form, rows[row]) for form, rows in zip(self._forms, self._inputs, strict=True))
        return self._make(*inputs).source

    def read_rows(self, rows: Sequence[int], out: memoryview) -> Sequence[int]:
        stored: list[_Stacked] = []
        self._stacked(rows, stored).read_into(0, out)
        if not self.has_checksums:
            return ()
        checked = [each for each in stored if each.was_read and each.table.is_checked]
        return [row for place, row in enumerate(rows) if all(each.rows[place] in each.sound for each in checked)]

    def _stacked(self, rows: Sequence[int], stored: list[_Stacked]) -> Tensor:
        """These rows as one flat, lazy tensor. What it reads from files is added to `stored`."""
        inputs = []
        for form, table, own_rows in zip(self._forms, self._tables, self._inputs, strict=True):
            wanted = [own_rows[row] for row in rows]
            if isinstance(table, _Derived):  # Still lazy, so that a cast of a mean rounds only once.
                inputs.append(table._stacked(wanted, stored))
            else:
                stored.append(_Stacked(form, table, wanted))
                inputs.append(Tensor(form.dtype, (len(rows) * form.numel,), stored[-1]))
        return self._make(*inputs)


class _Stacked(Source):
    """Stored rows of one form, one after another."""

    def __init__(self, form: Form, table: Table, rows: Sequence[int]) -> None:
        self.form, self.table, self.rows = form, table, rows
        self.was_read = False  # An input may give only its dtype, or have no weight in a mean.
        self.sound: set[int] = set()  # The rows that were seen to match their CRC.

    def blobs(self) -> tuple[Blob, ...]:
        return self.table.files

    def read_into(self, start: int, out: memoryview) -> None:
        size = self.form.nbytes
        first, skip = divmod(start * self.form.dtype.itemsize, size)
        rows = self.rows[first : first - (-(skip + len(out)) // size)]
        whole = scratch("stacked rows", len(rows) * size)
        self.sound.update(self.table.read_rows(rows, whole))
        out[:], self.was_read = whole[skip : skip + len(out)], True
