"""The config and the metrics that a loop gives, as plain data."""

from __future__ import annotations

import dataclasses
import enum
import json
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.model.errors import usage
from ckpttool.training.snapshot import Snapshot

_MAX_DEPTH = 40


def plain_config(config: Any) -> dict[str, Any]:
    """As it will read back from JSON."""
    fields = {} if config is None else _fields_of(config)
    if fields is None:
        remedy = "Give a dict, a dataclass, a Namespace or an object with to_dict()"
        raise usage(f"the config is a {type(config).__name__}", remedy)
    return dict(json.loads(json.dumps(_plain(fields, 0))))


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if callable(value) and not dataclasses.is_dataclass(type(value)):
        return None
    for method in ("to_dict", "model_dump", "_asdict"):
        if callable(getattr(value, method, None)):
            return dict(getattr(value, method)())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None)


def _plain(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise usage("the config is nested without end", "Give only its settings")
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth + 1)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if callable(getattr(value, "tolist", None)) and not isinstance(value, (type, Mapping)):
        return _plain(value.tolist(), depth + 1)
    if (fields := _fields_of(value)) or isinstance(value, Mapping):
        return {str(key): _plain(each, depth + 1) for key, each in (fields or {}).items()}
    if isinstance(value, (set, frozenset)):
        return sorted((_plain(each, depth + 1) for each in value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(each, depth + 1) for each in value]
    return getattr(value, "__qualname__", None) or str(value)  # A function's text has its address, which changes.


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """A value of None is a metric that was not measured at this step."""
    numbers = {}
    for name, value in (metrics or {}).items():
        if value is not None:
            try:
                number = value.item() if hasattr(value, "item") else value
                if not isinstance(name, str) or isinstance(number, (str, bytes)):
                    raise TypeError
                numbers[name] = float(number)
            except (TypeError, ValueError, RuntimeError):
                remedy = "Give metrics as names with numbers or one-element tensors"
                raise usage(f"the metric {name!r} is not one number with a name", remedy) from None
    return numbers


class MetricHistory:
    """Kept in arrays, so that a long history costs a save one copy and no pickling."""

    def __init__(self, stored: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self._series = {
            name: (array("q", each["steps"].tolist()), array("d", each["values"].tolist()))
            for name, each in (stored or {}).items()
        }

    def __contains__(self, metric: str) -> bool:
        return metric in self._series

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            steps, values = self._series.setdefault(name, (array("q"), array("d")))
            place = bisect_left(steps, step)
            del steps[place:], values[place:]
            steps.append(step)
            values.append(value)

    def by_step(self) -> dict[int, dict[str, float]]:
        rows: dict[int, dict[str, float]] = {}
        for name, series in self._series.items():
            for step, value in zip(*series, strict=True):
                rows.setdefault(step, {})[name] = value
        return dict(sorted(rows.items()))

    def to_tree(self) -> dict[str, Any]:
        import torch

        snapshot = Snapshot(copy=True)
        tree = {
            name: {
                "steps": snapshot.take(torch.frombuffer(steps, dtype=torch.int64), name),
                "values": snapshot.take(torch.frombuffer(values, dtype=torch.float64), name),
            }
            for name, (steps, values) in self._series.items()
        }
        snapshot.seal()
        return tree
