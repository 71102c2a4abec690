"""Walking a tree, and sorting what each folder holds into saves and series."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from ckpttool.adapters.base import Save
from ckpttool.adapters.common.companions import names_a_part
from ckpttool.adapters.common.filenames import (
    may_hold_tensors,
    names_only_a_checkpoint,
    names_only_the_best,
    numbers_in,
    parse_name,
)
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for, all_adapters
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.run import Doubt, Entry
from ckpttool.runs.completeness import with_markers
from ckpttool.runs.data_files import DataFile, as_data_file, named_as_saves
from ckpttool.runs.examine import Candidate, examine
from ckpttool.runs.patterns import Pattern
from ckpttool.runs.saves import as_saves
from ckpttool.runs.series import sort_into_series
from ckpttool.runs.shortlist import Shortlist, shortlists
from ckpttool.storage import removal
from ckpttool.storage.files import Listing, is_link, lexists
from ckpttool.storage.store import store_of

INSTALLED_CODE = frozenset({"__pycache__", "node_modules", "site-packages"})
NEVER_RUNS = INSTALLED_CODE | {"wandb", "lost+found", "superseded"}
NOT_ENTERED_IF_IT_HAS = {"pyvenv.cfg", removal.TRASH_MARK}
_MAX_DEPTH = 100

# Is shown each checkpoint while its tensors are known, which spares reading it again. It may turn out to be no save.
OnRead = Callable[[Entry, Checkpoint], None]
# What may be or hold a checkpoint, with its framework's word on it, and whether it is a folder to enter.
_Item = tuple[Probe, Save | None, bool]


@dataclass(frozen=True)
class Folder:
    """A folder and the checkpoints in it."""

    probe: Probe
    members: Sequence[Candidate] = ()
    doubts: Sequence[Doubt] = ()
    files: Sequence[Candidate] = ()  # Before companions were joined. Kept only if they may be parts of other saves.


@dataclass
class Walk:
    patterns: Sequence[Pattern]
    needs_only_newest: bool = False  # Then a very long series is opened only in part.
    on_read: OnRead | None = None
    shortlists: list[Shortlist] = field(default_factory=list)
    data_files: list[DataFile] = field(default_factory=list)
    unfinished_prunes: list[Path] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def folders_under(self, root: Probe) -> list[Folder]:
        """A folder that is one checkpoint comes back as a run with only a final model."""
        self._hide_what_was_pruned(root)
        itself = examine(root, root.path) if adapter_for(root) is not None else None
        found = self._visit(root, itself, 0)
        return found if itself is None else _with_final_model(root, found if _holds_a_run(itself, found) else [])

    def _visit(self, folder: Probe, itself: Candidate | None, depth: int) -> list[Folder]:
        """The folder, and those below it. `itself` is the folder read as a checkpoint, if an adapter claims it."""
        candidates: list[Candidate] = []
        below: list[Folder] = []
        data: list[DataFile] = []
        for inner, save, is_folder in self._wanted(list(_contents(folder, itself))):
            if is_folder:
                found, runs = self._subfolder(inner, folder, save, depth + 1)
                candidates += found
                below += runs
            elif save is None and (data_file := self._as_data_file(inner)):
                data.append(data_file)
            else:
                candidates.append(self._examine(inner, folder.path, save))
        saves_after_all = named_as_saves(data, candidates)
        candidates += [examine(folder / each.path.name, folder.path) for each in saves_after_all]
        self.data_files += [each for each in data if each not in saves_after_all]
        files = with_markers(_without_parts_of_others(candidates), folder)
        saves, below = _with_parts_in_subfolders(folder.path, files, below)
        sorting = sort_into_series(saves, self.patterns, folder.path)
        here = Folder(folder, sorting.members, sorting.doubts, files if names_a_part(folder.name) else ())
        return _with_best_subfolders(here, below) if here.members or here.doubts or here.files else below

    def _examine(self, probe: Probe, run: Path, save: Save | None) -> Candidate:
        candidate = examine(probe, run, save)
        if self.on_read is not None and probe.checkpoint is not None:
            self.on_read(candidate.entry, probe.checkpoint)
        return candidate

    def _wanted(self, contents: list[_Item]) -> Iterator[_Item]:
        """Each is let go as it is given, and with it all that was read of it."""
        lists = shortlists([(probe, is_folder) for probe, _, is_folder in contents]) if self.needs_only_newest else []
        self.shortlists += lists
        left_out = {path for each in lists for path in each.left_out}
        contents.reverse()
        while contents:
            if (item := contents.pop())[0].path not in left_out:
                yield item

    def _as_data_file(self, file: Probe) -> DataFile | None:
        return None if any(pattern.match(file.name) for pattern in self.patterns) else as_data_file(file)

    def _subfolder(
        self, folder: Probe, parent: Probe, save: Save | None, depth: int
    ) -> tuple[list[Candidate], list[Folder]]:
        """The folder as a candidate, or else the runs in it."""
        if depth > _MAX_DEPTH:
            self.notes.append(Note("too_deep", f"{folder.path} was not searched: it is over {_MAX_DEPTH} folders deep"))
            return [], []
        try:
            self._hide_what_was_pruned(folder)
            if folder.files & NOT_ENTERED_IF_IT_HAS:
                return [], []
            is_claimed = adapter_for(folder) is not None
            candidate = self._examine(folder, parent.path, save) if is_claimed or save else None
            inside = [] if is_link(folder.path) else self._visit(folder, candidate, depth)
        except CheckpointError as error:
            if error.cause == "bad_journal":
                raise
            self.notes += [Note.of(error)] * (error.cause != "not_found")
            return [examine(folder, parent.path, save)] if save or _is_numbered(folder.name) else [], []
        if candidate is not None and not _holds_a_run(candidate, inside):
            return [candidate], []
        if candidate is None and _is_numbered(folder.name) and not any(each.members for each in inside):
            # An empty `step_300/` among whole ones is a save that has only begun.
            return [examine(folder, parent.path).unfinished("it holds no weights that can be read")], inside
        return [], _with_final_model(folder, inside) if is_claimed else inside

    def _hide_what_was_pruned(self, folder: Probe) -> None:
        """Take out of a folder's listing what an interrupted prune has already condemned."""
        files, folders = folder.listing.files, folder.listing.folders
        if any(map(removal.is_leftover, (*files, *folders))):
            self.unfinished_prunes.append(folder.path)
            gone = store_of(folder.path).condemned(folder.path, files)
            folder.listing = Listing(*(tuple(name for name in each if name not in gone) for each in (files, folders)))


def _is_numbered(name: str) -> bool:
    return bool(parse_name(name).numbers) or name.isdigit() or any(n.meaning == "date" for n in numbers_in(name))


def _contents(folder: Probe, itself: Candidate | None) -> Iterator[_Item]:
    own = set(itself.summary.files) if itself and itself.summary else set()
    own |= {parent for file in own for parent in file.parents}
    saves = {save.path: save for adapter in reversed(all_adapters()) for save in adapter.saves(folder)}
    taken = {path.relative_to(folder.path).parts[0] for save in saves.values() for path in (save.path, *save.files)}
    for path, save in saves.items():
        if path not in own:
            yield folder / path.relative_to(folder.path).as_posix(), save, not save.files
    for name in folder.listing.files:
        if name not in taken and may_hold_tensors(name) and folder.path / name not in own:
            yield folder / name, None, False
    for name in folder.listing.folders:
        if name not in taken and name[0] != "." and name not in NEVER_RUNS and folder.path / name not in own:
            yield folder / name, None, True


def _without_parts_of_others(candidates: Sequence[Candidate]) -> list[Candidate]:
    """What one checkpoint names as its own part is no second checkpoint."""
    parts = {file for each in candidates if not each.entry.is_folder for file in each.entry.files[1:]}
    return [each for each in candidates if (each.save or each.entry.path not in parts) and _exists(each.entry)]


def _exists(entry: Entry) -> bool:
    """A live job may delete a checkpoint between our listing it and reading it."""
    return bool(entry.stamps) or lexists(entry.path)


def _with_parts_in_subfolders(
    run: Path, files: Sequence[Candidate], below: Sequence[Folder]
) -> tuple[list[Candidate], list[Folder]]:
    """Where `models/net_9.pth` and `states/9.state` are one save, their folders are one run: the one above them."""
    shelves = [each for each in below if each.files and each.probe.path.parent == run]
    if len(shelves) + bool(files) > 1:
        lifted = {each.probe.path: [file.having(run=run) for file in each.files] for each in shelves}
        joined = _folders_spanned(as_saves([*files, *chain.from_iterable(lifted.values())])) - {run}
        files = [*files, *(file for folder in sorted(joined & lifted.keys()) for file in lifted[folder])]
        below = [each for each in below if each.probe.path not in joined]
    return as_saves(files), [replace(each, files=()) for each in below if each.members or each.doubts]


def _folders_spanned(saves: Sequence[Candidate]) -> set[Path]:
    pairs = ((save.entry.path.parent, other.path.parent) for save in saves for other in save.entry.companions)
    return {folder for pair in pairs if pair[0] != pair[1] for folder in pair}


def _with_best_subfolders(run: Folder, below: Sequence[Folder]) -> list[Folder]:
    """A second callback often keeps the top few of the same model in `best/`. They are the run's best files."""
    models = {each.entry.contents.structure for each in run.members if each.entry.kind == "numbered"} - {None}
    members, others = list(run.members), []
    for inner in below:
        theirs = {each.entry.contents.structure for each in inner.members if each.entry.status == "complete"}
        is_best = inner.probe.path.parent == run.probe.path and names_only_the_best(inner.probe.name)
        if is_best and theirs and theirs <= models and all(each.entry.kind != "final" for each in inner.members):
            members += [
                each.having(run=run.probe.path, kind="unnumbered" if each.entry.kind == "unnumbered" else "best")
                for each in inner.members
            ]
        else:
            others.append(inner)
    return [replace(run, members=members), *others]


def _with_final_model(folder: Probe, found: Sequence[Folder]) -> list[Folder]:
    final = examine(folder, folder.path).having(kind="final")
    if found and found[0].probe is folder:
        return [replace(found[0], members=[*found[0].members, final]), *found[1:]]
    return [Folder(folder, [final]), *found]


def _holds_a_run(folder: Candidate, inside: Sequence[Folder]) -> bool:
    """Whether a folder that is a model also has checkpoints in it, other than more state of its own step."""
    entries = [member.entry for each in inside for member in each.members if member.entry.is_own]
    if not parse_name(folder.entry.path.name).numbers:
        return any(entry.kind == "numbered" for entry in entries)
    if any(entry.kind == "numbered" and entry.position != folder.entry.position for entry in entries):
        return True
    # An experiment's folder may well be called `resnet_ep90`, and then a best or last file in it gives it away.
    is_plainly_a_save = folder.save is not None or names_only_a_checkpoint(folder.entry.path.name)
    return not is_plainly_a_save and any(entry.kind != "numbered" for entry in entries)
