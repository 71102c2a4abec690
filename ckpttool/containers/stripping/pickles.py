"""Cutting values out of a pickle by its opcodes, so that every other object is spelt exactly as it was.

A pickle spells each string, class or shared object once, and refers to it afterwards by a number in its memo. Where
the one spelling lay in what is cut, it moves to the first reference that stays.
"""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpttool.containers.pickle.machine import PickleMachine
from ckpttool.containers.stripping.spliced import Spliced
from ckpttool.containers.stripping.trees import Where, are_same, without
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError
from ckpttool.model.stripped import cannot_strip
from ckpttool.storage.blobs import Slice, stream

_OPCODES = {each.code.encode("latin-1"): each for each in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4, pickletools.TAKEN_FROM_ARGUMENT4U: 4, pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}  # fmt: skip
_LONG = 4096  # A longer argument is no key, and is not read.
_PUTS, _GETS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}, {"GET", "BINGET", "LONG_BINGET"}
_FILLERS = {"SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "BUILD"}
_IRREGULAR = {"POP", "POP_MARK", "DUP"}  # After these, a value is no longer one stretch of opcodes.


class _Opcode(NamedTuple):
    name: str
    offset: int
    memo: int | None  # The number that it stores or refers to.


@dataclass(slots=True, eq=False)
class _Value:
    """The stretch of opcodes that spells one value."""

    start: int
    end: int
    plain: Any = None  # Of a string or a number.
    memo: int | None = None
    refers_to: _Value | None = None
    elements: list[_Value] | None = None
    entries: list[tuple[_Value, _Value]] | None = None

    @property
    def spelling(self) -> _Value:
        return self.refers_to or self


class Cut(NamedTuple):
    blob: Blob
    persistent_ids: list[Any]  # The outside objects, such as torch's storages, that it still refers to.
    original_size: int  # Up to its STOP.


def cut(source: Blob, places: Sequence[Where], max_memory: int) -> Cut:
    """The pickle at the start of `source` without these values. It is read back, and compared with the original."""
    try:
        layout = _Layout(source)
        blob = _Writer(source, layout, places).write()
        persistent_ids: list[Any] = []
        expected = without(_load(source, max_memory, []), places)
        is_faithful = are_same(expected, _load(blob, max_memory, persistent_ids))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _irregular(source, str(error) or type(error).__name__) from error
    if not is_faithful:
        raise _irregular(source, "other objects would change")
    return Cut(blob, persistent_ids, layout.size)


def _irregular(source: Blob, why: str) -> CheckpointError:
    detail = f"the optimizer cannot be cut out of the pickle of {source.path.name} ({why})"
    return cannot_strip(source.path, "irregular_pickle", detail)


def _load(blob: Blob, max_memory: int, persistent_ids: list[Any]) -> Any:
    machine = PickleMachine(blob, max_memory)
    as_record = machine.persistent

    def noting(identifier: Any) -> Any:
        persistent_ids.append(identifier)
        return as_record(identifier)

    machine.persistent = noting
    return machine.load()


def _read_opcodes(source: Blob) -> Iterator[tuple[pickletools.OpcodeInfo, int, Any]]:
    """As `pickletools.genops`, which would read a whole array into memory."""
    file = stream(source)
    while True:
        offset, opcode, argument = file.tell(), _OPCODES[file.read(1)], None
        if opcode.arg is not None:
            width = _LENGTH_BYTES.get(opcode.arg.n, 0)
            length = int.from_bytes(file.read(width), "little")
            file.seek(length if length > _LONG else -width, 1)
            argument = None if length > _LONG else opcode.arg.reader(file)
        yield opcode, offset, argument
        if opcode.name == "STOP":
            return


class _Layout:
    """Which opcodes spell which value."""

    def __init__(self, source: Blob) -> None:
        self.opcodes: list[_Opcode] = []
        self.memo: dict[int, _Value] = {}
        self._stack: list[_Value] = []
        self._marks: list[tuple[int, int]] = []  # The opcode, and the height of the stack.
        for opcode, offset, argument in _read_opcodes(source):
            if opcode.name == "MEMOIZE":
                argument = len(self.memo)
            self._follow(opcode, len(self.opcodes), argument)
            is_memo = opcode.name in _PUTS or opcode.name in _GETS
            self.opcodes.append(_Opcode(opcode.name, offset, argument if is_memo else None))
        self.size = self.opcodes[-1].offset + 1
        (self.root,) = self._stack

    def _follow(self, opcode: pickletools.OpcodeInfo, index: int, argument: Any) -> None:
        name = opcode.name
        if name in _IRREGULAR:
            raise ValueError("it holds an object that is built from itself")
        if name == "MARK":
            self._marks.append((index, len(self._stack)))
        elif name in _GETS:
            self._stack.append(_Value(index, index + 1, refers_to=self.memo[argument]))
        elif name in _PUTS:
            value = self._stack[-1]
            if argument in self.memo or value.memo is not None:
                raise ValueError("it uses its memo in an unusual way")
            value.memo, value.end, self.memo[argument] = argument, index + 1, value
        elif name in _FILLERS:
            self._fill(name, self._take(opcode, index)[1], index)
        elif name not in ("PROTO", "FRAME", "STOP"):
            start, taken = self._take(opcode, index)
            elements = taken if name.startswith("TUPLE") else None
            self._stack.append(_Value(start, index + 1, argument, elements=elements))

    def _take(self, opcode: pickletools.OpcodeInfo, index: int) -> tuple[int, list[_Value]]:
        """Where the opcode's operands start, and those operands, without the container that it fills."""
        if pickletools.markobject in opcode.stack_before:
            start, height = self._marks.pop()
        else:
            height = len(self._stack) - len(opcode.stack_before) + (opcode.name in _FILLERS)
            start = self._stack[height].start if height < len(self._stack) else index
        taken = self._stack[height:]
        del self._stack[height:]
        return start, taken

    def _fill(self, name: str, taken: list[_Value], index: int) -> None:
        container = self._stack[-1]
        if container.refers_to is not None:
            raise ValueError("it changes an object after spelling it")
        container.end = index + 1
        if name.startswith("SETITEM"):
            container.entries = container.entries or []
            container.entries += zip(taken[::2], taken[1::2], strict=True)
        elif name.startswith("APPEND"):
            container.elements = container.elements or []
            container.elements += taken

    def cut_for(self, place: Where) -> tuple[int, int, bytes]:
        """The opcodes to leave out, and what stands in their place."""
        holder = self.root
        for key in place[:-1]:
            holder = _under(holder, key)[1].spelling
        name, value = _under(holder, place[-1])
        if name is None:
            return value.start, value.end, pickle.NONE
        after = next(i for i in range(value.end, len(self.opcodes)) if self.opcodes[i].name != "FRAME")
        return name.start, after + (self.opcodes[after].name == "SETITEM"), b""


def _under(holder: _Value, key: Any) -> tuple[_Value | None, _Value]:
    if holder.entries is None:
        return None, (holder.elements or [])[key]
    (found,) = (entry for entry in holder.entries if entry[0].spelling.plain == key)
    return found


class _Writer:
    def __init__(self, source: Blob, layout: _Layout, places: Sequence[Where]) -> None:
        self._source, self._layout = source, layout
        self._cuts = {start: (end, filler) for start, end, filler in map(layout.cut_for, places)}
        self._starting_at: dict[int, list[_Value]] = {}
        for value in sorted(layout.memo.values(), key=lambda each: -each.end):  # The outermost first.
            self._starting_at.setdefault(value.start, []).append(value)
        self._stored: set[int | None] = set()
        self._out = Spliced(source.path)
        self._copying = range(0)  # Bytes of the source that are due to be added.

    def write(self) -> Blob:
        self._spell(0, len(self._layout.opcodes) - 1, self._cuts)
        self._add(pickle.STOP)
        return self._out

    def _spell(self, index: int, end: int, cuts: Mapping[int, tuple[int, bytes]]) -> None:
        while index < end:
            values = self._starting_at.get(index, ())
            if index in cuts:
                index, filler = cuts[index]
                self._add(filler)
            elif moved := next((each for each in values if each.memo in self._stored and each.end <= end), None):
                self._add(_memo_opcode(pickle.BINGET, pickle.LONG_BINGET, moved.memo))
                index = moved.end
            else:
                self._spell_opcode(index)
                index += 1

    def _spell_opcode(self, index: int) -> None:
        name, offset, memo = self._layout.opcodes[index]
        if name in _PUTS:
            self._stored.add(memo)
        if name == "MEMOIZE":  # It counts those before it, and some of them have gone.
            self._add(_memo_opcode(pickle.BINPUT, pickle.LONG_BINPUT, memo))
        elif memo is not None and memo not in self._stored:
            self._spell(self._layout.memo[memo].start, self._layout.memo[memo].end, {})
        elif name != "FRAME":  # Frames are optional, and their lengths would be wrong.
            if self._copying.stop != offset:
                self._add(b"")
            start = self._copying.start if self._copying else offset
            self._copying = range(start, self._layout.opcodes[index + 1].offset)

    def _add(self, data: bytes) -> None:
        copied = Slice(self._source.path, len(self._copying), self._source, self._copying.start)
        self._out.append(copied if copied.size > _LONG else copied.read())
        self._out.append(data)
        self._copying = range(0)


def _memo_opcode(short: bytes, long: bytes, number: int | None) -> bytes:
    assert number is not None
    return short + bytes([number]) if number < 256 else long + number.to_bytes(4, "little")
