"""Where a command's results and notes go."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ckpttool.model.errors import usage
from ckpttool.model.notes import code_of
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
            fields = getattr(result, "lazy_json", result.to_json)()  # Where it has a row for each of many tensors.
            strict_json.write(_with_note_codes(fields), sys.stdout)
        else:
            show(Screen(), result)
            sys.stdout.flush()

    def require_no_json(self, markdown: bool) -> None:
        if markdown and self.as_json:
            raise usage("--markdown and --json both print to stdout", "Give one of them")

    def markdown(self, text: str) -> None:
        """What the locale cannot encode becomes a character reference, which renders the same."""
        encoding = sys.stdout.encoding or "ascii"
        sys.stdout.write(text.encode(encoding, "xmlcharrefreplace").decode(encoding))
        sys.stdout.flush()

    def notes(self, notes: Iterable[str]) -> None:
        screen = Screen(sys.stderr)
        for note in notes:
            label = "warning:" if note.startswith("warning: ") else "note:"
            screen.labelled(Styled(label, "warn"), note.removeprefix("warning: "))


def _with_note_codes(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """`note_codes` has a stable code for each of `notes`, in the same order."""
    return {**fields, "note_codes": list(map(code_of, fields["notes"]))} if "notes" in fields else fields
