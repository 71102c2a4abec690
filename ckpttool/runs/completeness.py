"""What only a save's surroundings show: that it did not finish, and that a pointer file names it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ckpttool.adapters.common.filenames import numbers_in, stem_of, with_numbers
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import declared_pointers
from ckpttool.containers.text.files import read_text
from ckpttool.model.errors import CheckpointError
from ckpttool.model.run import Entry
from ckpttool.runs.examine import Candidate, with_files

# So many saves in a row that all lack something show that the run has changed, and not that each was cut short.
NEW_NORM = 3
_MARKER = re.compile(r"(?P<name>.+)[-_.](unfinished|incomplete|inprogress|in_progress)")


@dataclass(frozen=True)
class Pointed:
    """A name that a pointer file holds."""

    file: str
    name: str
    is_commit: bool

    def names(self, entry: Entry) -> bool:
        """The path is that of the time of training, so only its end is compared."""
        parts = (entry.path, *(each.path for each in entry.companions))
        return any(self.name in (path.name, stem_of(path.name)) for path in parts)


def read_pointers(folder: Probe) -> list[Pointed]:
    found = []
    for pointer in declared_pointers():
        if pointer.file in folder.files:
            with suppress(CheckpointError):
                names = (name.strip().rstrip("/\\") for name in pointer.names(read_text(folder.path / pointer.file)))
                found += [Pointed(pointer.file, re.split(r"[/\\]", name)[-1], pointer.is_commit) for name in names]
    return found


def with_markers(candidates: Sequence[Candidate], folder: Probe) -> list[Candidate]:
    """A file such as `epoch=2-unfinished` beside `epoch=2.ckpt` belongs to it, and says that it did not finish."""
    markers = {match["name"]: match[0] for name in folder.listing.files if (match := _MARKER.fullmatch(name))}
    found, used = [], set()
    for each in candidates:
        if marker := markers.get(each.entry.path.name) or markers.get(stem_of(each.entry.path.name)):
            marked = each.unfinished(f"{marker} lies beside it")
            each = replace(marked, entry=with_files(marked.entry, [folder.path / marker]))
            used.add(folder.path / marker)
        found.append(each)
    return [each for each in found if each.entry.path not in used]


def judged_by_siblings(ordered: Sequence[Candidate], pointers: Sequence[Pointed]) -> list[Candidate]:
    """The saves, oldest first, with those marked incomplete that lie past a commit or lack a part."""
    series: dict[str, list[Candidate]] = {}
    for each in ordered:
        if each.entry.kind == "numbered" and each.entry.status == "complete":
            series.setdefault(each.entry.series, []).append(each)
    reasons: dict[Path, str] = {}
    for saves in series.values():
        committed = _committed_count(saves[0].entry, pointers)
        reasons |= dict(_lacking_a_part(saves) if committed is None else _past_the_commit(saves, *committed))
    return [each.unfinished(reasons[each.entry.path]) if each.entry.path in reasons else each for each in ordered]


def _shape(name: str) -> str:
    return with_numbers(name, dict.fromkeys(numbers_in(name), "N"))


def _committed_count(example: Entry, pointers: Sequence[Pointed]) -> tuple[float, str] | None:
    """The count that a commit file gives for this series, and that file."""
    commits = (each for each in pointers if each.is_commit and _shape(each.name) == _shape(example.path.name))
    return next(((numbers_in(each.name)[-1].value, each.file) for each in commits if numbers_in(each.name)), None)


def _past_the_commit(saves: Sequence[Candidate], count: float, file: str) -> Iterator[tuple[Path, str]]:
    for entry in (each.entry for each in saves):
        if numbers_in(entry.path.name)[-1].value > count:
            yield entry.path, f"{file}, which is written last, names an older save"


def _lacking_a_part(saves: Sequence[Candidate]) -> Iterator[tuple[Path, str]]:
    parts = [_parts_of(each) for each in saves]
    lacking: dict[int, str] = {}
    for part in sorted({part for each in parts for part in each}, reverse=True):
        holders = [index for index, each in enumerate(parts) if part in each]
        lacking |= dict.fromkeys(_missing_it(holders, len(saves)), part)
    for index, part in lacking.items():
        if not _is_marked_finished(saves[index]):
            yield saves[index].entry.path, f"it has no {part}, which the saves before it have"


def _missing_it(holders: Sequence[int], saves: int) -> Iterator[int]:
    """Of so many saves, those in which a part is missed that these have."""
    # A part that only some saves have, such as a replay buffer at every tenth, is not missed in the others.
    if 2 * len(holders) > holders[-1] - holders[0] + 1 and (len(holders) > 1 or saves == 2):
        for holder, next_holder in pairwise([*holders, saves]):
            if len(gap := range(holder + 1, next_holder)) < NEW_NORM:
                yield from gap


def _is_marked_finished(candidate: Candidate) -> bool:
    """A framework's layout has told a finished folder or set of files from an unfinished one already."""
    return candidate.save is not None and (candidate.entry.is_folder or len(candidate.save.files) > 1)


def _parts_of(candidate: Candidate) -> set[str]:
    entry = candidate.entry
    removed = entry.stripped.removed if entry.stripped else ()  # Taken out on purpose, and so not missed.
    beside = (*(each.path for each in entry.companions), *(file for file in removed if entry.path not in file.parents))
    names = [path.relative_to(entry.run).as_posix() for path in beside if path.is_relative_to(entry.run)]
    if entry.is_folder and candidate.summary is not None:
        files = (file for file in (*candidate.summary.files, *removed) if entry.path in file.parents)
        names += [file.relative_to(entry.path).as_posix() for file in files if stem_of(file.name) != file.name]
    return {*map(part_name, names), *["weights"] * entry.has_weights}


def part_name(name: str) -> str:
    """The same for a file in every save. A rank stays, as a save needs all of them."""
    numbers = (n for n in numbers_in(name) if n.meaning != "label" or "-of-" in name)
    return with_numbers(name, dict.fromkeys(numbers, "N"))
