"""The series that a user declares with `--pattern`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ckpttool.adapters.common.filenames import DATE, Meaning, NameFacts, Number, date_number, number_of
from ckpttool.model.errors import usage


@dataclass(frozen=True)
class Pattern:
    """A user's word on a series, such as `model_{step}.pt`. It takes `{step}`, `{epoch}`, `{date}` and `*`."""

    text: str
    regex: re.Pattern[str]

    @classmethod
    def parse(cls, text: str) -> Pattern:
        pieces = re.split(r"(\{(?:step|epoch|date)(?::[^}]*)?\}|\*)", text)
        fields = [piece[1:].split(":")[0].rstrip("}") for piece in pieces[1::2] if piece != "*"]
        if not fields or len(set(fields)) < len(fields):
            detail = f"the pattern {text} must be a name with {{step}}, {{epoch}} or {{date}} in it, once each"
            raise usage(detail, "Write it like model_{step}.pt")
        groups = (f"(?P<date>{DATE})" if name == "date" else rf"(?P<{name}>\d+(?:\.\d+)??)" for name in fields)
        parts = [
            re.escape(piece) if index % 2 == 0 else ".*?" if piece == "*" else next(groups)
            for index, piece in enumerate(pieces)
        ]
        return cls(text, re.compile("".join(parts)))

    def match(self, name: str) -> NameFacts | None:
        if (match := self.regex.fullmatch(name)) is None:
            return None
        meanings: tuple[Meaning, ...] = ("step", "epoch", "date")
        found = {
            each: date_number(match[each]) if each == "date" else number_of(match[each])
            for each in meanings
            if each in self.regex.groupindex
        }
        numbers = sorted(Number(match.span(meaning), value, meaning) for meaning, value in found.items())
        return NameFacts(found.get("step"), found.get("epoch"), found.get("date"), numbers=tuple(numbers))
