"""Keeping a diff's answer to two lines of 80 columns, by naming fewer things."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckpttool.model.lazy import Mapped
from ckpttool.model.phrases import printable, some

_COLUMNS = 80
_LINES = 2


class Brevity(NamedTuple):
    most_names: int = 4
    longest_name: int = 60

    def some(self, names: Sequence[str], most: int = 4) -> str:
        longest = self.longest_name
        short = Mapped(lambda name: name if len(name) <= longest else f"...{name[-longest:]}", names)
        return some(short, min(most, self.most_names))


FULL = Brevity()
_FULLEST_FIRST = (FULL, Brevity(3), Brevity(2), Brevity(1), Brevity(1, 36), Brevity(1, 20))


def fitted(verdict: str, clauses_at: Callable[[Brevity], Sequence[str]]) -> str:
    """The fullest wording that fits after the verdict. If none does, the last clauses go."""
    width = _COLUMNS - len(f"{verdict}: ")
    for brevity in _FULLEST_FIRST:
        clauses = list(clauses_at(brevity))
        if _fits(text := "; ".join(clauses), width):
            return text
    while len(clauses) > 1:
        clauses.pop()
        if _fits(text := "; ".join([*clauses, "and more"]), width):
            return text
    while not _fits(f"{text}...", width):
        text = text[: min(len(text) - 1, _LINES * width)]
    return f"{text}..."


def _fits(text: str, width: int) -> bool:
    columns = "".join("xx" if unicodedata.east_asian_width(char) in "WF" else char for char in printable(text))
    lines = textwrap.wrap(columns, width, break_long_words=False, break_on_hyphens=False)
    return len(lines) <= _LINES and all(len(line) <= width for line in lines)
