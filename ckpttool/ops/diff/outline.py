"""Naming sets of tensors by the few modules that hold them, such as "embeddings, layers 0-2"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ckpttool.model.folding import fold

_MAX_DEPTH = 24
_FEW_CHILDREN = 4
_LAYERS = re.compile(r"(?:layers?|h)\.(\d+|\{[\d.,]+\})")
_Path = tuple[str, ...]


@dataclass(slots=True)
class _Module:
    kind: str | None  # What became of all of its tensors, or None if they fared differently.
    children: dict[str, _Module] = field(default_factory=dict)
    own: str | None = None  # What became of the tensor with exactly this name.


def outline(tensors: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """For names, each with its kind of change: the largest modules that are wholly of each kind."""
    root = _Module(None)
    for name, kind in tensors:
        module = root
        for part in name.replace("/", "/.").split(".", _MAX_DEPTH):
            child = module.children.get(part)
            if child is None:
                child = module.children[part] = _Module(kind)
            elif child.kind != kind:
                child.kind = None
            module = child
        module.own = kind
    found = list(_whole_modules(root, ()))
    # A name is shortened to its ending only if no other part of the model ends the same way.
    patterns = {_pattern(path) for path, _ in found}
    endings = Counter(pattern[start:] for pattern in patterns for start in range(len(pattern)))
    shortened = [(_shortened(path, endings), kind) for path, kind in found]
    labels: dict[str, list[str]] = {}
    for label, members in fold(shortened, lambda each: each[0], lambda each: each[1]):
        labels.setdefault(members[0][1], []).append(_spoken(label))
    return labels


def _whole_modules(module: _Module, path: _Path) -> Iterator[tuple[_Path, str]]:
    if module.own is not None:
        yield path, module.own
    stems: dict[str, list[_Module]] = {}
    for part, child in module.children.items():
        stems.setdefault(part.partition("_")[0], []).append(child)
    # Siblings such as vocab_transform and vocab_projector are named together.
    families = {
        stem: members[0].kind
        for stem, members in stems.items()
        if stem and stem not in module.children and len(members) > 2 and len({each.kind for each in members}) == 1
    }
    named = set()
    for part, child in module.children.items():
        stem = part.partition("_")[0]
        if kind := families.get(stem):
            if stem not in named:
                named.add(stem)
                yield (*path, f"{stem}_*"), kind
        elif child.kind is None or (not any(map(str.isdigit, (*path, part))) and _leads_to_layers(child)):
            yield from _whole_modules(child, (*path, part))
        else:
            yield (*path, part), child.kind


def _leads_to_layers(module: _Module) -> bool:
    """Whether naming its parts says more than naming it: "embeddings, layers 0-5" for a model's body."""
    if module.children and all(part.isdigit() for part in module.children):
        return True
    return len(module.children) <= _FEW_CHILDREN and any(map(_leads_to_layers, module.children.values()))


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
