"""Names and counts as they go into a message."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out what a terminal or a browser would hide or obey, such as an escape or a right-to-left override."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def counter(value: int | float) -> str:
    """A step or an epoch: every whole digit, and four of a fraction, as in Trainer's epoch 33.3333."""
    return str(value) if isinstance(value, int) else f"{round(value, 4):.12g}" if abs(value) >= 1 else f"{value:.4g}"


def some(names: Sequence[object], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(map(str, names[:most])) + (f" and {rest:,} more" if rest > 0 else "")
