"""Wrapping styled text that is too wide for the screen."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ckpttool.render.cells import like, width_of

# A short command in backticks is one word, so that it can be copied.
_SPACES_AND_WORD = r"( *)((?:`[^`]{1,50}`|[^ ])*)"


def words(text: str) -> list[str]:
    return [word for _, word in re.findall(_SPACES_AND_WORD, text)]


def wrapped(pieces: Iterable[str], width: int, indent: int) -> Iterator[list[str]]:
    """The pieces as lines, each after the first indented. They break at spaces, so no name or path is ever cut."""
    line: list[str] = []
    used = gap = 0
    for piece in pieces:
        for spaces, word in re.findall(_SPACES_AND_WORD, piece):
            gap, length = gap + len(spaces), width_of(word)
            if not word:
                continue
            if gap and used and used + gap + length > width and (used > indent or length <= width):
                yield line
                line, used, gap = [], 0, indent
            if not used and length <= width:  # A long word gives up the indent before it crosses the edge.
                gap = min(gap, width - length)
            line.append(like(piece, " " * gap + word))
            used, gap = used + gap + length, 0
    yield line
