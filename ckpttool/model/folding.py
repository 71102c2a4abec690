"""Folding the names of repeated layers into one, such as `layers.{0..31}.mlp.weight`."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
# A number that ends a part of a name. With a leading zero it would not be written back the same.
_INDEX = re.compile(r"(?<!\d)(0|[1-9]\d{0,8})(?=[./]|$)")


def ranges(numbers: Iterable[int], dash: str = "..") -> str:
    """Such as `0..3,7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}{dash}{last}" for first, last in runs)


def fold(
    items: Sequence[Item], name: Callable[[Item], str], alike: Callable[[Item], Hashable] = lambda item: None
) -> list[tuple[str, list[Item]]]:
    """Group items whose names differ only in their numbers and that are `alike`, in order of first appearance.

    Expanding a folded name gives exactly the names in its group, never one that is absent.
    """
    families: dict[Hashable, dict[tuple[str, ...], list[int]]] = {}
    for position, item in enumerate(items):
        pieces = _INDEX.split(name(item))
        family = families.setdefault((tuple(pieces[::2]), alike(item)), {})
        family.setdefault(tuple(pieces[1::2]), []).append(position)
    folded = []
    for key, family in families.items():
        texts: tuple[str, ...] = key[0]  # type: ignore[index]
        for axis in reversed(range(len(texts) - 1)):
            family = _fold_axis(family, axis)
        for numbers, positions in family.items():
            label = "".join(text + number for text, number in zip(texts, (*numbers, ""), strict=True))
            folded.append((min(positions), label, [items[position] for position in sorted(positions)]))
    return [(label, members) for _, label, members in sorted(folded, key=lambda entry: entry[0])]


def _fold_axis(family: dict[tuple[str, ...], list[int]], axis: int) -> dict[tuple[str, ...], list[int]]:
    lines: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for numbers in family:
        lines.setdefault((*numbers[:axis], *numbers[axis + 1 :]), []).append(numbers)
    merged = {}
    for rest, line in lines.items():
        label = line[0][axis] if len(line) == 1 else "{" + ranges(int(numbers[axis]) for numbers in line) + "}"
        merged[(*rest[:axis], label, *rest[axis:])] = [position for numbers in line for position in family[numbers]]
    return merged
