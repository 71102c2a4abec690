"""The result of a report."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class LeftOut:
    """A metric that has no curve, or a checkpoint that is not in the drift map."""

    kind: Literal["metric", "checkpoint"]
    name: str
    reason: str  # "limit", "no_step", "other_series", "incomplete", "no_tensors", or the cause of an error.


@dataclass(frozen=True)
class Report:
    path: Path
    bytes: int
    summary: str  # The page's answer in words.
    omitted: tuple[LeftOut, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "outputs": [self.path],
            "bytes": self.bytes,
            "summary": self.summary,
            "omitted": [asdict(each) for each in self.omitted],
        }
