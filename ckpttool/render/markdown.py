"""Markdown for a CI summary or a pull request. Text from a file stays text: it makes no link, tag or table cell."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from ckpttool.model.phrases import printable

_SPECIAL = re.compile(
    r"[\\`*\[\]<>|~&#$!{}]"
    r"|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"  # Inside a word an underscore is plain, and names are full of them.
    r"|:(?=\S)|(?<=www)\."  # Bare addresses and emoji codes.
    r"|^[-+=]|(?<=\d)[.)](?= )",  # What would start a list or underline a heading.
    re.IGNORECASE,
)


def escape(text: str) -> str:
    """One line that renders as exactly this text, with control characters spelled out."""
    escaped = _SPECIAL.sub(lambda match: "\\" + match[0], printable(text).strip(" "))
    # A backslash does not stop a mention or an email link; an element boundary does.
    return escaped.replace("@", "@<!-- -->")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> str:
    """A table, with no final newline. Every cell is escaped here; `right` lists the columns of numbers."""
    rule = ["---:" if index in right else "---" for index in range(len(header))]
    lines = [list(map(escape, header)), rule, *(list(map(escape, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
