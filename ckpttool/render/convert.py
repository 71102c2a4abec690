"""What a conversion or an average wrote, and what it left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from ckpttool.model.folding import fold
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.ops.convert.records import Conversion, FitAction, FitChange
from ckpttool.render import units
from ckpttool.render.screen import Screen, Styled, Table

_INDENT = 10
_MOST_OBJECTS = 12
_MOST_FITTED = 16
_MOST_RENAMES = 3
_LONGEST_NAME = 70
_BY_FLAG = {"include": "", "target": ""}
_OUTCOMES = {
    "plain": "now plain data, so that loading runs no code (--keep-objects keeps them)",
    "kept": "kept as they were",
    "recorded": "stored as data that runs no code (--to torch --keep-objects restores them)",
}


def show_conversion(screen: Screen, result: Conversion) -> None:
    contents = [result.target, plural(len(result.tensors), "tensor"), units.size(result.bytes)]
    contents += [plural(len(result.outputs), "file")] * (len(result.outputs) > 1) + ["verified"] * result.verified
    verb = Styled("would write ", "warn") if result.dry_run else Styled("wrote ", "good")
    screen.line(verb, Styled(str(result.path), "bold"), f": {', '.join(contents)}")
    for label, text in _details(result):
        screen.labelled(Styled(label, "dim"), text, _INDENT)
    if result.dry_run and result.tensors:
        screen.line()
        groups = fold(result.tensors, lambda tensor: tensor.name, lambda t: (t.role, t.dtype, t.shape))
        rows = [
            (same[0].role, name, same[0].dtype, units.shape(same[0].shape), units.size(sum(t.nbytes for t in same)))
            for name, same in groups
        ]
        screen.table(Table(("role", "name", "dtype", "shape", "size"), rows, right={4}, name=1, split="./"))


def conversion_notes(result: Conversion) -> list[str]:
    """For stderr."""
    classes = list(dict.fromkeys(each.class_name for each in result.objects if each.outcome == "kept"))
    warning = (
        f"warning: the output pickles {some(classes, 4)}, so loading it needs weights_only=False and runs "
        "the code that they name"
    )
    return [*result.notes, *[Note("pickled_objects", warning)] * bool(classes)]


def _details(result: Conversion) -> Iterator[tuple[str, str]]:
    sources = [str(path) for path in result.sources]
    yield "from" if len(sources) == 1 else "mean of", some(sources, 10)
    if result.base:
        yield "base", str(result.base)
    if result.dequantized:
        yield "decoded", some(result.dequantized, 6)
    if result.renamed:
        old, new = next(iter(result.renamed.items()))
        yield "renamed", f"{old} -> {new}" + f" and {len(result.renamed) - 1:,} more" * (len(result.renamed) > 1)
    if result.mapping:
        yield "mapping", str(result.mapping)
    if result.reference:
        yield from _fitting(result)
    if result.cast:
        dtypes = Counter(str(tensor.dtype) for tensor in result.tensors).most_common()
        now = ", ".join(f"{count:,} {dtype}" for dtype, count in dtypes)
        yield "cast", f"{plural(result.cast, 'tensor')}; the output has {now}"
    if result.removed:
        yield "replaces", some([path.name for path in result.removed], 4)
    yield from _labelled("left out", list(_omissions(result)))
    if result.objects:
        lines = [f"{plural(len(result.objects), 'object')}, {_OUTCOMES[result.objects[0].outcome]}:"]
        places: dict[str, list[str]] = {}
        for each in result.objects:
            places.setdefault(each.class_name, []).append(each.where)
        lines += [f"{name} at {some(found, 3)}" for name, found in list(places.items())[:_MOST_OBJECTS]]
        if len(places) > _MOST_OBJECTS:
            lines.append(f"and {len(places) - _MOST_OBJECTS:,} more classes; --json lists them all")
        yield from _labelled("objects", lines)


def _fitting(result: Conversion) -> Iterator[tuple[str, str]]:
    yield "fits", f"{result.reference}{'' if result.fitted else ', with no change'}"
    for action in get_args(FitAction):
        changes = [change for change in result.fitted if change.action == action]
        groups = fold(changes, lambda change: change.name, lambda change: (change.shape, change.former_shape))
        most = _MOST_RENAMES if action == "renamed" else _MOST_FITTED
        lines = [_fit_line(name, members) for name, members in groups[:most]]
        if rest := sum(len(members) for _, members in groups[most:]):
            lines.append(f"and {rest:,} more; --json lists them all")
        yield from _labelled(action, lines)


def _fit_line(name: str, members: Sequence[FitChange]) -> str:
    change = members[0]
    shape, former = change.shape, change.former_shape
    if change.action == "renamed":
        return f"{some([old for old, _ in fold(members, lambda each: each.origin or '')], 1)} -> {name}"
    if change.action == "tied":
        return f"{name}, to {change.origin}"
    if change.action == "dropped":
        return f"{name}, which the reference lacks"
    if shape is None or former is None:
        return f"{name} from the reference: it was missing"
    shapes = f"{units.shape(former)} -> {units.shape(shape)}"
    if change.action == "taken":
        return f"{name} from the reference: {shapes}"
    added = f", {shape[0] - former[0]:,} taken from the reference" * (shape[0] > former[0])
    return f"{name} {shapes}: {plural(min(shape[0], former[0]), 'row')} kept{added}"


def _labelled(label: str, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, line) for index, line in enumerate(lines))


def _brief(name: str) -> str:
    """A callback's tensors may be named after all of its arguments, which would fill the screen."""
    start, slash, _ = name.partition("/")
    return f"{start}/..." if slash and len(name) > _LONGEST_NAME else name


def _omissions(result: Conversion) -> Iterator[str]:
    tensors = [each for each in result.omitted if each.kind == "tensor" and each.reason != "fit-to"]
    for role, reason in dict.fromkeys((each.role, each.reason) for each in tensors):
        own = [each for each in tensors if (each.role, each.reason) == (role, reason)]
        text = f"{plural(len(own), f'{role} tensor')} ({units.size(sum(each.bytes for each in own))})"
        names = f": {some(list(dict.fromkeys(_brief(each.name) for each in own)), 3)}"
        yield text + (_BY_FLAG.get(reason, f", by --{reason}") + names * (reason != "include" or role == "other"))
    for kind in ("value", "file"):
        if listed := [each.name for each in result.omitted if each.kind == kind]:
            yield f"the {kind}{'s' * (len(listed) > 1)} {some(listed, 8)}"
    if any(each.reason == "include" for each in result.omitted) and result.could_hold_state:
        yield "--include all keeps the whole training state"
