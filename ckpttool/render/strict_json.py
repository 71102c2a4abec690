"""The one JSON object that a command prints."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TextIO

from ckpttool.model.errors import CheckpointError
from ckpttool.model.lazy import Mapped

SCHEMA = 1
_SLICE = 500
_PLAIN = (str, int, type(None))


def _strict(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (list, tuple)):
        return [each if isinstance(each, _PLAIN) else _strict(each) for each in value]
    if isinstance(value, (dict, Mapping)):
        return {str(key): each if isinstance(each, _PLAIN) else _strict(each) for key, each in value.items()}
    return str(value)


def _text(value: Any) -> str:
    return json.dumps(_strict(value), allow_nan=False, check_circular=False)


def _in_slices(items: Sequence[Any]) -> Iterator[str]:
    """So that only the text of a long list is held beside it."""
    yield "["
    yield from (", " * bool(at) + _text(items[at : at + _SLICE])[1:-1] for at in range(0, len(items), _SLICE))
    yield "]"


def write(fields: Mapping[str, Any], stream: TextIO) -> None:
    """Non-finite numbers become "nan", "inf" and "-inf". All of it is ASCII, so no terminal acts on any of it."""
    pieces: list[Iterable[str]] = [[f'{{"schema": {SCHEMA}']]
    for key, value in fields.items():
        pieces.append([f", {_text(key)}: "])
        if isinstance(value, Mapped):  # Rows of plain figures, whose text is made as it is written.
            pieces.append(_in_slices(value))
        else:
            pieces.append(list(_in_slices(value)) if isinstance(value, (list, tuple)) else [_text(value)])
    stream.writelines(chain(*pieces, ["}\n"]))  # Only now, so that a failure leaves no half of an object.
    stream.flush()


def error_fields(error: CheckpointError) -> dict[str, Any]:
    return {"error": {"cause": error.cause, "path": error.path, "message": str(error)}}
