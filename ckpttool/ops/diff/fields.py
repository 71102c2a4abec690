"""Changes in what a checkpoint holds besides tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.adapters.plain import to_plain
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.ops.diff.records import FieldDiff, Section

_ABSENT: Any = object()


def changed_fields(a: Checkpoint, b: Checkpoint, *, state: bool) -> list[FieldDiff]:
    """`state` adds the rest of the saved tree, such as learning rates and a scheduler's position."""
    found = list(_changes("progress", "", _progress(a), _progress(b)))
    found += _changes("metrics", "", a.metrics, b.metrics)
    found += _changes("config", "", a.config or _ABSENT, b.config or _ABSENT)
    if state:
        # The step, metrics and config were taken from the tree, so it would repeat them.
        known = {(each.key.rpartition(".")[2], repr(each.a), repr(each.b)) for each in found}
        trees = (_without_tensors(to_plain(side.state)) for side in (a, b))
        rest = _changes("state", "", *({} if tree is _ABSENT else tree for tree in trees))
        found += [each for each in rest if (each.key.rpartition(".")[2], repr(each.a), repr(each.b)) not in known]
    return found


def is_saved(field: FieldDiff, a: Checkpoint, b: Checkpoint) -> bool:
    """False for a step or epoch that only the names give: a renamed copy is still the same checkpoint."""
    sides = ((a, field.a), (b, field.b))
    return field.section != "progress" or any(v is not None and field.key not in s.named_counters for s, v in sides)


def _progress(checkpoint: Checkpoint) -> dict[str, Any]:
    return {key: value for key, value in (("step", checkpoint.step), ("epoch", checkpoint.epoch)) if value is not None}


def _without_tensors(node: Any) -> Any:
    if isinstance(node, str) and node.startswith("<tensor "):
        return _ABSENT
    if not node or not isinstance(node, (dict, list)):
        return node
    items = node.items() if isinstance(node, dict) else enumerate(node)
    kept = {str(key): rest for key, value in items if (rest := _without_tensors(value)) is not _ABSENT}
    if isinstance(node, list) and len(kept) == len(node):
        return list(kept.values())
    return kept or _ABSENT


def _changes(section: Section, key: str, a: Any, b: Any) -> Iterator[FieldDiff]:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        for name in {**a, **b}:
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


def _are_records(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(each, Mapping) for each in value)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return bool(a == b or (a != a and b != b))  # NaN equals NaN.
