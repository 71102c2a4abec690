"""The few saves of a very long series that must be opened to find the newest, and whether they settle it.

Names and file times suggest where the newest is, and the contents of the saves that are opened must bear that out.
If they do not, every save is opened.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ckpttool.adapters.common.companions import counter_in, label_of
from ckpttool.adapters.common.filenames import numbers_in, with_numbers
from ckpttool.adapters.common.save_folders import name_kind
from ckpttool.adapters.common.vocabulary import without_digits
from ckpttool.adapters.probe import Probe
from ckpttool.model.errors import CheckpointError
from ckpttool.model.run import Entry, Run
from ckpttool.runs.ordering import written_later
from ckpttool.runs.ranking import newest
from ckpttool.storage.files import files_under

LONG = 256  # A series with no more saves than this is opened whole.
_HIGHEST, _HIGHEST_COMPANIONS, _SPREAD, _LAST_WRITTEN = 48, 4, 12, 8
_SIZE_STEP = math.log(1.005)


@dataclass(frozen=True)
class Shortlist:
    """Of the many names in one folder that differ only in their numbers."""

    opened: frozenset[Path]
    highest: frozenset[Path]  # Every name that was left out has lower numbers than these.
    left_out: frozenset[Path]


@dataclass(frozen=True)
class _Name:
    path: Path
    is_folder: bool
    count: float
    numbers: tuple[float, ...]  # Without scores.


def shortlists(contents: Sequence[tuple[Probe, bool]]) -> list[Shortlist]:
    """`contents` is what one folder holds, each with whether it is a folder."""
    alike: dict[str, list[_Name]] = {}
    for probe, is_folder in contents if len(contents) > LONG else ():
        name, numbers = probe.path.name, numbers_in(probe.path.name)
        counter = counter_in(numbers)
        if counter is not None and (not is_folder or name_kind(name) in ("save", "number")):  # Others may be runs.
            shape = with_numbers(name, {number: "#" for number in numbers if number.meaning != "label"})
            values = tuple(number.value for number in numbers if number.meaning not in ("score", "label"))
            alike.setdefault(shape, []).append(_Name(probe.path, is_folder, counter.value, values))
    long = [names for names in alike.values() if len(names) > LONG]
    leaders = [names for names in long if label_of(names[0].path.name).part is None] or long
    # A companion is opened with its leader. One that only some saves have must not seem to be usual.
    highest = [_highest(names, _HIGHEST if names in leaders else _HIGHEST_COMPANIONS) for names in long]
    counts = {name.count for names in (*highest, *map(_telling, long)) for name in names}
    return [
        Shortlist(
            opened=frozenset(name.path for name in names if name.count in counts),
            highest=frozenset(name.path for name in top),
            left_out=frozenset(name.path for name in names if name.count not in counts),
        )
        for names, top in zip(long, highest, strict=True)
    ]


def _highest(names: Sequence[_Name], count: int) -> list[_Name]:
    """By each number in turn, as any of them may be the one that counts."""
    places = range(len(names[0].numbers))
    return [name for at in places for name in sorted(names, key=lambda n: (n.numbers[at], n.numbers))[-count:]]


def _telling(names: Sequence[_Name]) -> list[_Name]:
    """Some from all along the series, those that were written last, and the highest of each size."""
    names = sorted(names, key=lambda name: name.count)
    looks = [(_look_at(name), name) for name in names]
    last_written = sorted(looks, key=lambda look: look[0][0])[-_LAST_WRITTEN:]
    by_size = {sizes: name for (_, sizes), name in looks}
    return [*names[:: len(names) // _SPREAD], *(name for _, name in last_written), *by_size.values()]


def _look_at(name: _Name) -> tuple[float, Hashable]:
    """When it was written, and roughly the size of each of its files."""
    try:
        files = {file.name: file.stat() for file in (files_under(name.path) if name.is_folder else [name.path])}
    except (OSError, CheckpointError):
        return 0, name.path  # Like no other, so it is opened.
    sizes = ((without_digits(file), math.log1p(status.st_size) // _SIZE_STEP) for file, status in files.items())
    return max((status.st_mtime for status in files.values()), default=0), frozenset(sizes)


def settle_the_newest(lists: Sequence[Shortlist], runs: Sequence[Run], noted: Collection[Path]) -> bool:
    """Whether the saves that were opened leave no room for a newer one. `noted` are those in a doubt that is said."""
    saves = {
        path: entry
        for run in runs
        for entry in run.entries
        for path in (entry.path, *(c.path for c in entry.companions))
    }
    # A last file without a counter may repeat a save that was left out.
    is_placed = all((entry := newest(run)) is None or entry.position is not None for run in runs)
    return is_placed and all(each.opened.isdisjoint(noted) and _is_settled(each, saves) for each in lists)


def _is_settled(shortlist: Shortlist, saves: Mapping[Path, Entry]) -> bool:
    """`saves` are oldest first."""
    if shortlist.opened.isdisjoint(saves):  # Files of data. Folders may hold runs, whatever those opened hold.
        return not any(path.is_dir() for path in shortlist.opened)
    if not shortlist.opened <= saves.keys():
        return False
    whole = [(path, entry) for path, entry in saves.items() if path in shortlist.opened and entry.status == "complete"]
    series: dict[str, list[tuple[Path, Entry]]] = {}
    for path, entry in whole:
        series.setdefault(entry.series if entry.kind == "numbered" else entry.kind, []).append((path, entry))
    return bool(series) and all(_ends_at_the_top(line, shortlist.highest) for line in series.values())


def _ends_at_the_top(line: Sequence[tuple[Path, Entry]], highest: Collection[Path]) -> bool:
    """Whether the contents rise with the names, and the newest that is of use has one of the highest names."""
    entries = [entry for _, entry in line]
    named = [[number or 0 for number in (e.naming.epoch, e.naming.step, e.naming.count)] for e in entries]
    if not all(entry.is_own and entry.has_weights for entry in entries) or written_later(entries):
        return False
    head = next((path for path, entry in reversed(line) if entry.resumable), line[-1][0])
    return head in highest and all(a <= b for a, b in pairwise(named))
