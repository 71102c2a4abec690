"""The answer of `--match values` in words: how much of A is in B."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ckpttool.model.phrases import plural
from ckpttool.ops.diff.brevity import Brevity
from ckpttool.ops.diff.outline import Outline
from ckpttool.ops.diff.records import FieldDiff, TensorDiff
from ckpttool.ops.diff.wording import alarms, changed_sections, extent

_FOUND = ("same", "renamed", "cast", "close")


def clauses(
    entries: Sequence[TensorDiff], fields: Sequence[FieldDiff], brevity: Brevity, *, outline: Outline
) -> list[str]:
    tensors = [entry for entry in entries if entry.a and entry.a.name == entry.name]
    found = [entry for entry in tensors if entry.status in _FOUND]
    verb = "is" if len(found) == 1 else "are"
    parts = [f"{len(found):,} of {plural(len(tensors), 'tensor')} {verb} in B{_how(found)}", *alarms(tensors, brevity)]
    if changed := [entry for entry in tensors if entry.status == "changed"]:
        count = f"{len(changed):,}{' more' if found else ''}"
        parts.append(f"{count} with other values{extent(changed)}{_how(changed)}")
    parts += _lost(tensors, brevity, outline)
    if added := sum(entry.status == "added" for entry in entries):
        parts.append(f"{added:,} only in B")
    return [*parts, *changed_sections(fields)]


def _how(tensors: Sequence[TensorDiff]) -> str:
    ways = Counter[str](entry.rearranged for entry in tensors if entry.rearranged).most_common()
    for status, words in (("cast", "cast"), ("close", "within the tolerances")):
        if count := sum(entry.status == status for entry in tensors):
            ways.append((words, count))
    return "".join(f", {count:,}{'' if index else ' of them'} {way}" for index, (way, count) in enumerate(ways))


def _lost(tensors: Sequence[TensorDiff], brevity: Brevity, outline: Outline) -> Iterator[str]:
    words = {"removed": "not found", "reshaped": "of another size", "unchecked": "not compared"}
    kinds = [words.get(entry.status, "found") for entry in tensors]
    if set(kinds) in ({"found"}, {"not found"}):
        return
    modules = outline(tuple(entry.name for entry in tensors), tuple(kinds))
    for kind in words.values():
        if names := [entry.name for entry, each in zip(tensors, kinds, strict=True) if each == kind]:
            yield f"{kind}: {brevity.some(modules.get(kind) or names)}"
