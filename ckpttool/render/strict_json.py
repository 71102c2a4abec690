"""The one JSON object that a command prints."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from ckpttool.model.errors import CheckpointError

SCHEMA = 1


def _strict(value: Any) -> Any:
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _strict(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(each) for each in value]
    return str(value)


def dumps(fields: Mapping[str, Any]) -> str:
    """Non-finite numbers become "nan", "inf" and "-inf". All of it is ASCII, so no terminal acts on any of it."""
    return json.dumps({"schema": SCHEMA, **_strict(fields)}, allow_nan=False)


def error_fields(error: CheckpointError) -> dict[str, Any]:
    return {"error": {"cause": error.cause, "path": error.path, "message": str(error)}}
