"""Naming sets of tensors by the few modules that hold them, such as "embeddings, layers 0-2"."""

from __future__ import annotations

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ckpttool.model.folding import fold

_MAX_DEPTH = 24
_FEW_CHILDREN = 4
_LAYERS = re.compile(r"(?:layers?|h)\.(\d+|\{[\d.,]+\})")
_Path = tuple[str, ...]
Outline = Callable[[tuple[str, ...], tuple[str, ...]], dict[str, list[str]]]


class _Module(NamedTuple):
    """Its parts are worked out when they are asked for, as a whole tree of a large model would fill the memory."""

    names: Sequence[str]
    kinds: Sequence[str]
    members: Sequence[int]
    depth: int

    @property
    def kind(self) -> str | None:
        """What became of all of its tensors, or None if they fared differently."""
        first, *others = set(map(self.kinds.__getitem__, self.members))
        return None if others else first

    def split(self) -> tuple[int | None, dict[str, _Module]]:
        """The tensor with exactly this name, and the modules one level down."""
        own, below, depth = None, defaultdict[str, "array[int]"](partial(array, "L")), self.depth
        for member in self.members:
            if len(parts := _parts(self.names[member])) > depth:
                below[parts[depth]].append(member)
            else:
                own = member
        return own, {part: _Module(self.names, self.kinds, held, depth + 1) for part, held in below.items()}


def outline(names: Sequence[str], kinds: Sequence[str]) -> dict[str, list[str]]:
    """For names, each with its kind of change: the largest modules that are wholly of each kind."""
    members, depths = array("L"), array("b")
    for member, depth in _whole_modules(_Module(names, kinds, range(len(names)), 0), ()):
        members.append(member)
        depths.append(depth)

    def path_of(number: int) -> _Path:
        *path, last = _parts(names[members[number]])[: abs(depths[number])]
        return *path, last if depths[number] > 0 else f"{last.partition('_')[0]}_*"

    # A name is shortened to its ending only if no other part of the model ends the same way.
    found = range(len(members))
    patterns = {_pattern(path_of(number)) for number in found}
    endings = Counter(pattern[start:] for pattern in patterns for start in range(len(pattern)))
    labels: dict[str, list[str]] = {}
    for label, numbers in fold(found, lambda n: _shortened(path_of(n), endings), lambda n: kinds[members[n]]):
        labels.setdefault(kinds[members[numbers[0]]], []).append(_spoken(label))
    return labels


def _parts(name: str) -> list[str]:
    return name.replace("/", "/.").split(".", _MAX_DEPTH)


def _whole_modules(module: _Module, path: _Path) -> Iterator[tuple[int, int]]:
    """Each as one of its tensors and its depth, which is negative for a family of siblings."""
    own, children = module.split()
    if own is not None:
        yield own, module.depth
    kinds = {part: child.kind for part, child in children.items()}
    stems: dict[str, list[str | None]] = {}
    for part, kind in kinds.items():
        stems.setdefault(part.partition("_")[0], []).append(kind)
    # Siblings such as vocab_transform and vocab_projector are named together.
    families = {
        stem for stem, own_kinds in stems.items()
        if stem and stem not in children and len(own_kinds) > 2 and len(set(own_kinds)) == 1 and own_kinds[0]
    }  # fmt: skip
    named = set()
    for part, child in children.items():
        if (stem := part.partition("_")[0]) in families:
            if stem not in named:
                named.add(stem)
                yield child.members[0], -child.depth
        elif kinds[part] is None or (not any(map(str.isdigit, (*path, part))) and _leads_to_layers(child)):
            yield from _whole_modules(child, (*path, part))
        else:
            yield child.members[0], child.depth


def _leads_to_layers(module: _Module) -> bool:
    """Whether naming its parts says more than naming it: "embeddings, layers 0-5" for a model's body."""
    _, children = module.split()
    if children and all(part.isdigit() for part in children):
        return True
    return len(children) <= _FEW_CHILDREN and any(map(_leads_to_layers, children.values()))


def _pattern(path: _Path) -> _Path:
    return tuple("#" if part.isdigit() else part for part in path)


def _shortened(path: _Path, endings: Counter[_Path]) -> str:
    pattern = _pattern(path)
    last = pattern.index("#") - 1 if "#" in pattern else len(path) - 1 - (path[-1] in ("weight", "bias"))
    start = next((start for start in range(last, 0, -1) if endings[pattern[start:]] == 1), 0)
    return ".".join(path[start:]).replace("/.", "/").removesuffix("/") or '""'


def _spoken(label: str) -> str:
    """`layers.{0..2}` as "layers 0-2"."""
    if match := _LAYERS.fullmatch(label):
        numbers = match[1].strip("{}").replace("..", "-")
        return f"layer {numbers}" if numbers.isdigit() else f"layers {numbers}"
    return label
