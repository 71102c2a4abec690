"""Where a command's results and notes go."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ckpttool.render import strict_json
from ckpttool.render.screen import Screen, Styled


class HasJson(Protocol):
    def to_json(self) -> Mapping[str, Any]: ...


Result = TypeVar("Result", bound=HasJson)


@dataclass(frozen=True)
class Output:
    as_json: bool

    def result(self, result: Result, show: Callable[[Screen, Result], None]) -> None:
        """Print to stdout, as JSON or through `show`."""
        if self.as_json:
            sys.stdout.write(strict_json.dumps(result.to_json()) + "\n")
        else:
            show(Screen(), result)
        sys.stdout.flush()

    def notes(self, notes: Iterable[str]) -> None:
        screen = Screen(sys.stderr)
        for note in notes:
            screen.line(Styled("note: ", "warn"), note)
