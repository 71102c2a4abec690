"""Lines and tables for a terminal. Every string passes through `printable`, so text from a file stays text."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, TextIO

import click

Style = Literal["plain", "bold", "dim", "good", "warn", "bad", "accent"]
_COLOURS = {"good": "green", "warn": "yellow", "bad": "red", "accent": "cyan"}
# Controls, invisible format marks such as right-to-left overrides, lone surrogates and line separators.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_LEVELS = {True: "▁▂▃▄▅▆▇█", False: "_.:-=+*#"}


class Styled(NamedTuple):
    text: str
    style: Style


Cell = str | Styled


def printable(text: str) -> str:
    if text.isprintable():
        return text
    unsafe = {char for char in text if unicodedata.category(char) in _UNSAFE_CATEGORIES}
    return text.translate({ord(char): ascii(char)[1:-1] for char in unsafe})


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class Screen:
    def __init__(self, stream: TextIO | None = None) -> None:
        self.stream = stream or sys.stdout
        self.colour = self.stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self.encoding = self.stream.encoding or "ascii"
        self.unicode = self.encoding.lower().replace("-", "").startswith("utf")
        self.width = shutil.get_terminal_size((100, 24)).columns

    def _safe(self, cell: Cell) -> Styled:
        text, style = cell if isinstance(cell, Styled) else Styled(cell, "plain")
        text = printable(text)
        return Styled(
            text if self.unicode else text.encode(self.encoding, "backslashreplace").decode(self.encoding), style
        )

    def _painted(self, cell: Styled) -> str:
        if not self.colour or cell.style == "plain" or not cell.text:
            return cell.text
        return click.style(
            cell.text, _COLOURS.get(cell.style), bold=cell.style == "bold" or None, dim=cell.style == "dim" or None
        )

    def line(self, *cells: Cell) -> None:
        self.stream.write("".join(self._painted(self._safe(cell)) for cell in cells).rstrip(" ") + "\n")

    def labelled(self, label: Cell, text: Cell, indent: int = 0) -> None:
        """A label, and text that wraps at spaces under itself. No word or path is ever cut."""
        label, text = self._safe(label), self._safe(text)
        indent = max(indent, _width(label.text) + 1)
        lines = textwrap.wrap(text.text, max(self.width - indent, 20), break_long_words=False, break_on_hyphens=False)
        for index, line in enumerate(lines):
            start = Styled("", "plain") if index else label
            self.line(start, " " * (indent - _width(start.text)), Styled(line, text.style))

    def table(
        self, header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], right: Collection[int] = (), indent: int = 0
    ) -> None:
        """Aligned columns; `right` lists those of numbers. Nothing is cut: a row too wide for the screen wraps."""
        cells = [[self._safe(cell) for cell in row] for row in rows]
        if header:
            cells.insert(0, [self._safe(Styled(title, "dim")) for title in header])
        columns = max(map(len, cells), default=0)
        widths = [max(_width(row[index].text) for row in cells if index < len(row)) for index in range(columns)]
        widths = [min(width, max(self.width, 100)) for width in widths]  # One absurd name must not pad every row.
        for row in cells:
            parts = []
            for index, cell in enumerate(row):
                padding = " " * (widths[index] - _width(cell.text))
                if widths[index]:
                    parts.append(padding + self._painted(cell) if index in right else self._painted(cell) + padding)
            self.stream.write((" " * indent + "  ".join(parts)).rstrip(" ") + "\n")

    def levels(self, shares: Iterable[float | None]) -> str:
        """A sparkline of values from 0 to 1, with a space for None."""
        glyphs = _LEVELS[self.unicode]
        return "".join(" " if share is None else glyphs[min(int(share * 8), 7)] for share in shares)

    def bar(self, share: float, width: int = 10) -> str:
        return ("█" if self.unicode else "#") * max(round(min(share, 1) * width), int(share > 0))
