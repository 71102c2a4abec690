"""Folding the names of repeated layers into one, such as `layers.{0..31}.mlp.weight`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
# A number that ends a part of a name. With a leading zero it would not be written back the same.
_INDEX = re.compile(r"(?<!\d)(0|[1-9]\d{0,8})(?=[./]|$)", re.ASCII)
_MOST_INDICES = 16  # In one name. Each costs a pass.
# A name as text and numbers by turns, what its members have alike, and their positions.
_Group = tuple[list[str], Hashable, list[int]]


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
    finished: dict[Hashable, tuple[str, list[int]]] = {}
    groups: Iterable[_Group] = (
        (_INDEX.split(name(item), _MOST_INDICES), alike(item), [position]) for position, item in enumerate(items)
    )
    for at in range(-2, -2 * _MOST_INDICES - 3, -2):  # Each number in turn, from the last of a name to its first.
        lines: defaultdict[tuple[Any, ...], tuple[set[int], list[int]]] = defaultdict(lambda: (set(), []))
        for pieces, kind, positions in groups:
            if len(pieces) < -at:
                finished.setdefault((kind, *pieces), ("".join(pieces), []))[1].extend(positions)
            else:
                number, pieces[at] = int(pieces[at]), ""
                numbers, held = lines[kind, tuple(pieces)]
                numbers.add(number)
                held += positions
        groups = [_folded(pieces, at, numbers, kind, held) for (kind, pieces), (numbers, held) in lines.items()]
    ordered = sorted((sorted(positions), label) for label, positions in finished.values())
    return [(label, [items[position] for position in positions]) for positions, label in ordered]


def _folded(pieces: Sequence[str], at: int, numbers: set[int], kind: Hashable, positions: list[int]) -> _Group:
    label = str(*numbers) if len(numbers) == 1 else "{" + ranges(numbers) + "}"
    return [*pieces[:at], label, *pieces[at + 1 :]], kind, positions
