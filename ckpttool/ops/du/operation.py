"""`du`: from some paths to their usage."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ckpttool.adapters.probe import Probe, sharing_folders
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Entry, Run
from ckpttool.ops.du.duplicates import duplicates_among
from ckpttool.ops.du.records import SHARES, BrokenSave, DiskUsage, RunUsage
from ckpttool.ops.du.savings import savings_in
from ckpttool.ops.du.sizes import Sizes, shares_of
from ckpttool.runs.examine import examine
from ckpttool.runs.samples import Sampler
from ckpttool.runs.stripping import parts_of
from ckpttool.runs.survey import Survey, survey
from ckpttool.storage.files import PathLike, as_path, is_folder, is_link, real_path
from ckpttool.storage.outages import stops_at_outage


@stops_at_outage
@sharing_folders()
def du(
    paths: PathLike | Sequence[PathLike] = ".",
    *,
    duplicates: bool = False,
    patterns: Sequence[str] = (),
    resources: Resources = DEFAULT_RESOURCES,
) -> DiskUsage:
    """Say what takes the space under some folders, and what `prune` could free. Nothing is changed.

    `duplicates` also finds the checkpoints that have the same weights, and reads the likely ones in full to be sure.
    """
    given = [paths] if isinstance(paths, (str, os.PathLike)) else paths or ["."]
    roots, notes = _outermost(list(map(as_path, given))), list[Note]()
    patterns = (patterns,) if isinstance(patterns, str) else patterns
    sizes = Sizes(notes)
    for root in roots:
        sizes.add(root)
    headers = _Headers(resources.max_memory)
    surveys = _surveys(roots, patterns, _Progress(resources, "finding checkpoints", sizes.bytes), headers, notes)
    runs = [*(run for found in surveys for run in found.runs), *_single_files(roots, resources)]
    saves = [entry for run in runs for entry in run.entries]
    usages = _usages(runs, sizes.bytes, headers.shares(saves, _Progress(resources, "reading headers", sizes.bytes)))
    return DiskUsage(
        paths=tuple(roots),
        bytes=sum(sizes.bytes.values()),
        files=sizes.files,
        runs=tuple(sorted(usages, key=lambda usage: -usage.bytes)),
        broken=tuple(
            BrokenSave(save.path, save.status, sizes.of(save), save.why) for save in saves if save.status != "complete"
        ),
        policies=tuple(savings_in(surveys, patterns, headers.sampler, resources)),
        duplicates=tuple(duplicates_among(saves, resources, notes)) if duplicates else None,
        notes=tuple(dict.fromkeys(notes)),
    )


def _outermost(paths: Sequence[Path]) -> list[Path]:
    """Nothing counts twice because two of the paths lead to it."""
    real: dict[Path, Path] = {}
    for path in paths:
        is_a_file = not is_folder(path)  # It raises where there is nothing.
        real.setdefault(real_path(path), real_path(path) if is_a_file and is_link(path) else path)
    return [path for place, path in real.items() if real.keys().isdisjoint(place.parents)]


class _Progress:
    """Counts the bytes of the files that have been come to."""

    def __init__(self, resources: Resources, label: str, sizes: Mapping[Path, int]) -> None:
        self.max_memory, self._report, self._label = resources.max_memory, resources.progress, label
        self._left, self._done, self._total = dict(sizes), 0, sum(sizes.values())

    def reach(self, files: Iterable[Path]) -> None:
        self._done += sum(self._left.pop(file, 0) for file in files)
        if self._report is not None:
            self._report(self._label, self._done, self._total)

    def finish(self) -> None:
        self.reach(list(self._left))


class _Watched(Probe):
    """Tells of each path that the search for runs comes to."""

    def __init__(self, path: Path, max_memory: int, reach: Callable[[Iterable[Path]], None]) -> None:
        super().__init__(path, max_memory)
        self._reach = reach

    def __truediv__(self, name: str) -> Probe:
        self._reach([self.path / name])
        return _Watched(self.path / name, self.max_memory, self._reach)


def _surveys(
    roots: Sequence[Path], patterns: Sequence[str], progress: _Progress, headers: _Headers, notes: list[Note]
) -> list[Survey]:
    found = []
    for root in filter(is_folder, roots):
        try:
            found.append(survey(_Watched(root, progress.max_memory, progress.reach), patterns, on_read=headers.see))
            notes += found[-1].notes
        except CheckpointError as error:
            if error.cause == "usage":
                raise
            notes.append(Note.of(error))
    progress.finish()
    return found


def _single_files(roots: Sequence[Path], resources: Resources) -> list[Run]:
    """A checkpoint that is given by its own path is a run of one."""
    saves = (examine(Probe(root, resources.max_memory), root.parent).entry for root in roots if not is_folder(root))
    return [Run(save.path, (save,)) for save in saves if not (save.error and save.error.cause == "not_a_checkpoint")]


class _Headers:
    """Takes what it needs from each checkpoint as the search for runs reads it, so that few are read again."""

    def __init__(self, max_memory: int) -> None:
        self.sampler = Sampler(max_memory)
        self._alone: dict[Path, dict[Path, Counter[str]]] = {}  # A save's shares, unless it gets companions.

    def see(self, entry: Entry, checkpoint: Checkpoint) -> None:
        self.sampler.see(entry, checkpoint)
        self._alone[entry.path] = shares_of(entry, [checkpoint])

    def shares(self, saves: Sequence[Entry], progress: _Progress) -> dict[Path, Counter[str]]:
        shares: dict[Path, Counter[str]] = {}
        for save in saves:
            if save.path in self._alone and not save.companions:
                shares |= self._alone[save.path]
            elif save.format:
                with suppress(CheckpointError):  # It is listed as broken, and its files count as other.
                    shares |= shares_of(save, parts_of(save, progress.max_memory))
            progress.reach(save.files)
        progress.finish()
        return shares


def _usages(runs: Sequence[Run], sizes: Mapping[Path, int], shares: Mapping[Path, Counter[str]]) -> list[RunUsage]:
    held = {run.path: Counter[str]() for run in runs}

    @cache
    def run_above(folder: Path) -> Path | None:
        return next((place for place in (folder, *folder.parents) if place in held), None)

    for file, size in sizes.items():
        if (run := file if file in held else run_above(file.parent)) is not None:
            tensors = shares.get(file, Counter())
            held[run].update({**tensors, "other": size - tensors.total()})
    return [
        RunUsage(
            run.path,
            len(run.entries),
            held[run.path].total(),
            {share: held[run.path][share] for share in SHARES},
            max(entry.modified for entry in run.entries),
        )
        for run in runs
    ]
