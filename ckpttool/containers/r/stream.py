"""R's serialization format, as inert nodes. Code is walked over to get past it, and nothing is evaluated.

The walk keeps its own stack: a saved module's environments can nest deeper than Python may recurse.
"""

from __future__ import annotations

import gc
import re
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.cursor import Budget, Cursor
from ckpttool.containers.document import parsing
from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt

MAGICS = (b"X\n\0\0\0\x02", b"X\n\0\0\0\x03")
LAZY_BYTES = 1 << 16  # Vectors and strings from this size on stay in the file, as blobs.

SYMBOL, PAIRLIST, CLOSURE, ENVIRONMENT, STRING, LOGICAL, INTEGER, DOUBLE = 1, 2, 3, 4, 9, 10, 13, 14
COMPLEX, STRINGS, LIST, BYTECODE, POINTER, RAW, ALTREP, NULL = 15, 16, 19, 21, 22, 24, 238, 254
ITEM_SIZES = {LOGICAL: 4, INTEGER: 4, DOUBLE: 8, COMPLEX: 16}
_CELLS = {PAIRLIST, CLOSURE, 5, 6, 17}  # Also promises, calls and dots.
_SEQUENCES = {STRINGS, LIST, 20}
_BUILTINS = {7, 8}
_NAMED_ENVIRONMENTS = {247, 248, 249}
_MARKERS = {241, 242, 250, 251, 252, 253}
_WEAK_REFERENCE, _S4, _REFERENCE = 23, 25, 255
_CODE_CELLS, _CODE_CELLS_WITH_ATTRIBUTES, _CODE_REFERENCE, _CODE_DEFINITION = {2, 6, 239, 240}, {239, 240}, 243, 244
_HAS_ATTRIBUTES, _HAS_TAG, _LATIN1, _UTF8 = 0x200, 0x400, 0x4000, 0x8000
_NATIVE_ENCODING = re.compile(r"cp(874|9(32|36|49|50)|125\d)|iso-?8859-([1-9]|1[013-6])|latin1|euc-(jp|kr)|gbk", re.I)
_BYTES_PER_NODE = 160
_INT = struct.Struct(">i").unpack


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One R value; NULL is None. By type, `parts` are:

    a sequence's elements; a cell's tag, head and tail; an environment's parent, frame and hash table; an ALTREP's
    description and state; a symbol's name; or the bytes of a string or of a vector, big-endian.
    """

    type: int
    parts: list[Any]
    attributes: list[Node | None] | None = None  # Holds the one pairlist, once that has been read.


_Task = tuple[Callable[[Any], None], Any]  # What to read next, and the list that it is added to.


def read(blob: Blob, budget: Budget) -> Node | None:
    """The one value in an uncompressed stream."""
    collecting = gc.isenabled()
    gc.disable()  # Nothing here becomes garbage, and looking for some among a million nodes doubles the time.
    try:
        with parsing(blob.path, "the R data"):
            return _Walk(blob, budget).run()
    finally:
        if collecting:
            gc.enable()


class _Walk:
    def __init__(self, blob: Blob, budget: Budget) -> None:
        self._cursor, self._budget = Cursor(blob, "the R data"), budget
        self._read = self._cursor.file.read
        self._references: list[Node] = []
        self._tasks: list[_Task] = []
        self._nowhere: deque[Any] = deque(maxlen=0)
        self._native = "utf-8"

    def run(self) -> Node | None:
        cursor = self._cursor
        magic = cursor.take(14)[:6]
        if magic not in MAGICS:
            raise ValueError("it does not start as R's binary format does")
        if magic == MAGICS[1] and _NATIVE_ENCODING.fullmatch(name := cursor.take(self._int()).decode("latin-1")):
            self._native = name
        root: list[Node | None] = []
        tasks = self._tasks
        tasks.append((self._item, root))
        while tasks:
            step, target = tasks.pop()
            step(target)
        if cursor.left:
            raise corrupt(cursor.path, f"{cursor.left:,} bytes follow the R data")
        return root[0]

    def _int(self) -> int:
        data = self._read(4)
        if len(data) < 4:
            self._cursor.require(4 - len(data))
        value: int = _INT(data)[0]
        return value

    def _length(self) -> int:
        length = self._int()
        return int.from_bytes(self._cursor.take(8), "big") if length == -1 else length

    def _expect(self, step: Callable[[Any], None], target: Any, count: int) -> None:
        """What is expected last is read first."""
        if not 0 <= count <= 4:
            self._cursor.require(4 * count)
        self._budget.hold(_BYTES_PER_NODE * count)
        self._tasks += [(step, target)] * count

    def _bytes(self, size: int) -> bytes | Blob:
        if size >= LAZY_BYTES:
            return self._cursor.leave(size)
        self._budget.hold(max(size, 0))
        return self._cursor.take(size)

    def _item(self, target: Any) -> None:
        flags = self._int()
        kind = flags & 0xFF
        if kind == NULL:
            target.append(None)
        elif kind == _REFERENCE:
            index = flags >> 8 or self._int()
            if not 0 < index <= len(self._references):
                raise ValueError(f"it refers to object {index}, which it has not given")
            target.append(self._references[index - 1])
        else:
            node = Node(kind, [])
            target.append(node)
            if kind in _CELLS:
                if not flags & _HAS_TAG:
                    node.parts.append(None)
                self._expect(self._item, node.parts, 3 - len(node.parts))
                if flags & _HAS_ATTRIBUTES:
                    self._expect_attributes(node)
            else:
                if flags & _HAS_ATTRIBUTES or kind in (ENVIRONMENT, ALTREP):
                    self._expect_attributes(node)
                self._contents(node, flags)

    def _expect_attributes(self, node: Node) -> None:
        node.attributes = []
        self._expect(self._item, node.attributes, 1)

    def _contents(self, node: Node, flags: int) -> None:
        kind, parts = node.type, node.parts
        if kind == STRING:
            parts.append(self._string(flags))
        elif kind in ITEM_SIZES:
            parts.append(self._bytes(self._length() * ITEM_SIZES[kind]))
        elif kind in _SEQUENCES:
            self._expect(self._item, parts, self._length())
        elif kind == RAW:
            parts.append(self._cursor.leave(self._length()))
        elif kind == ALTREP:
            self._expect(self._item, parts, 2)
        elif kind == BYTECODE:
            self._int()
            self._bytecode()
        elif kind in _BUILTINS:
            self._bytes(self._int())
        elif kind not in _MARKERS and kind != _S4:
            self._references.append(node)
            self._expect(self._item, parts, self._shared_parts(kind))

    def _shared_parts(self, kind: int) -> int:
        """How many items follow for a type that later items may refer to."""
        if kind == ENVIRONMENT:
            self._int()
            return 3
        if kind in _NAMED_ENVIRONMENTS:
            self._int()
            return self._int()
        count = {SYMBOL: 1, POINTER: 2, _WEAK_REFERENCE: 0}.get(kind)
        if count is None:
            raise ValueError(f"{kind}, before byte {self._cursor.file.tell():,}, is not one of R's types")
        return count

    def _string(self, flags: int) -> str | Blob | None:
        size = self._int()
        data = None if size == -1 else self._bytes(size)
        if not isinstance(data, bytes):
            return data
        try:
            return data.decode("utf-8" if flags & _UTF8 else "cp1252" if flags & _LATIN1 else self._native)
        except UnicodeDecodeError:
            return data.decode("latin-1")

    def _bytecode(self) -> None:
        self._tasks += [(self._constants, None), (self._item, self._nowhere)]

    def _constants(self, _: None) -> None:
        self._expect(self._constant, None, self._int())

    def _constant(self, _: None) -> None:
        kind = self._int()
        if kind == BYTECODE:
            self._bytecode()
        else:
            self._code(kind)

    def _code(self, kind: int | None) -> None:
        """A call among a function's compiled constants, which has an encoding of its own."""
        kind = self._int() if kind is None else kind
        if kind == _CODE_DEFINITION:
            self._int()
            kind = self._int()
        if kind == _CODE_REFERENCE:
            self._int()
        elif kind in _CODE_CELLS:
            self._expect(self._code, None, 2)
            self._expect(self._item, self._nowhere, 2 if kind in _CODE_CELLS_WITH_ATTRIBUTES else 1)
        else:
            self._expect(self._item, self._nowhere, 1)
