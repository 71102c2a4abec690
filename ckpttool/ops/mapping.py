"""The mapping file, which `diff --save-mapping` writes and `convert --mapping` applies.

docs/stored-formats.md defines it.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.compute.rearranging import Arrangement, Shape
from ckpttool.containers.text.files import parse_json, read_text, strict_json
from ckpttool.model.errors import UnreadableError
from ckpttool.model.limits import MAX_DIMENSIONS

FORMAT = "ckpttool-mapping"
VERSION = 1
_WRITE_AGAIN = "Write it with `ckpttool diff A B --match values --save-mapping FILE`"


@dataclass(frozen=True)
class MappedPair:
    source: str
    target: str
    shape: Shape  # The source's.
    arrangement: Arrangement
    guessed: bool = False  # The values did not settle the partner or the arrangement.

    def reversed(self) -> MappedPair:
        back = self.arrangement.inverse(self.shape)
        return MappedPair(self.target, self.source, self.arrangement.shape, back, self.guessed)

    def to_json(self) -> dict[str, Any]:
        turn = self.arrangement
        fields: dict[str, Any] = {"from": self.source, "to": self.target, "shape": self.shape}
        if not turn.keeps_order:
            fields |= {"split": turn.split} if turn.split != self.shape else {}
            fields["axes"] = turn.axes
        return fields | {"to_shape": turn.shape} | ({"guessed": True} if self.guessed else {})


@dataclass(frozen=True)
class NameMapping:
    path: Path
    pairs: tuple[MappedPair, ...]  # A tensor that is tied on one side is in several.
    only_in_source: tuple[str, ...] = ()
    only_in_target: tuple[str, ...] = ()

    def reversed(self) -> NameMapping:
        pairs = tuple(pair.reversed() for pair in self.pairs)
        return replace(self, pairs=pairs, only_in_source=self.only_in_target, only_in_target=self.only_in_source)

    def encoded(self) -> bytes:
        """One pair a line, so that it is easy to edit."""
        pairs = ",\n".join(f"    {json.dumps(pair.to_json())}" for pair in self.pairs)
        return (
            f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "pairs": [\n{pairs}\n  ],\n'
            f'  "only_from": {json.dumps(self.only_in_source)},\n  "only_to": {json.dumps(self.only_in_target)}\n}}\n'
        ).encode()


def read_mapping(path: Path) -> NameMapping:
    fields = parse_json(path, strict_json(read_text(path)))
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise _malformed(path, f'it lacks "format": "{FORMAT}"')
    if not isinstance(fields.get("version"), (int, float)):
        raise _malformed(path, f'its "version" is not a number, such as {VERSION}')
    if fields["version"] != VERSION:
        detail = f"it is a mapping of version {fields['version']}, and this ckpttool reads version {VERSION}"
        raise UnreadableError(path, "unsupported", detail, "Upgrade ckpttool")
    if not isinstance(listed := fields.get("pairs"), list) or not listed:
        raise _malformed(path, 'it has no list of "pairs"')
    pairs = tuple(_pair(path, number, each) for number, each in enumerate(listed, start=1))
    for (source, target), count in Counter((pair.source, pair.target) for pair in pairs).items():
        if count > 1:
            raise _malformed(path, f"it pairs {source} with {target} twice")
    return NameMapping(path, pairs, _names(path, fields, "only_from"), _names(path, fields, "only_to"))


def _pair(path: Path, number: int, fields: Any) -> MappedPair:
    if not isinstance(fields, dict) or not all(isinstance(fields.get(key), str) for key in ("from", "to")):
        raise _malformed(path, f'pair {number} needs the names "from" and "to"')
    label = f"pair {number} ({fields['from']})"
    if unknown := fields.keys() - {"from", "to", "shape", "split", "axes", "to_shape", "guessed"}:
        raise _malformed(path, f'{label} has the unknown key "{min(unknown)}"')

    def numbers(key: str, default: Shape | None = None) -> Shape:
        value: Any = fields.get(key, default)
        is_list = isinstance(value, (list, tuple)) and len(value) <= MAX_DIMENSIONS
        if not is_list or not all(type(each) is int and each >= 0 for each in value):
            raise _malformed(path, f'"{key}" of {label} is not a list of whole numbers')
        return tuple(value)

    shape = numbers("shape")
    split = numbers("split", shape)
    axes = numbers("axes", tuple(range(len(split))))
    if sorted(axes) != list(range(len(split))):
        raise _malformed(path, f'"axes" of {label} does not name each of its {len(split)} axes once')
    to_shape = numbers("to_shape", Arrangement.permutation(split, axes).shape)
    if len({math.prod(each) for each in (shape, split, to_shape)}) > 1:
        raise _malformed(path, f"the shapes of {label} do not hold the same number of values")
    return MappedPair(
        fields["from"], fields["to"], shape, Arrangement(split, axes, to_shape), bool(fields.get("guessed"))
    )


def _names(path: Path, fields: dict[str, Any], key: str) -> tuple[str, ...]:
    names = fields.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise _malformed(path, f'"{key}" is not a list of names')
    return tuple(names)


def _malformed(path: Path, detail: str) -> UnreadableError:
    return UnreadableError(path, "malformed_mapping", f"not a usable mapping: {detail}", _WRITE_AGAIN)
