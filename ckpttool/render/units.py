"""Sizes, counts and numbers as people read them."""

from __future__ import annotations

from collections.abc import Sequence

from ckpttool.model import phrases


def _scaled(value: float, units: Sequence[str]) -> str:
    index = 0
    while abs(value) >= 999.5 and index < len(units) - 1:
        value, index = value / 1000, index + 1
    return f"{value:.3g}{units[index]}"


def size(count: int) -> str:
    """In powers of 1000, as disks and model hubs count."""
    return _scaled(min(count, 10**300), (" B", " kB", " MB", " GB", " TB", " PB"))


def count(value: int) -> str:
    return _scaled(min(value, 10**300), ("", "K", "M", "B", "T"))


def number(value: int | float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def counter(value: int | float | None) -> str:
    return "-" if value is None else phrases.counter(value)


def shape(sizes: Sequence[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def abridged(a: str, b: str, longest: int) -> tuple[str, str]:
    """Two values of at most this length, which still differ if they did."""
    shared = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    if a != b and shared > longest - 8 and max(len(a), len(b)) > longest:
        a, b = (f"...{text[shared - longest // 3 :]}" for text in (a, b))
    a, b = (text if len(text) <= longest else f"{text[: longest - 3]}..." for text in (a, b))
    return a, b


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(int(seconds), 0)}s"
