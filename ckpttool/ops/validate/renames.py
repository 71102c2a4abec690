"""Finding the renaming that turns the names a checkpoint has into the names that are wanted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckpttool.compute.renaming import Renaming
from ckpttool.model.phrases import plural

Shapes = Mapping[str, tuple[int, ...] | None]
_Edit = tuple[list[str], list[str], list[str], list[str]]
_MAX_RULES = 3
_SAMPLES = 8
_MAX_COMPARED = 5000


def suggest_renaming(have: Shapes, want: Shapes) -> str | None:
    """A sentence with the flags that fix every stray name or every missing one, or most of them."""
    best = find_renaming(have, want)
    if not best:
        return None
    renamed = {best.apply(name): shape for name, shape in have.items()}
    fixed = len(renamed.keys() & want.keys()) - len(have.keys() & want.keys())
    extent = "every name" if renamed.keys() == want.keys() else f"{fixed:,} of the names"
    return f"`ckpttool convert {best.flags()}` would fix {extent}{_other_shapes(renamed, want)}"


def _other_shapes(have: Shapes, want: Shapes) -> str:
    misfits = [
        f"{name} is {list(shape)}, not {list(wanted)}"
        for name, shape in have.items()
        if shape is not None and (wanted := want.get(name)) is not None and wanted != shape
    ]
    if not misfits:
        return ""
    example = f"for example, {misfits[0]}" if misfits[1:] else misfits[0]
    return f", but {plural(len(misfits), 'tensor')} would still have the wrong shape ({example})"


def find_renaming(have: Shapes, want: Shapes) -> Renaming:
    """The rules that `suggest_renaming` names. Empty if none fixes at least half of what could be fixed."""
    best, start = Renaming(), _fitting(Renaming(), have, want)
    score, fixable = start, min(len(have.keys() - want.keys()), len(want.keys() - have.keys()))
    steps = []
    for _ in range(_MAX_RULES):
        previous = best
        for candidate in dict.fromkeys(_next_steps(best, have, want)):
            if score - start < fixable and (fitting := _fitting(candidate, have, want)) > score:
                score, best = fitting, candidate
        if best is previous:
            break
        steps.append((score, best))
    if steps and score - start < fixable:  # Rules that leave a remainder may only be pairing up unrelated layers.
        score, best = steps[0]
    return best if 2 * (score - start) >= fixable else Renaming()


def _fitting(renaming: Renaming, have: Shapes, want: Shapes) -> int:
    renamed = {renaming.apply(name): shape for name, shape in have.items()}
    if len(renamed) < len(have):
        return 0
    return sum(name in want and want[name] in (shape, None) for name, shape in renamed.items())


def _next_steps(so_far: Renaming, have: Shapes, want: Shapes) -> Iterator[Renaming]:
    """Rules read off a few stray names and the missing names that are most like them, the simplest first."""
    renamed = {so_far.apply(name): shape for name, shape in have.items()}
    edits = _nearest_edits(renamed, want)
    for before, old, new, _ in edits:
        if not before and not new and not so_far.unwrap and not so_far.rename:
            yield replace(so_far, strip_prefix=(*so_far.strip_prefix, ".".join(old) + "."))
    if not renamed.keys() <= want.keys():
        yield replace(so_far, unwrap=True)
    rules = [rule for edit in edits if (rule := _rule(*edit))]
    # A prefix is often missing from a model's body, and not from its head.
    sound = "|".join(sorted({re.escape(name.partition(".")[0]) for name in renamed if name in want}))
    rules += [(rf"^(?!({sound})\b)", text) for pattern, text in rules if pattern == "^" and 0 < len(sound) < 80]
    yield from (replace(so_far, rename=(*so_far.rename, rule)) for rule in rules)


def _nearest_edits(have: Shapes, want: Shapes) -> list[_Edit]:
    stray = sorted((name for name in have if name not in want), key=_backwards)
    missing = sorted((name for name in want if name not in have), key=_backwards)[:_MAX_COMPARED]
    edits = []
    for name in stray[: _MAX_COMPARED : max(min(len(stray), _MAX_COMPARED) // _SAMPLES, 1)]:
        options = [_edit(name, other) for other in missing if want[other] in (have[name], None)]
        edits += sorted(options, key=lambda edit: len(edit[1]) + len(edit[2]))[:3]
    return edits


def _backwards(name: str) -> str:
    """Sorted by their ends, two lists of names stay in step whatever their prefixes are."""
    return name[::-1]


def _edit(name: str, other: str) -> _Edit:
    """The parts before the difference, those of each name within it, and those after it."""
    old, new = name.split("."), other.split(".")
    after = _shared_start(old[::-1], new[::-1])
    old, new, end = old[: len(old) - after], new[: len(new) - after], old[len(old) - after :]
    before = _shared_start(old, new)
    return old[:before], old[before:], new[before:], end


def _shared_start(a: list[str], b: list[str]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _rule(before: list[str], old: list[str], new: list[str], after: list[str]) -> tuple[str, str] | None:
    if before and not (old and new):  # An insertion or a removal needs something to hold on to.
        old, new, before = [before[-1], *old], [before[-1], *new], before[:-1]
    source, target = re.escape(".".join(old)), ".".join(new)
    if "=" in target or "\\" in target:
        return None
    start, lead = ("\\.", ".") if before else ("^", "")
    if not after:
        return f"{start}{source}$", lead + target
    return start + (f"{source}\\." if old else ""), lead + (f"{target}." if new else "")
