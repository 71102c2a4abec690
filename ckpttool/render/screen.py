"""Lines and tables for a terminal or a pipe. Every string is made printable, so text from a file stays text.

`inspect` starts here, so what only too wide text needs is imported when that turns up.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import click

from ckpttool.model.lazy import Joined, Mapped
from ckpttool.model.phrases import printable
from ckpttool.render.cells import GAP, Style, Styled, Table, like, span, width_of

__all__ = ["GAP", "Screen", "Style", "Styled", "Table", "width_of"]

_COLOURS = {"good": "green", "warn": "yellow", "bad": "red", "accent": "cyan"}
_LEVELS = {True: "▁▂▃▄▅▆▇█", False: "_.:-=+*#"}
_HANGING_INDENT = 2
_WIDEST_PADDING = 200  # One absurd name must not pad every row.


def _columns(stream: TextIO) -> int:
    """A pipe has no width, so that each row is one whole line, unless COLUMNS gives it one."""
    asked = os.environ.get("COLUMNS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else sys.maxsize


class Screen:
    def __init__(self, stream: TextIO | None = None) -> None:
        self.stream = stream or sys.stdout
        self.colour = self.stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self.encoding = self.stream.encoding or "ascii"
        self.unicode = self.encoding.lower().replace("-", "").startswith("utf")
        self.width = _columns(self.stream)

    def _safe(self, pieces: Sequence[str]) -> Sequence[str]:
        whole = "".join(pieces)
        if whole.isprintable() and (self.unicode or whole.isascii()):
            return pieces
        return [
            like(piece, printable(piece).encode(self.encoding, "backslashreplace").decode(self.encoding))
            for piece in pieces
        ]

    def _write(self, pieces: Iterable[str]) -> None:
        self.stream.write("".join(map(_painted, pieces) if self.colour else pieces).rstrip(" ") + "\n")

    def line(self, *pieces: str, indent: int = _HANGING_INDENT) -> None:
        """What does not fit goes on in further lines, after `indent`."""
        safe = self._safe(pieces)
        if sum(map(width_of, safe)) <= self.width:
            self._write(safe)
            return
        from ckpttool.render.wrapping import wrapped

        for line in wrapped(safe, self.width, indent):
            self._write(line)

    def title(self, path: object, *summary: str) -> None:
        """A path and a few words on it, which stay together."""
        name = Styled(str(path), "bold")
        if sum(map(width_of, self._safe([name, *summary]))) + GAP <= self.width:
            self.line(name, " " * GAP, *summary)
        else:
            self.line(name)
            self.line(" " * GAP, *summary)

    def labelled(self, label: str, text: str, indent: int = 0) -> None:
        """A label, and text that wraps under itself."""
        length = width_of(self._safe([label])[0])
        indent = max(indent, length + 1)
        self.line(label, " " * (indent - length), text, indent=indent if indent < self.width // 2 else _HANGING_INDENT)

    def path(self, path: object) -> None:
        """Alone and unbroken, for a shell to read. Only a terminal gets it escaped, as only there could it do harm."""
        if self.stream.isatty() or not hasattr(self.stream, "buffer"):
            self._write(self._safe([str(path)]))
        else:
            self.stream.flush()
            self.stream.buffer.write(os.fsencode(str(path)) + b"\n")

    def table(self, table: Table) -> Sequence[int]:
        """Gives the spare columns that there was no room for."""
        header = [[Styled(title, "dim") for title in table.header]] if table.header else []
        table = table._replace(header=None, rows=Mapped(self._safe, Joined(header, table.rows)))
        widths = [0] * len(table.rows[0])
        for row in table.rows:
            widths = list(map(max, widths, map(width_of, row)))
        widths = [min(width, _WIDEST_PADDING) for width in widths]
        lines: Iterable[list[str]] = _aligned(table, widths)
        dropped: Sequence[int] = ()
        if table.indent + span(widths) > self.width:
            from ckpttool.render.narrow_table import narrowed

            lines, dropped = narrowed(table._replace(rows=list(table.rows)), widths, self.width)
        for line in lines:
            self._write(line)
        return dropped

    def levels(self, shares: Iterable[float | None]) -> str:
        """A sparkline of values from 0 to 1, with a space for None."""
        glyphs = _LEVELS[self.unicode]
        return "".join(" " if share is None else glyphs[min(int(share * 8), 7)] for share in shares)


def _aligned(table: Table, widths: Sequence[int]) -> Iterator[list[str]]:
    columns = [(column, each, column in table.right) for column, each in enumerate(widths) if each]
    for row in table.rows:
        line: list[str] = []
        gap = table.indent
        for column, length, is_right in columns:
            padding = max(length - width_of(row[column]), 0)
            line += " " * (gap + padding * is_right), row[column]
            gap = GAP + padding * (not is_right)
        yield line


def _painted(piece: str) -> str:
    if not isinstance(piece, Styled) or piece.style == "plain" or not piece:
        return piece
    style = piece.style
    return click.style(piece, _COLOURS.get(style), bold=style == "bold" or None, dim=style == "dim" or None)
