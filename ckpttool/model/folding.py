"""Folding the names of repeated layers into one, such as `layers.{0..31}.mlp.weight`."""

from __future__ import annotations

import fnmatch
import re
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
# The last number that ends a part of a name. With a leading zero it would not be written back the same.
_LAST_INDEX = re.compile(r"(.*[^0-9]|)(0|[1-9][0-9]{0,8})([./].*|\Z)", re.DOTALL)
_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?!\d)", re.ASCII)
_FOLDED = re.compile(r"\{(\d{1,9}(?:(?:\.\.|,)\d{1,9})+)\}", re.ASCII)
_MOST_INDICES = 16  # In one name. Each costs a pass.
# By what the members have alike and the text before and after a number: the numbers, and the members' positions.
_Lines = dict[tuple[Hashable, str, str], tuple["array[int]", "array[int]"]]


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
    lines: _Lines = {}
    finished: dict[Hashable, tuple[str, array[int]]] = {}
    for position, (text, kind) in enumerate(zip(map(name, items), map(alike, items), strict=True)):
        if match := _LAST_INDEX.match(text):
            head, number, tail = match.groups()
            numbers, positions = lines.get((kind, head, tail)) or lines.setdefault((kind, head, tail), _empty_line())
            numbers.append(int(number))
            positions.append(position)
        else:
            finished.setdefault((kind, text), (text, array("L")))[1].append(position)
    for turn in range(1, _MOST_INDICES + 1):  # Each earlier number in turn.
        pending, lines = lines, {}
        while pending:
            (kind, head, tail), (numbers, positions) = pending.popitem()
            tail = _label(numbers) + tail
            if turn < _MOST_INDICES and (match := _LAST_INDEX.match(head)):
                line = lines.setdefault((kind, match[1], match[3] + tail), _empty_line())
                line[0].append(int(match[2]))
                line[1].extend(positions)
            else:
                finished.setdefault((kind, head + tail), (head + tail, array("L")))[1].extend(positions)
    ordered = sorted(finished.values(), key=lambda group: min(group[1]))
    return [(label, list(map(items.__getitem__, sorted(positions)))) for label, positions in ordered]


def _empty_line() -> tuple[array[int], array[int]]:
    return array("L"), array("L")


def _label(numbers: Sequence[int]) -> str:
    return str(numbers[0]) if min(numbers) == max(numbers) else "{" + ranges(numbers) + "}"
