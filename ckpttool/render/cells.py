"""Styled text, tables of it, and how wide they are."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

Style = Literal["plain", "bold", "dim", "good", "warn", "bad", "accent"]
GAP = 2  # Between columns.


class Styled(str):
    __slots__ = ("style",)
    style: Style

    def __new__(cls, text: str, style: Style) -> Styled:
        styled = super().__new__(cls, text)
        styled.style = style
        return styled


def like(model: str, text: str) -> str:
    """`text`, in the style of `model`."""
    return Styled(text, model.style) if isinstance(model, Styled) else text


def width_of(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class Table(NamedTuple):
    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    right: Collection[int] = ()  # The columns of numbers.
    name: int = 0  # The column of names. One that is too long has a line to itself.
    split: str = ""  # Or else its start, up to one of these characters, becomes a heading that its neighbours share.
    remark: bool = False  # The last column is prose, which wraps.
    spare: Sequence[int] = ()  # The columns that a narrow screen does without, first to last.
    indent: int = 0


def span(widths: Sequence[int]) -> int:
    return sum(each + GAP for each in widths if each) - GAP
