"""What a conversion or an average wrote, and what it left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ckpttool.model.folding import fold
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.ops.convert.operation import Conversion
from ckpttool.render import units
from ckpttool.render.screen import Screen, Styled, Table

_INDENT = 10
_MOST_OBJECTS = 12
_LONGEST_NAME = 70
_BY_FLAG = {"include": "", "target": ""}
_OUTCOMES = {
    "plain": "now plain data, so that loading runs no code (--keep-objects keeps them)",
    "kept": "kept as they were",
    "recorded": "stored as inert records (--to torch --keep-objects restores them)",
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


def _labelled(label: str, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, line) for index, line in enumerate(lines))


def _brief(name: str) -> str:
    """A callback's tensors may be named after all of its arguments, which would fill the screen."""
    start, slash, _ = name.partition("/")
    return f"{start}/..." if slash and len(name) > _LONGEST_NAME else name


def _omissions(result: Conversion) -> Iterator[str]:
    tensors = [each for each in result.omitted if each.kind == "tensor"]
    for role, reason in dict.fromkeys((each.role, each.reason) for each in tensors):
        own = [each for each in tensors if (each.role, each.reason) == (role, reason)]
        text = f"{plural(len(own), f'{role} tensor')} ({units.size(sum(each.bytes for each in own))})"
        names = f": {some(list(dict.fromkeys(_brief(each.name) for each in own)), 3)}"
        yield text + (_BY_FLAG.get(reason, f", by --{reason}") + names * (reason != "include" or role == "other"))
    for kind in ("value", "file"):
        if listed := [each.name for each in result.omitted if each.kind == kind]:
            yield f"the {kind}{'s' * (len(listed) > 1)} {some(listed, 8)}"
    if any(each.reason == "include" for each in result.omitted) and result.could_hold_state:
        yield "--include all carries the whole training state"
