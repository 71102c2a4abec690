"""Finding the repeated layers in tensors' names, and grouping names until they fit a picture."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from sys import intern
from typing import NamedTuple

from ckpttool.model.tensor import Role

# In order of trust: a part that is a number, with any that ends the part before (ResNet's `layer2.0`); a number that
# ends a part (`dense_3`).
_INDICES = (re.compile(r"(?:(?<=[^\d./])\d+[./]|(?<![^./]))\d+(?=[./])"), re.compile(r"(?<!\d)\d+(?=[./]|$)"))
_PART = re.compile(r"[^./]*[./]?")
_MOST_STACKS = 12
_MOST_DEPTH = 12
_LONGEST_NAME = 1000


class Place(NamedTuple):
    stack: str  # Such as "model.layers.", or empty outside the repeated layers.
    layer: str  # Such as "3".
    module: str  # The rest of the name.


def qualified(role: Role, name: str) -> str:
    return name if role == "model" else f"{role}: {name}"


def natural(text: str) -> list[tuple[int, str]]:
    """A sort key that puts 2 before 10."""
    return [(len(piece) * (index % 2), piece) for index, piece in enumerate(re.split(r"(\d+)", text))]


def places(names: Iterable[str]) -> dict[str, Place]:
    """Where each name lies. Only the largest stacks of two or more layers count as such."""
    found = {name: _place(name) for name in names}
    stacks: dict[str, list[str]] = {}
    for place in found.values():
        if place.layer:
            stacks.setdefault(place.stack, []).append(place.layer)
    repeated = [stack for stack, layers in stacks.items() if len(set(layers)) > 1]
    kept = set(sorted(repeated, key=lambda stack: -len(stacks[stack]))[:_MOST_STACKS])
    return {
        name: place if place.layer and place.stack in kept else Place("", "", name) for name, place in found.items()
    }


def _place(name: str) -> Place:
    for pattern in _INDICES:
        if match := pattern.search(name, 0, _LONGEST_NAME):
            return Place(*map(intern, (name[: match.start()], match[0], name[match.end() + 1 :])))
    return Place("", "", name)


def in_ranges(names: Iterable[str], most: int) -> dict[str, str]:
    """Each name's label, in natural order. If there are too many, neighbours share one."""
    ordered = sorted(set(names), key=natural)
    length = math.ceil(len(ordered) / most) or 1
    groups = (ordered[start : start + length] for start in range(0, len(ordered), length))
    return {name: f"{group[0]}..{group[-1]}" if len(group) > 1 else name for group in groups for name in group}


def by_module(names: Iterable[str], most: int) -> dict[str, str]:
    """Each name's label. If there are too many, inner numbers become `*`, and then the names lose their last parts."""
    labels = {name: name for name in sorted(set(names), key=natural)}
    steps: list[Callable[[str], str]] = [lambda label: re.sub(r"(?<![^./])\d+(?![^./])", "*", label)]
    steps += [_cut_to(depth) for depth in range(_MOST_DEPTH, 0, -1)]
    for step in steps:
        if len(set(labels.values())) <= most:
            return labels
        labels = {name: step(label) for name, label in labels.items()}
    ranges = in_ranges(labels.values(), most)
    return {name: ranges[label] for name, label in labels.items()}


def _cut_to(depth: int) -> Callable[[str], str]:
    def cut(label: str) -> str:
        start = "".join(_PART.findall(label)[:depth])
        return label if start == label else f"{start}*"

    return cut
