"""Text from a file, made safe to show."""

from __future__ import annotations


def printable(text: str) -> str:
    """Spells out what a terminal or a browser would hide or obey, such as an escape or a right-to-left override."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
