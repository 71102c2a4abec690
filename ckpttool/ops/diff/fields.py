"""Changes in what a checkpoint holds besides tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.limits import MAX_TENSORS
from ckpttool.model.plain_values import Flattener
from ckpttool.model.tensor import CHUNK_BYTES, Tensor
from ckpttool.model.tree import PickledObject
from ckpttool.ops.diff.records import FieldDiff, Section

_ABSENT: Any = object()
_CLASS = "<class>"  # Counts only where both sides have one, since `convert` turns objects into dicts.


class _State(Flattener):
    """A tree without its tensors, in which whatever has no plain form still shows when it changes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(MAX_TENSORS)
        self._digests: dict[int, str] = {}  # By id, as a tree can name one long value many times.
        tree = _without_tensors(self.plain(checkpoint.state))
        self.tree = {} if tree is _ABSENT else tree

    def stand_in(self, node: Any, above: tuple[int, ...]) -> Any:
        if isinstance(node, Tensor):
            return _ABSENT
        label = super().stand_in(node, above)
        if isinstance(node, PickledObject) and (node.args or node.kwargs or node.state is not None):
            parts = node.args, node.kwargs, node.state, node.items, node.elements
            return [label, *(self.plain(part, above) for part in parts if part is not None)]
        if isinstance(node, (int, bytes, bytearray, Blob)):
            if id(node) not in self._digests:
                self._digests[id(node)] = _digest(hex(node).encode() if isinstance(node, int) else node)
            return f"{label[:-1]}, sha256 {self._digests[id(node)]}>"
        return label

    def _object(self, record: PickledObject, above: tuple[int, ...]) -> Any:
        if record.state is not None and not record.attributes and record.state != {}:
            return self.stand_in(record, above)
        found = super()._object(record, above)
        if not isinstance(found, dict):
            return found
        rest = [self.plain(part, above) for part in (record.args, record.kwargs, record.elements) if part]
        return {**found, _CLASS: [record.class_name, *rest] if rest else record.class_name}


def _digest(data: bytes | bytearray | Blob) -> str:
    digest = hashlib.sha256()
    for start in range(0, data.size if isinstance(data, Blob) else len(data), CHUNK_BYTES):
        digest.update(data.read(start, CHUNK_BYTES) if isinstance(data, Blob) else data[start : start + CHUNK_BYTES])
    return digest.hexdigest()[:16]


def changed_fields(a: Checkpoint, b: Checkpoint, *, state: bool) -> tuple[list[FieldDiff], bool]:
    """The changes, and whether all could be looked at. `state` adds the rest of the tree, such as learning rates."""
    found = list(_changes("progress", "", _progress(a), _progress(b)))
    found += _changes("metrics", "", a.metrics, b.metrics)
    found += _changes("config", "", a.config or _ABSENT, b.config or _ABSENT)
    if not state:
        return found, True
    # The step, metrics and config were taken from the tree, so it would repeat them.
    known = {(each.key.rpartition(".")[2], repr(each.a), repr(each.b)) for each in found}
    first, second = _State(a), _State(b)
    rest = _changes("state", "", first.tree, second.tree)
    found += [each for each in rest if (each.key.rpartition(".")[2], repr(each.a), repr(each.b)) not in known]
    return found, not (first.cut_short or second.cut_short)


def same_layout(a: Checkpoint, b: Checkpoint) -> bool:
    """Whether their trees can be set side by side. A conversion keeps its source's tree, in another format."""
    return a.format == b.format or {tensor.where for tensor in a.tensors} == {tensor.where for tensor in b.tensors}


def is_saved(field: FieldDiff, a: Checkpoint, b: Checkpoint) -> bool:
    """False for a step or epoch that only the names give: a renamed copy is still the same checkpoint."""
    sides = ((a, field.a), (b, field.b))
    return field.section != "progress" or any(v is not None and field.key not in s.named_counters for s, v in sides)


def _progress(checkpoint: Checkpoint) -> dict[str, Any]:
    return {key: value for key, value in (("step", checkpoint.step), ("epoch", checkpoint.epoch)) if value is not None}


def _without_tensors(node: Any) -> Any:
    if not node or not isinstance(node, (dict, list)):
        return node
    items = node.items() if isinstance(node, dict) else enumerate(node)
    kept = {str(key): rest for key, value in items if (rest := _without_tensors(value)) is not _ABSENT}
    if isinstance(node, list) and len(kept) == len(node):
        return list(kept.values())
    return kept or _ABSENT


def _changes(section: Section, key: str, a: Any, b: Any) -> Iterator[FieldDiff]:
    if _ABSENT in (a, b) and any(isinstance(each, Mapping) and each.keys() == {_CLASS} for each in (a, b)):
        return  # An object of nothing but tensors.
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        for name in _keys(a, b):
            yield from _changes(
                section, f"{key}.{name}" if key else str(name), a.get(name, _ABSENT), b.get(name, _ABSENT)
            )
    elif _are_records(a) and _are_records(b):
        yield from _changes(section, key, dict(enumerate(a)), dict(enumerate(b)))
    elif not _equal(a, b):
        if a is _ABSENT:
            yield FieldDiff(section, key, "added", None, b)
        elif b is _ABSENT:
            yield FieldDiff(section, key, "removed", a, None)
        else:
            yield FieldDiff(section, key, "changed", a, b)


def _keys(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> list[Any]:
    return [key for key in {**a, **b} if key != _CLASS or (key in a and key in b)]


def _are_records(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(each, Mapping) for each in value)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return all(_equal(a.get(key, _ABSENT), b.get(key, _ABSENT)) for key in _keys(a, b))
    if isinstance(a, bool) != isinstance(b, bool):  # Python takes 1 for True.
        return False
    return bool(a == b or (a != a and b != b))  # NaN equals NaN.
