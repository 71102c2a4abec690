"""A pickle interpreter that builds data and nothing else.

It has no way to import or call what a file names: a name becomes a `Global`, and a call a `PickledObject`. The
standard unpickler cannot be made to do this job, since it allocates whatever a length or memo index declares and
reads large byte strings into memory.
"""

from __future__ import annotations

import codecs
import pickle
import re
import struct
from collections.abc import Callable, Mapping
from sys import intern
from typing import Any

from ckpttool.containers.document import parsing
from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt, require_within, truncated, unsupported
from ckpttool.model.limits import MAX_HEADER_BYTES, MAX_KEY_PARTS, MIB, over_limit, require_memory
from ckpttool.model.pickle_names import call_text, runs_code
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import Global, OrderedState, PickledObject
from ckpttool.storage.blobs import slice_of, stream

# Byte strings from this size on stay in the file, as blobs.
LAZY_BYTES = 1 << 16
# A rough cost in memory of one opcode's result, so that a small deflated pickle cannot fill the machine.
_BYTES_PER_OPCODE = 48
_OPCODES_BETWEEN_CHECKS = 1 << 16
_MOST_CALLS = 100
_INDEX = struct.Struct("<I").unpack

Builder = Callable[..., Any]
_Handler = Callable[["PickleMachine"], None]
_HANDLERS: dict[bytes, _Handler] = {}


def _on(opcode: bytes) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        _HANDLERS[opcode] = handler
        return handler

    return register


class PickleMachine:
    """Reads the pickles in a blob, one for each `load()`.

    `builders` are our own functions that stand in for well-known names. `on_record` sees each other object when it
    is made and again when it gets its state, to fill in its plain `value`.
    """

    def __init__(self, blob: Blob, max_memory: int) -> None:
        self.blob, self.path, self.max_memory = blob, blob.path, max_memory
        self.builders: Mapping[str, Builder] = {}
        self.on_record: Callable[[PickledObject], None] = lambda record: None
        # What a builder's result becomes when it is given a state.
        self.with_state: Callable[[Any, Any], Any] = lambda target, state: NotImplemented
        self.persistent: Callable[[Any], Any] = lambda key: PickledObject(Global("pickle", "persistent_id"), (key,))
        self.names: dict[str, Global] = {}
        self.calls: list[str] = []  # Of the names that are known to run code.
        self._runners: set[Global] = set()
        self.opcodes: set[bytes] = set()
        self.file = stream(blob)
        self._held = 0
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._unused = bytearray()  # By memo index: 1 where no opcode asks for the value again.

    def spare_the_memo(self) -> None:
        """Look ahead for the values that are used again, and keep no others: a pickler remembers eight a tensor.

        The search ignores where opcodes begin, so it finds too many and never too few.
        """
        self._unused = bytearray(256) + b"\1" * min(self.blob.size // 8, 1 << 23)
        data = b""
        for start in range(0, self.blob.size, MIB):
            data = data[-4:] + self.blob.read(start, MIB)
            for written in re.findall(b"(?s)%b(?=(...\0))" % pickle.LONG_BINGET, data):
                if (index := int.from_bytes(written, "little")) < len(self._unused):
                    self._unused[index] = 0

    def load(self) -> Any:
        self._stack, self._marks, self._memo = [], [], {}
        read, handlers, seen = self.file.read, _HANDLERS, self.opcodes.add
        memo, keeps_all = self._memo, not self._unused
        with parsing(self.path, "the pickle"):
            while True:
                for _ in range(_OPCODES_BETWEEN_CHECKS):
                    opcode = read(1)
                    # Half of a checkpoint's opcodes are these five. If the file ends in one, its handler says so.
                    if opcode == b"r" and keeps_all and len(index := read(4)) == 4:  # LONG_BINPUT
                        memo[_INDEX(index)[0]] = self._stack[-1]
                    elif opcode == b"q" and (index := read(1)):  # BINPUT
                        memo[index[0]] = self._stack[-1]
                    elif opcode == b"h" and (index := read(1)):  # BINGET
                        self._stack.append(memo[index[0]])
                    elif opcode == b"K" and (number := read(1)):  # BININT1
                        self._stack.append(number[0])
                    elif opcode == b"(":  # MARK
                        self._marks.append(self._stack)
                        self._stack = []
                    elif (handler := handlers.get(opcode)) is not None:
                        handler(self)
                    else:
                        return self._finish(opcode)
                    seen(opcode)
                self.hold(_OPCODES_BETWEEN_CHECKS * _BYTES_PER_OPCODE)

    def _finish(self, opcode: bytes) -> Any:
        if opcode == pickle.STOP:
            self._memo = {}
            return self._stack.pop()
        if not opcode:
            raise self._cut_short()
        if opcode in (pickle.NEXT_BUFFER, pickle.READONLY_BUFFER):
            raise unsupported(self.path, "the pickle's buffers were saved out of band, and are not in this file")
        raise corrupt(self.path, f"byte {self.file.tell() - 1:,} of the pickle is not an opcode")

    def _cut_short(self) -> Exception:
        return truncated(self.path, f"the pickle stops unfinished after {self.blob.size:,} bytes")

    def hold(self, size: int) -> None:
        """Account for memory that the result will keep."""
        self._held += size
        require_memory(self.path, "the pickle", self._held, self.max_memory)

    def _take(self, size: int) -> bytes:
        data = self.file.read(size)
        if len(data) < size:
            raise self._cut_short()
        return data

    def _unsigned(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _counted(self, size: int) -> bytes:
        if size > 255:
            require_within(self.path, "a value in the pickle", self.file.tell() + size, self.blob.size)
            self.hold(size)
        return self._take(size)

    def _line(self) -> bytes:
        line = self.file.readline(MAX_HEADER_BYTES)
        if len(line) == MAX_HEADER_BYTES:
            raise over_limit(self.path, "a line of the pickle", MAX_HEADER_BYTES)
        if not line.endswith(b"\n"):
            raise self._cut_short()
        self.hold(len(line))
        return line[:-1]

    def _push_bytes(self, size: int) -> None:
        if size < LAZY_BYTES or self.blob.sequential:
            self._stack.append(self._counted(size))
        else:
            self._stack.append(slice_of(self.blob, self.file.tell(), size, "a value in the pickle"))
            self.file.seek(size, 1)

    def _push_old_string(self, data: bytes) -> None:
        """Python 2 has one type for text and bytes. This decoding can be undone where bytes were meant."""
        self._stack.append(OldString(data.decode("utf-8", "surrogateescape")))

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _global(self, module: str, name: str) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is not text")
        found = Global(module, name)
        if str(found) not in self.names and runs_code(str(found)):
            self._runners.add(found)
        return self.names.setdefault(str(found), found)

    def call(self, callee: Any, args: Any) -> Any:
        """What stands for `callee(*args)`."""
        if not isinstance(args, tuple):
            raise TypeError("a call's arguments are not a tuple")
        builder = self.builders.get(f"{callee.module}.{callee.name}") if type(callee) is Global else None
        if builder is not None:
            result = builder(*args)
            if result is not NotImplemented:
                return result
        return self.record(PickledObject(callee, args))

    def record(self, record: PickledObject) -> PickledObject:
        if self._runners and type(record.callee) is Global and record.callee in self._runners:
            self.calls += [call_text(record)] if len(self.calls) < _MOST_CALLS else []
        self.on_record(record)
        return record

    def hashable(self, key: Any) -> Any:
        """Hashing a tuple visits all of it, so a deep or self-repeating one could crash or hang the process."""
        if type(key) is not str and isinstance(key, (tuple, frozenset)):
            pending, visited = [key], 0
            while pending:
                parts = pending.pop()
                visited += len(parts)
                if visited > MAX_KEY_PARTS:
                    raise over_limit(self.path, "the number of parts in one dict key", MAX_KEY_PARTS)
                pending += [part for part in parts if isinstance(part, (tuple, frozenset))]
        return key

    def _set_items(self, flat: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is PickledObject:
            target.items = {} if target.items is None else target.items
            target = target.items
        elif not isinstance(target, dict):
            raise TypeError("items are set on something that is not a dict")
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            # Checkpoints of one model share their names.
            target[intern(key) if type(key) is str and type(value) is Tensor else self.hashable(key)] = value

    def _extend(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is PickledObject:
            target.elements = [] if target.elements is None else target.elements
            target = target.elements
        elif not isinstance(target, list):
            raise TypeError("values are appended to something that is not a list")
        target.extend(values)

    @_on(pickle.PROTO)
    def _protocol(self) -> None:
        if (protocol := self._unsigned(1)) > 5:
            raise unsupported(self.path, f"pickle protocol {protocol} is newer than the 5 that can be read")

    @_on(pickle.FRAME)
    def _frame(self) -> None:
        size = self._unsigned(8)
        require_within(self.path, "a frame of the pickle", self.file.tell() + size, self.blob.size)

    @_on(pickle.POP)
    def _pop(self) -> None:
        if self._stack:
            self._stack.pop()
        else:
            self._since_mark()

    @_on(pickle.POP_MARK)
    def _pop_mark(self) -> None:
        self._since_mark()

    @_on(pickle.LONG_BINPUT)
    def _remember(self) -> None:
        index = self._unsigned(4)
        if index >= len(self._unused) or not self._unused[index]:
            self._memo[index] = self._stack[-1]

    @_on(pickle.MEMOIZE)
    def _remember_next(self) -> None:
        if self._unused and pickle.LONG_BINPUT in self.opcodes:  # The count would be short by those not kept.
            raise ValueError("it numbers its memo in two ways")
        self._memo[len(self._memo)] = self._stack[-1]

    @_on(pickle.INT)
    def _text_int(self) -> None:
        line = self._line()
        self._stack.append(line == b"01" if line in (b"00", b"01") else int(line))

    @_on(pickle.STRING)
    def _text_string(self) -> None:
        self._push_old_string(codecs.escape_decode(self._line()[1:-1])[0])  # type: ignore[arg-type, unused-ignore]

    @_on(pickle.TUPLE)
    def _tuple(self) -> None:
        items, self._stack = self._stack, self._marks.pop()
        self._stack.append(tuple(items))

    @_on(pickle.LIST)
    def _list(self) -> None:
        items = self._since_mark()
        self._stack.append(items)

    @_on(pickle.DICT)
    def _dict(self) -> None:
        flat = self._since_mark()
        self._stack.append({})
        self._set_items(flat)

    @_on(pickle.FROZENSET)
    def _frozenset(self) -> None:
        items = self._since_mark()
        self._stack.append(frozenset(map(self.hashable, items)))

    @_on(pickle.ADDITEMS)
    def _add_items(self) -> None:
        items = self._since_mark()
        if isinstance(self._stack[-1], set):
            self._stack[-1].update(map(self.hashable, items))
        else:
            self._extend(items)

    @_on(pickle.SETITEM)
    def _set_item(self) -> None:
        value, key = self._stack.pop(), self._stack.pop()
        self._set_items([key, value])

    @_on(pickle.STACK_GLOBAL)
    def _stack_global(self) -> None:
        name, module = self._stack.pop(), self._stack.pop()
        self._stack.append(self._global(module, name))

    @_on(pickle.REDUCE)
    def _reduce(self) -> None:
        args = self._stack.pop()
        self._stack[-1] = self.call(self._stack[-1], args)

    @_on(pickle.INST)
    def _instance(self) -> None:
        callee = self._global(self._line().decode(), self._line().decode())
        args = tuple(self._since_mark())
        self._stack.append(self.record(PickledObject(callee, args)))

    @_on(pickle.OBJ)
    def _object(self) -> None:
        callee, *args = self._since_mark()
        self._stack.append(self.record(PickledObject(callee, tuple(args))))

    @_on(pickle.NEWOBJ)
    def _new(self, kwargs: dict[Any, Any] | None = None) -> None:
        args = self._stack.pop()
        if not isinstance(args, tuple) or not isinstance(kwargs, (dict, type(None))):
            raise TypeError("an object's arguments are not a tuple and a dict")
        self._stack[-1] = self.record(PickledObject(self._stack[-1], args, "new", kwargs))

    @_on(pickle.NEWOBJ_EX)
    def _new_with_keywords(self) -> None:
        self._new(self._stack.pop())  # type: ignore[call-arg]

    @_on(pickle.BUILD)
    def _build(self) -> None:
        state, target = self._stack.pop(), self._stack[-1]
        if type(target) is PickledObject:
            target.state = state
            self.on_record(target)
        elif type(target) is OrderedState and isinstance(state, dict):
            target.attributes.update(state)
        elif (built := self.with_state(target, state)) is not NotImplemented:
            self._stack[-1] = built
            if built is not target:  # Later references are to the object with its state.
                self._memo.update({key: built for key, value in self._memo.items() if value is target})
        else:
            raise TypeError("state is given to something that is not an object")


class OldString(str):
    """A Python 2 `str`, which may be text or raw bytes."""

    __slots__ = ()

    def as_bytes(self) -> bytes:
        return self.encode("utf-8", "surrogateescape")


def _pushes(read: Callable[[PickleMachine], Any]) -> _Handler:
    return lambda machine: machine._stack.append(read(machine))


def _short_tuple(size: int) -> _Handler:
    def handler(machine: PickleMachine) -> None:
        stack = machine._stack
        if len(stack) < size:
            raise IndexError("the stack is too short")
        stack[-size:] = [tuple(stack[-size:])]

    return handler


def _text(width: int) -> _Handler:
    def handler(machine: PickleMachine) -> None:
        size = int.from_bytes(machine._take(width), "little")
        data = machine._take(size) if size < 256 else machine._counted(size)
        machine._stack.append(data.decode("utf-8", "surrogatepass"))

    return handler


def _long(width: int) -> _Handler:
    return _pushes(lambda m: int.from_bytes(m._counted(m._unsigned(width)), "little", signed=True))


def _extension(width: int) -> _Handler:
    return _pushes(lambda m: m._global("copyreg", f"extension_{m._unsigned(width)}"))


def _bytearray(machine: PickleMachine) -> None:
    machine._push_bytes(machine._unsigned(8))
    if isinstance(machine._stack[-1], bytes):
        machine._stack[-1] = bytearray(machine._stack[-1])


_HANDLERS.update({
    pickle.NONE: lambda m: m._stack.append(None),
    pickle.NEWTRUE: lambda m: m._stack.append(True),
    pickle.NEWFALSE: lambda m: m._stack.append(False),
    pickle.EMPTY_TUPLE: lambda m: m._stack.append(()),
    pickle.EMPTY_LIST: lambda m: m._stack.append([]),
    pickle.EMPTY_DICT: lambda m: m._stack.append({}),
    pickle.EMPTY_SET: lambda m: m._stack.append(set()),
    pickle.DUP: lambda m: m._stack.append(m._stack[-1]),
    pickle.BININT: lambda m: m._stack.append(int.from_bytes(m._take(4), "little", signed=True)),
    pickle.BININT1: lambda m: m._stack.append(m._take(1)[0]),
    pickle.BININT2: lambda m: m._stack.append(m._unsigned(2)),
    pickle.LONG: _pushes(lambda m: int(m._line().rstrip(b"L"))),
    pickle.LONG1: _long(1),
    pickle.LONG4: _long(4),
    pickle.FLOAT: _pushes(lambda m: float(m._line())),
    pickle.BINFLOAT: _pushes(lambda m: struct.unpack(">d", m._take(8))[0]),
    pickle.UNICODE: _pushes(lambda m: m._line().decode("raw-unicode-escape")),
    pickle.SHORT_BINUNICODE: _text(1),
    pickle.BINUNICODE: _text(4),
    pickle.BINUNICODE8: _text(8),
    pickle.SHORT_BINSTRING: lambda m: m._push_old_string(m._counted(m._unsigned(1))),
    pickle.BINSTRING: lambda m: m._push_old_string(m._counted(m._unsigned(4))),
    pickle.SHORT_BINBYTES: lambda m: m._push_bytes(m._unsigned(1)),
    pickle.BINBYTES: lambda m: m._push_bytes(m._unsigned(4)),
    pickle.BINBYTES8: lambda m: m._push_bytes(m._unsigned(8)),
    pickle.BYTEARRAY8: _bytearray,
    pickle.TUPLE1: _short_tuple(1),
    pickle.TUPLE2: _short_tuple(2),
    pickle.TUPLE3: _short_tuple(3),
    pickle.APPEND: lambda m: m._extend([m._stack.pop()]),
    pickle.APPENDS: lambda m: m._extend(m._since_mark()),
    pickle.SETITEMS: lambda m: m._set_items(m._since_mark()),
    pickle.PUT: lambda m: m._memo.__setitem__(int(m._line()), m._stack[-1]),
    pickle.BINPUT: lambda m: m._memo.__setitem__(m._take(1)[0], m._stack[-1]),
    pickle.GET: lambda m: m._stack.append(m._memo[int(m._line())]),
    pickle.BINGET: lambda m: m._stack.append(m._memo[m._take(1)[0]]),
    pickle.LONG_BINGET: lambda m: m._stack.append(m._memo[m._unsigned(4)]),
    pickle.GLOBAL: _pushes(lambda m: m._global(m._line().decode(), m._line().decode())),
    pickle.EXT1: _extension(1),
    pickle.EXT2: _extension(2),
    pickle.EXT4: _extension(4),
    pickle.PERSID: _pushes(lambda m: m.persistent(m._line().decode())),
    pickle.BINPERSID: _pushes(lambda m: m.persistent(m._stack.pop())),
})  # fmt: skip
