"""A `ModelProto`: the tensors in its graphs, and the nodes that say how they are quantized."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpttool.containers.cursor import Budget
from ckpttool.containers.document import parsing
from ckpttool.containers.onnx.tensors import Message, TensorReader, entries, integer, name_of, parse, text
from ckpttool.containers.protobuf import signed
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import CheckpointError, not_a_checkpoint, truncated
from ckpttool.model.limits import MAX_NESTING, over_limit
from ckpttool.model.tensor import Tensor

# The numbers of the fields, by message.
_IR_VERSION, _PRODUCER, _PRODUCER_VERSION, _GRAPH, _OPSETS, _PROPERTIES, _FUNCTIONS = 1, 2, 3, 7, 8, 14, 25
_NODES, _INITIALIZERS, _SPARSE_INITIALIZERS, _FUNCTION_NODES = 1, 5, 15, 7
_INPUTS, _OUTPUTS, _OPERATOR, _ATTRIBUTES, _DOMAIN = 1, 2, 4, 5, 7
_INTEGER, _TENSOR, _SUBGRAPH, _FLOATS, _SUBGRAPHS, _SPARSE_TENSOR = 3, 5, 6, 7, 11, 22
_FIRST_WITH_OPSETS = 3
_BYTES_PER_TENSOR = 500
Scope = ChainMap[str, int]  # From a value's name to its place in `Model.values`.


class Stored(NamedTuple):
    name: str
    value: Any  # A tensor, or a list of strings.
    is_constant: bool  # Of a Constant node, and no initializer.


class Use(NamedTuple):
    """A node that takes stored tensors."""

    operator: str
    inputs: tuple[int | None, ...]  # Places in `Model.values`. None for an input that is computed.
    given: int  # How many inputs it has, without the optional ones left out at the end.
    settings: dict[str, int]


@dataclass
class Model:
    file: Blob
    reader: TensorReader
    operators: Collection[str]  # Those whose uses are wanted.
    values: list[Stored] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    errors: list[CheckpointError] = field(default_factory=list)  # Of external data files, one for each.
    domains: set[str] = field(default_factory=set)
    properties: dict[str, str] = field(default_factory=dict)
    about: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Blob, max_memory: int, operators: Collection[str]) -> Model:
        model = cls(file, TensorReader(file.path, Budget(file.path, max_memory)), operators)
        with parsing(file.path, "the ONNX model"):
            model._read_top(model._parse(file))
        return model

    def _parse(self, message: Any) -> Message:
        return parse(message, self.reader.budget)

    def _read_top(self, top: Message) -> None:
        path = self.file.path
        # A cut between two fields still parses. The opsets follow the graph.
        if not top[_GRAPH] or (not top[_OPSETS] and integer(top, _IR_VERSION) >= _FIRST_WITH_OPSETS):
            if not top[_GRAPH] and path.suffix != ".onnx":
                raise not_a_checkpoint(path, "it is a protobuf message with no ONNX graph in it")
            raise truncated(path, f"it ends before its {'list of opsets' if top[_GRAPH] else 'graph'}")
        opsets = {text(each, 1) or "ai.onnx": integer(each, 2) for each in map(self._parse, top[_OPSETS])}
        self.about = {
            "ir_version": str(integer(top, _IR_VERSION)),
            "producer": f"{text(top, _PRODUCER)} {text(top, _PRODUCER_VERSION)}".strip(),
            "opsets": ", ".join(f"{domain} {version}" for domain, version in opsets.items()),
        }
        self.properties = entries(top[_PROPERTIES], self.reader.budget)
        for graph in top[_GRAPH]:
            self._graph(graph, ChainMap())
        for function in map(self._parse, top[_FUNCTIONS]):
            scope: Scope = ChainMap()
            for node in function[_FUNCTION_NODES]:
                self._node(self._parse(node), scope)

    def _graph(self, span: Any, outer: Scope) -> None:
        if len(outer.maps) > MAX_NESTING:
            raise over_limit(self.file.path, "the nesting of graphs", MAX_NESTING)
        graph, scope = self._parse(span), outer.new_child()
        for tensor in map(self._parse, graph[_INITIALIZERS]):
            self._add_tensor(tensor, name_of(tensor), scope, is_constant=False)
        for sparse in map(self._parse, graph[_SPARSE_INITIALIZERS]):
            self._add_sparse(sparse, None, scope)
        for node in graph[_NODES]:
            self._node(self._parse(node), scope)

    def _node(self, node: Message, scope: Scope) -> None:
        operator, attributes = text(node, _OPERATOR), list(map(self._parse, node[_ATTRIBUTES]))
        self.domains.add(text(node, _DOMAIN))
        for attribute in attributes:
            if operator == "Constant":
                self._constant(attribute, text(node, _OUTPUTS), scope)
            for graph in (*attribute[_SUBGRAPH], *attribute[_SUBGRAPHS]):
                self._graph(graph, scope)
        if operator in self.operators or operator == "Identity":
            names = [each.read().decode("utf-8", "replace") for each in node[_INPUTS]]
            if operator != "Identity":
                given = max((at + 1 for at, name in enumerate(names) if name), default=0)
                settings = {text(each, 1): signed(integer(each, _INTEGER)) for each in attributes}
                self.uses.append(Use(operator, tuple(map(scope.get, names)), given, settings))
            elif names and names[0] in scope:  # torch's exporter keeps equal tensors once, and passes them on so.
                scope[text(node, _OUTPUTS)] = scope[names[0]]

    def _constant(self, attribute: Message, name: str, scope: Scope) -> None:
        if attribute[_TENSOR]:
            self._add_tensor(self._parse(attribute[_TENSOR][-1]), name, scope, is_constant=True)
        elif attribute[_FLOATS]:
            self._add(Stored(name, self.reader.floats(attribute[_FLOATS]), True), scope)
        elif attribute[_SPARSE_TENSOR]:
            self._add_sparse(self._parse(attribute[_SPARSE_TENSOR][-1]), name, scope)

    def _add_tensor(self, tensor: Message, name: str, scope: Scope, *, is_constant: bool) -> None:
        try:
            self._add(Stored(name, self.reader.read(tensor, name), is_constant), scope)
        except CheckpointError as error:
            if error.path == self.file.path:
                raise
            if all(known.path != error.path for known in self.errors[-10:]):
                self.errors.append(error)

    def _add_sparse(self, sparse: Message, name: str | None, scope: Scope) -> None:
        """It is listed, with the type of its values, but not read."""
        values = self._parse(sparse[1][-1])
        name = name or name_of(values)
        dtype = getattr(self.reader.read(values, name), "dtype", DType.BITS8)
        self._add(Stored(name, Tensor(dtype, self.reader.shape(sparse[3]), None, "opaque"), False), scope)

    def _add(self, stored: Stored, scope: Scope) -> None:
        self.reader.budget.hold(_BYTES_PER_TENSOR + len(stored.name))
        scope[stored.name] = len(self.values)
        self.values.append(stored)
