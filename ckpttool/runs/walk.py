"""Walking a folder to find its runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.adapters.base import Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs import given_logs
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for, all_adapters
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.history import Log
from ckpttool.model.run import Entry, Run
from ckpttool.runs import naming
from ckpttool.runs.copies import mark_copies
from ckpttool.runs.examine import Candidate, examine
from ckpttool.runs.naming import Pattern
from ckpttool.runs.ordering import in_order
from ckpttool.runs.scores import own_logs_first, read_history, recorded_best, unmatched, with_scores
from ckpttool.runs.series import classify
from ckpttool.storage import removal
from ckpttool.storage.files import Listing, is_link, is_remote, lexists, require_answered

_NEVER_RUNS = {"__pycache__", "node_modules", "site-packages", "wandb", "lost+found", "superseded"}
_NOT_ENTERED_IF_IT_HAS = {"pyvenv.cfg", removal.TRASH_MARK}
_MAX_LINK_HOPS = 40


def main_runs(runs: Sequence[Run]) -> tuple[Run, ...]:
    """Without the folders that only hold an export, or a copy of a surrounding run's best."""
    numbered = {run.path for run in runs if any(entry.kind == "numbered" for entry in run.entries)}
    main = tuple(
        run
        for run in runs
        if run.path in numbered or (any(e.is_own for e in run.entries) and numbered.isdisjoint(run.path.parents))
    )
    return main or tuple(runs)


@dataclass(frozen=True)
class Survey:
    path: Path
    runs: tuple[Run, ...]
    unfinished_prunes: tuple[Path, ...] = ()  # The folders in which a killed prune left work.
    notes: tuple[str, ...] = ()

    @property
    def main_runs(self) -> tuple[Run, ...]:
        return main_runs(self.runs)

    def only_run(self, remedy: str) -> Run | None:
        runs = self.main_runs
        if len(runs) > 1:
            listed = ", ".join(str(run.path) for run in runs[:10]) + (", ..." if len(runs) > 10 else "")
            raise RefusedError(self.path, "several_runs", f"it holds {len(runs):,} runs: {listed}", remedy)
        return runs[0] if runs else None


@dataclass
class _Folder:
    probe: Probe
    members: list[Candidate]
    notes: list[str]


@dataclass
class _Walk:
    patterns: Sequence[Pattern]
    links: list[Path] = field(default_factory=list)
    unfinished_prunes: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def visit(self, folder: Probe, itself: Candidate | None) -> list[_Folder]:
        """The runs in and below a folder. `itself` is the folder read as a checkpoint, if an adapter claims it."""
        own = set(itself.summary.files) if itself and itself.summary else set()
        own_folders = {parent for file in own for parent in file.parents}
        saves = list(_saves(folder))
        taken = {path.relative_to(folder.path).parts[0] for save in saves for path in (save.path, *save.files)}
        candidates: list[Candidate] = []
        below: list[_Folder] = []
        for save in saves:
            inner = Probe(save.path, folder.max_memory)
            if save.files:
                candidates += [] if save.path in own else [examine(inner, folder.path, save)]
            elif save.path not in own_folders:
                candidates += self._subfolder(inner, folder, save, below)
        for name in folder.listing.files:
            if name not in taken and naming.may_hold_tensors(name) and folder.path / name not in own:
                candidates.append(examine(folder / name, folder.path))
        for name in folder.listing.folders:
            if (
                name not in taken
                and name[0] != "."
                and name not in _NEVER_RUNS
                and folder.path / name not in own_folders
            ):
                candidates += self._subfolder(folder / name, folder, None, below)
        # What one checkpoint names as its own part is no second checkpoint.
        parts = {file for each in candidates if not each.entry.is_folder for file in each.entry.files[1:]}
        candidates = [each for each in candidates if each.save is not None or each.entry.path not in parts]
        members, notes = classify([each for each in candidates if _exists(each.entry)], self.patterns)
        if not members:
            self.notes += notes
            return below
        run = _Folder(folder, members, notes)
        return [run, *(each for each in below if not _take_in_best(run, each))]

    def _subfolder(self, folder: Probe, parent: Probe, save: Save | None, below: list[_Folder]) -> list[Candidate]:
        """The folder as a candidate, unless it is a run: the runs in it are added to `below`."""
        try:
            self.prepare(folder)
            if folder.files & _NOT_ENTERED_IF_IT_HAS:
                return []
            is_claimed = adapter_for(folder) is not None
            candidate = examine(folder, parent.path, save) if is_claimed or save else None
            inside = [] if folder.path.is_symlink() else self.visit(folder, candidate)
        except CheckpointError as error:
            if error.cause == "bad_journal":
                raise
            if error.cause != "not_found":
                self.notes.append(str(error))
            return [examine(folder, parent.path, save)] if save or parse_name(folder.name).spans else []
        if candidate is not None and not _holds_a_run(candidate, inside):
            return [candidate]
        below += self.with_final_model(folder, inside) if is_claimed else inside
        # An empty `step_300/` among whole ones is a save that has only begun.
        return [] if inside or candidate or not parse_name(folder.name).spans else [_unclaimed(folder, parent)]

    def prepare(self, folder: Probe) -> None:
        """Note a folder's links, and hide from its listing what a prune has already taken out."""
        listing = folder.listing
        names = (*listing.files, *listing.folders)
        self.links += [folder.path / name for name in names if is_link(folder.path / name)]
        if any(map(removal.is_leftover, names)):
            self.unfinished_prunes.append(folder.path)
            gone = removal.condemned(folder.path, listing.files)
            folder.listing = Listing(
                *(tuple(n for n in each if n not in gone) for each in (listing.files, listing.folders))
            )

    def with_final_model(self, folder: Probe, found: list[_Folder]) -> list[_Folder]:
        final = examine(folder, folder.path)
        final.update(kind="final")
        if not found or found[0].probe is not folder:
            found = [_Folder(folder, [], []), *found]
        found[0].members.append(final)
        return found


def _take_in_best(run: _Folder, inner: _Folder) -> bool:
    """A second callback often keeps the top few of the same model in `best/`. They are the run's best files."""
    if inner.probe.path.parent != run.probe.path or not naming.names_only_the_best(inner.probe.name):
        return False
    models = {each.structure for each in run.members if each.entry.kind == "numbered"} - {None}
    theirs = {each.structure for each in inner.members if each.entry.status == "complete"}
    is_series = all(each.entry.kind != "final" for each in inner.members)
    if not (theirs and theirs <= models and is_series):
        return False
    for each in inner.members:
        each.update(run=run.probe.path, kind="unnumbered" if each.entry.kind == "unnumbered" else "best")
    run.members += inner.members
    return True


def _saves(folder: Probe) -> Iterator[Save]:
    seen: set[Path] = set()
    for adapter in all_adapters():
        for save in adapter.saves(folder):
            if save.path not in seen:
                seen.add(save.path)
                yield save


def _exists(entry: Entry) -> bool:
    """A live job may delete a checkpoint between our listing it and reading it."""
    return lexists(entry.path) or bool(entry.stamps)


def _unclaimed(folder: Probe, parent: Probe) -> Candidate:
    candidate = examine(folder, parent.path)
    candidate.update(status="incomplete", why="it holds no weights that can be read")
    return candidate


def _holds_a_run(folder: Candidate, inside: Sequence[_Folder]) -> bool:
    """Whether a folder that is a model also has checkpoints in it, other than more state of its own step."""
    entries = [member.entry for each in inside for member in each.members if member.entry.is_own]
    if not parse_name(folder.entry.path.name).spans:
        return any(entry.kind == "numbered" for entry in entries)
    if any(entry.kind == "numbered" and entry.position != folder.entry.position for entry in entries):
        return True
    # An experiment's folder may well be called `resnet_ep90`, and then a best or last file in it gives it away.
    is_plainly_a_save = folder.save is not None or naming.names_only_a_checkpoint(folder.entry.path.name)
    return not is_plainly_a_save and any(entry.kind != "numbered" for entry in entries)


def survey(path: Path, max_memory: int, patterns: Sequence[str] = (), metrics_file: Path | None = None) -> Survey:
    return survey_of(Probe(path, max_memory), patterns, metrics_file)


def survey_of(root: Probe, patterns: Sequence[str] = (), metrics_file: Path | None = None) -> Survey:
    """Find the runs in a folder. A folder that is one checkpoint is a run with only a final model."""
    path = root.path
    if not root.is_folder:
        remedy = "Give the folder that holds the checkpoints; `ckpttool inspect` shows one file"
        raise RefusedError(path, "not_a_folder", "this is a file, not a run folder", remedy)
    given = given_logs(metrics_file) if metrics_file is not None else []
    walk = _Walk([Pattern.parse(text) for text in patterns])
    walk.prepare(root)
    itself = examine(root, path) if adapter_for(root) is not None else None
    found = walk.visit(root, itself)
    if itself is not None:
        found = walk.with_final_model(root, found if _holds_a_run(itself, found) else [])
    with suppress(CheckpointError):  # Such as `best.pt` beside the `checkpoints` folder that it points into.
        beside = Listing((), ()) if is_remote(path) else root.parent.listing
        walk.links += [
            link for name in (*beside.files, *beside.folders) if (link := root.parent.path / name).is_symlink()
        ]
    hops = _link_hops([*walk.links, *(file for each in found for m in each.members for file in m.entry.files)])
    runs = tuple(_as_run(each, given, hops) for each in found)
    require_answered(path)
    result = Survey(path, runs, tuple(walk.unfinished_prunes), tuple(walk.notes))
    if given:
        result.only_run("Give the folder of the one whose scores --metrics-file holds")
    return result


def _link_hops(paths: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Each link with each place that it passes through on the way to its target, all as real paths."""
    hops = []
    for path in dict.fromkeys(paths):
        link = place = _real_place(path) if is_link(path) else None
        for _ in range(_MAX_LINK_HOPS):
            if link is None or place is None or not is_link(place):
                break
            with suppress(OSError):
                place = _real_place(place.parent / os.readlink(place))
                hops.append((link, place))
    return hops


def _real_place(path: Path) -> Path:
    """Where a name lies, without following it if it is itself a link."""
    return path.resolve() if path.name in ("", "..") else Path(os.path.realpath(path.parent), path.name)


def _as_run(found: _Folder, given: Sequence[Log], hops: Sequence[tuple[Path, Path]]) -> Run:
    folder = found.probe
    mark_copies(found.members, folder.max_memory)
    entries = in_order([member.entry for member in found.members])
    history = read_history(folder, entries, {member.entry.path: member.summary for member in found.members})
    real = folder.path.resolve()

    def as_listed(place: Path) -> Path:
        return folder.path / place.relative_to(real) if place.is_relative_to(real) else place

    links = tuple((as_listed(link), as_listed(target)) for link, target in hops if target.is_relative_to(real))
    logs, given = own_logs_first(history, given)
    entries = with_scores(entries, logs, given)
    best = recorded_best(entries, history.goals)
    notes = (*found.notes, *(() if history.spare and (given or logs) else history.notes), *unmatched(entries, given))
    return Run(folder.path, tuple(entries), (*given, *logs), history.goals, best, notes, links)
