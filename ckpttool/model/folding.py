"""Folding the names of repeated layers into one, such as `layers.{0..31}.mlp.weight`."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
# A number that ends a part of a name. With a leading zero it would not be written back the same.
_INDEX = re.compile(r"(?<!\d)(0|[1-9]\d{0,8})(?=[./]|$)", re.ASCII)
_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?!\d)", re.ASCII)
_FOLDED = re.compile(r"\{(\d{1,9}(?:(?:\.\.|,)\d{1,9})+)\}", re.ASCII)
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


def unfolds_to(folded: str, name: str) -> bool:
    """Whether a name is among those that a folded name stands for. The rest of it may be a glob."""
    parts = _FOLDED.split(folded)
    texts, numbers = parts[::2], parts[1::2]
    for pattern in (map(re.escape, texts), map(_glob_pattern, texts)):
        if _matches_from(list(pattern), numbers, name):
            return True
    return False


def _glob_pattern(glob: str) -> str:
    return fnmatch.translate(glob).removesuffix("\\Z").removesuffix("\\z")


def _matches_from(patterns: Sequence[str], numbers: Sequence[str], rest: str) -> bool:
    if not numbers:
        return re.fullmatch(patterns[0], rest) is not None
    bounds = [(int(run.partition("..")[0]), int(run.rpartition("..")[2])) for run in numbers[0].split(",")]
    return any(
        re.fullmatch(patterns[0], rest[: found.start()])
        and any(low <= int(found[0]) <= high for low, high in bounds)
        and _matches_from(patterns[1:], numbers[1:], rest[found.end() :])
        for found in _NUMBER.finditer(rest)
    )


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
