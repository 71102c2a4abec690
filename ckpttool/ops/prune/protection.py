"""What stays whatever the rules say. Everything here is a pure function: it reads no file and no clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from ckpttool.adapters.common.filenames import has_checkpoint_ending, special_kind
from ckpttool.compute.selection import matches
from ckpttool.model.errors import CheckpointError, DamagedError, MalformedError
from ckpttool.model.phrases import some
from ckpttool.model.run import Entry, Run
from ckpttool.ops.prune.links import Link
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.rules import Keep
from ckpttool.runs.completeness import part_name

_BY_KIND = {
    "best": "a best file",
    "last": "a last file",
    "final": "the final model",
    "unnumbered": "not in a numbered series",
}
# Only these say for certain that data is gone. A lost index can be copied again, and a Git LFS pointer pulled.
_DATA_IS_LOST = ("truncated", "empty_file", "crc_mismatch", "html_page", "missing_shard")
_NEARLY_ALL = 0.98
_ADDED_LATER_NS = 600 * 10**9


def protected(run: Run, policy: Policy) -> Iterator[Keep]:
    for entry in run.entries:
        yield from (Keep(entry, f"pinned by {glob}") for glob in policy.pin if is_pinned(entry, glob))
        if entry.kind in _BY_KIND and (entry.kind == "unnumbered" or not policy.delete_all):
            yield Keep(entry, _BY_KIND[entry.kind])
        if policy.delete_all:
            continue
        if entry.path in run.pointed:
            yield Keep(entry, f"{run.pointed[entry.path]} names it")
        if metric := run.recorded_best.get(entry.path):
            yield Keep(entry, f"the run's recorded best by {metric}")
        elif entry.path in run.recorded_best and entry.path not in run.pointed:
            yield Keep(entry, "the run's own records point to it")


def is_pinned(entry: Entry, glob: str) -> bool:
    glob = glob.rstrip("/").removeprefix("./")
    paths = (entry.path, *(each.path for each in entry.companions))
    names = (name for path in paths for name in (path.relative_to(entry.run).as_posix(), path.name, path.as_posix()))
    return any(matches(name, glob) for name in names)


def holding_other_files(saves: Sequence[Entry]) -> Iterator[Keep]:
    """Folders with files that are neither their framework's nor in every other whole save of the training."""
    whole = [save for save in saves if save.status == "complete"]
    held = Counter(name for save in whole for name in {part_name(inner) for _, inner in _in_folders(save, save.files)})
    for save in saves:
        is_whole = save.status == "complete"
        # A broken save was not read, or only in part, so any file of its siblings' is taken to be its own.
        suspects = save.contents.other_files if is_whole or save.format else save.files
        needed = max(len(whole), 2) if is_whole else 1
        others = [
            inner
            for file, inner in _in_folders(save, suspects)
            if held[part_name(inner)] < needed or (is_whole and _is_a_model_added(save, file, inner))
        ]
        if others and (whole or save.format):
            names = dict.fromkeys("".join(inner.partition("/")[:2]) for inner in others)
            yield Keep(save, f"it also holds {some(list(names))}")


def _in_folders(save: Entry, files: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    for folder in save.folders:
        yield from ((file, file.relative_to(folder).as_posix()) for file in files if folder in file.parents)


def _is_a_model_added(save: Entry, file: Path, inner: str) -> bool:
    """That every save has one does not make it the save's own: somebody may have exported each of the last two."""
    if not has_checkpoint_ending(file.name):
        return False
    times = {stamp.path: stamp.modified_ns for stamp in save.stamps}
    saved = max((times.get(each, 0) for each in save.contents.weight_files), default=0)
    return times.get(file, 0) > saved + _ADDED_LATER_NS or any(
        special_kind(each) == "best" for each in inner.split("/")
    )


def spares_broken(entry: Entry, whole: Entry | None, policy: Policy, now: float) -> str | None:
    """Why an incomplete or damaged save stays. `whole` is the smallest whole save of its training."""
    if not policy.delete_broken:
        return "and is deleted only with --delete-broken"
    if now - entry.modified < policy.grace:
        return "but may still be being saved (see --grace)"
    if entry.has_weights and not policy.delete_all:
        return "but its weights are whole"
    if isinstance(entry.error, MalformedError):
        return "but it may just be in a form that ckpttool cannot read"
    if entry.error is not None and _may_be_readable(entry, entry.error):
        return f"but it may just be unreadable here ({entry.error.cause})"
    if not policy.delete_all and _may_be_mendable(entry, whole):
        return "but its weights may still be recoverable"
    return None


def _may_be_readable(entry: Entry, error: CheckpointError) -> bool:
    if isinstance(error, DamagedError):
        return False
    never_began = entry.status == "incomplete" and (not entry.files or error.cause == "not_found")
    return not never_began or error.cause == "permission_denied"


def _may_be_mendable(entry: Entry, whole: Entry | None) -> bool:
    cause = entry.error.cause if entry.error else None
    if not entry.bytes or cause == "crc_mismatch":
        return False
    if cause == "git_lfs_pointer" or whole is None:
        return cause not in _DATA_IS_LOST
    names = {part_name(file.name) for file in whole.contents.weight_files}
    ours, theirs = (sum(s.size for s in each.stamps if part_name(s.path.name) in names) for each in (entry, whole))
    return ours >= theirs * _NEARLY_ALL or (not ours and entry.bytes >= whole.bytes * _NEARLY_ALL)


def needed_by_others(run: Run, staying: Container[Path], links: Sequence[Link]) -> Iterator[Keep]:
    """The saves about to go that a link which stays points to or into, or whose files one that stays uses."""
    going = [entry for entry in run.entries if entry.path not in staying]
    owners = {path: e for e in going for path in (e.path, *e.folders, *e.files) if path != run.path}
    for link, target in links:
        owner = next((owners[path] for path in (target, *target.parents) if path in owners), None)
        if owner is not None and link not in owners:
            yield Keep(owner, f"the target of the link {link.name}")
    shared = {file for entry in run.entries if entry.path in staying for file in entry.files}
    for entry in going:
        if entry.path in shared or (entry.folders and not shared.isdisjoint(entry.files)):
            yield Keep(entry, "a checkpoint that stays uses its files")
