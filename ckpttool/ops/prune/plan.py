"""A plan, and carrying out exactly that plan."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.registry import markers_first
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Doubt, Entry
from ckpttool.ops.prune.decision import Case, Decision
from ckpttool.ops.prune.optimizers import links_to_state
from ckpttool.ops.prune.strip import Strip, carry_out, plan_strip
from ckpttool.runs.evidence import Evidence
from ckpttool.runs.trainings import Training
from ckpttool.storage import removal
from ckpttool.storage.files import files_under, forget, is_dir, is_link, lexists, os_errors
from ckpttool.storage.outages import stops_at_outage
from ckpttool.storage.store import store_of

_DELETE_ALL = Evidence("declared", "delete_all", "--delete-all")


_FREES_NOTHING = ("hard_linked", "symbolic_link")

StripPlanner = Callable[[Entry], Strip | None]


class NotStripped(Doubt):
    """A save that was to lose its optimizer state, and keeps it. Its `path` is the save's own."""

    @property
    def why(self) -> str:
        if self.cause in _FREES_NOTHING:
            return self.reason
        paths = (shlex.quote(each) for each in (str(self.path), f"{self.path}-weights.safetensors"))
        return f"{self.reason}; to keep only its weights: ckpttool convert {' '.join(paths)} --to safetensors"


@dataclass(frozen=True)
class Kept:
    entry: Entry
    reasons: tuple[str, ...]
    training: Training | None = field(default=None, repr=False)
    strip: Strip | None = field(default=None, repr=False)  # It stays without its optimizer state.
    not_stripped: NotStripped | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Deletion:
    entry: Entry
    files: tuple[Path, ...]  # Without those that a kept checkpoint shares.
    bytes: int  # What deleting them frees: nothing for a file that has a hard link which stays.
    evidence: Evidence
    training: Training | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.evidence.level == "doubtful":
            raise ValueError(f"{self.entry.path} cannot be deleted: {self.evidence.reason}")


def _plan_strip(entry: Entry) -> Strip | None:
    return plan_strip(entry, None, DEFAULT_RESOURCES.max_memory)


def steps_of(case: Case, decision: Decision, strip_of: StripPlanner = _plan_strip) -> Iterator[Kept | Deletion]:
    shared = {file for entry in case.run.entries if entry.path in decision.reasons for file in entry.files}
    for entry in case.run.entries:
        training = case.trainings.get(entry.path)
        if entry.path in decision.reasons:
            yield _kept(entry, case, decision, strip_of)
        else:  # Nothing but --delete-all lets a best, last or final file go.
            evidence = training.evidence if training and entry.kind == "numbered" else _DELETE_ALL
            yield Deletion(entry, tuple(file for file in entry.files if file not in shared), 0, evidence, training)


def _kept(entry: Entry, case: Case, decision: Decision, strip_of: StripPlanner) -> Kept:
    choice, training = decision.optimizers, case.trainings.get(entry.path)
    kept = Kept(entry, (*decision.reasons[entry.path], *filter(None, [choice.keeping.get(entry.path)])), training)
    if entry.path not in choice.losing:
        return kept
    try:
        strip = strip_of(entry)
    except CheckpointError as error:
        return replace(kept, not_stripped=NotStripped(entry.path, entry.series, (entry,), error.cause, error.detail))
    for link in links_to_state(entry, strip.removed, strip.rewritten, case.links) if strip else ():
        return replace(kept, reasons=(*kept.reasons, f"resumable: the link {link.name} points to its optimizer state"))
    return replace(kept, strip=strip and replace(strip, relies_on=tuple(choice.losing[entry.path])))


def with_bytes_freed(steps: Sequence[Kept | Deletion]) -> tuple[Kept | Deletion, ...]:
    """A file's bytes are freed with the last of its hard links, and only if all of them go."""
    unlinked: Counter[tuple[int, int]] = Counter()
    seen: set[Path] = set()
    counted: list[Kept | Deletion] = []
    for step in steps:
        if isinstance(step, Deletion):
            freed, going = 0, set(step.files) - seen
            for each in (each for each in step.entry.stamps if each.path in going):
                unlinked[each.inode] += 1
                freed += each.size if each.links <= unlinked[each.inode] else 0
            seen |= going
            step = replace(step, bytes=freed)
        counted.append(step)
    return tuple(counted)


@dataclass(frozen=True)
class PrunePlan:
    path: Path
    steps: tuple[Kept | Deletion, ...]  # Every checkpoint, oldest first within each run.
    trash: Path | None = None
    notes: tuple[Note, ...] = ()
    applied: bool = False
    relied_on: tuple[Entry, ...] = field(default=(), repr=False)
    unfinished_prunes: tuple[Path, ...] = field(default=(), repr=False)
    skipped: tuple[Doubt, ...] = ()  # The series, runs and saves that the rules are not applied to.
    resources: Resources = field(default=DEFAULT_RESOURCES, repr=False, compare=False)

    @property
    def keep(self) -> list[Kept]:
        return [step for step in self.steps if isinstance(step, Kept)]

    @property
    def delete(self) -> list[Deletion]:
        return [step for step in self.steps if isinstance(step, Deletion)]

    @property
    def strip(self) -> list[Strip]:
        """Those of `keep` that lose their optimizer state."""
        return [kept.strip for kept in self.keep if kept.strip is not None]

    @property
    def bytes(self) -> int:
        return sum(deletion.bytes for deletion in self.delete) + sum(strip.bytes for strip in self.strip)

    def to_json(self) -> dict[str, Any]:
        skipped = ("path", "series", "files", "bytes", "cause", "why", "pattern")
        return {
            "keep": [
                {
                    "path": each.entry.path,
                    "reasons": each.reasons,
                    "evidence": each.training and each.training.evidence.level,
                }
                for each in self.keep
            ],
            "delete": [
                {"path": each.entry.path, "files": each.files, "bytes": each.bytes, "evidence": each.evidence.level}
                for each in self.delete
            ],
            "strip": [
                {"path": each.path, "bytes": each.bytes, "removed": each.removed, "rewritten": each.rewritten}
                for each in self.strip
            ],
            "skipped": [{name: getattr(doubt, name) for name in skipped} for doubt in self.skipped],
            "bytes": self.bytes,
            "trash": self.trash,
            "applied": self.applied,
            "notes": self.notes,
        }

    @stops_at_outage
    def apply(self) -> PrunePlan:
        """Carry out this plan, with no second scan. Nothing is deleted if the checkpoints in it have since changed.

        One that cannot be removed or stripped is left whole. The rest go on, and the error comes at the end.
        """
        folders = {*self.unfinished_prunes, *(e.entry.run for e in self.delete), *(e.entry.run for e in self.strip)}
        with ExitStack() as locks:
            for folder in sorted({folder.resolve() for folder in folders}):  # One order, so that two cannot deadlock.
                locks.enter_context(store_of(folder).lock(folder))
            leftovers = [error for folder in sorted(folders) for error in store_of(folder).finish_removals(folder)]
            self._require_unchanged()
            if self.trash is not None and (self.delete or self.strip):
                _open_trash(self.trash, self.path)
            failures = {each.entry.path: error for each in self.delete if (error := self._remove(each))}
            by_room = sorted(self.strip, key=lambda strip: strip.room)  # What frees room comes before what needs it.
            unstripped = {each.path: error for each in by_room if (error := self._strip(each))}
        if failures:
            raise _not_all_done(failures, len(self.delete), "removed")
        if unstripped:
            raise _not_all_done(unstripped, len(self.strip), "stripped")
        for error in leftovers:
            raise error
        return replace(self, applied=True)

    def _remove(self, deletion: Deletion) -> CheckpointError | None:
        entry, store = deletion.entry, store_of(deletion.entry.run)
        if not store.can_lock:  # Another prune may be at work.
            self._require_kept()
        loose = [file for file in deletion.files if set(entry.folders).isdisjoint((file, *file.parents))]
        files = markers_first(deletion.files) if entry.is_folder else deletion.files
        trash = self.trash and self.trash / entry.run.relative_to(self.path)
        try:
            store.remove(entry.run, [*entry.folders, *loose], files, entry.stamps, trash)
        except CheckpointError as error:
            if error.cause == "run_changed":
                raise
            return error
        return None

    def _strip(self, strip: Strip) -> CheckpointError | None:
        try:
            for entry in strip.relies_on:  # Stripping takes time, in which a live job may have replaced it.
                if _stamps_now(entry) != _stamps_then(entry):
                    raise _changed(entry, "was to keep its optimizer state, but has changed")
            carry_out(strip, self.trash and self.trash / strip.entry.run.relative_to(self.path), self.resources)
        except CheckpointError as error:
            return error
        return None

    def _require_unchanged(self) -> None:
        if not self.delete:
            return
        self._require_kept()
        for deletion in self.delete:
            _require_same(deletion.entry)

    def _require_kept(self) -> None:
        forget(self.path)
        for kept in self.keep:
            if kept.entry.status == "complete" and not lexists(kept.entry.path):
                raise _changed(kept.entry, "was to stay, but has been deleted")
        for entry in self.relied_on:
            if _stamps_now(entry) != _stamps_then(entry):
                raise _changed(entry, "was to stay as the good copy, but has changed")


def _not_all_done(failures: dict[Path, CheckpointError], planned: int, verb: str) -> CheckpointError:
    first, done = next(iter(failures.values())), planned - len(failures)
    detail = f"{first.detail}. {done:,} of {planned:,} checkpoints were {verb}, but not {some(list(failures), 5)}"
    return type(first)(first.path, first.cause, detail, first.remedy)


def _stamps_then(entry: Entry) -> set[tuple[Path, int, int]]:
    return {(each.path, each.size, each.modified_ns) for each in entry.stamps}


def _stamps_now(entry: Entry) -> set[tuple[Path, int, int]]:
    inside = (
        file for folder in entry.folders if is_dir(folder) and not is_link(folder) for file in files_under(folder)
    )
    stamps = map(removal.stamp, {*entry.files, *inside})
    return {(each.path, each.size, each.modified_ns) for each in stamps if each is not None}


def _require_same(entry: Entry) -> None:
    """Files that are gone are no obstacle: the training job, or another prune, got there first."""
    if not _stamps_now(entry) <= _stamps_then(entry):
        raise _changed(entry, "was to be deleted, but has been written to")


def _changed(entry: Entry, what: str) -> CheckpointError:
    return RefusedError(entry.path, "run_changed", f"it {what} since the plan was made", "Run prune again")


def _open_trash(trash: Path, root: Path) -> None:
    with os_errors(trash):
        trash.mkdir(parents=True, exist_ok=True)
        if trash.resolve().is_relative_to(root.resolve()):  # Else the next prune would take it for a run.
            (trash / removal.TRASH_MARK).touch()
