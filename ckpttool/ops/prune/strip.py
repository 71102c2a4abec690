"""Taking the optimizer state out of one save: planning it, and doing it so that no kill loses anything."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.adapters.common.filenames import names_data
from ckpttool.compute.hashing import hash_tensors
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry, Stamp
from ckpttool.model.stripped import cannot_strip
from ckpttool.model.tensor import Tensor
from ckpttool.ops.digests import listed_digests
from ckpttool.runs import stripping
from ckpttool.runs.stripping import Stripping
from ckpttool.storage.blobs import MemoryBlob, Slice
from ckpttool.storage.files import is_link, is_same_file, open_file
from ckpttool.storage.local import replacing
from ckpttool.storage.removal import stamp
from ckpttool.storage.store import store_of


@dataclass(frozen=True)
class Strip:
    entry: Entry
    removed: tuple[Path, ...]
    rewritten: tuple[Path, ...]
    bytes: int  # What it frees.
    room: int  # What it needs meanwhile: the size of its largest new file.
    relies_on: tuple[Entry, ...] = field(default=(), repr=False)  # What its training is then resumed from.

    @property
    def path(self) -> Path:
        return self.entry.path


def plan_strip(save: Entry, trash: Path | None, max_memory: int) -> Strip | None:
    """None if there is nothing to free. Raises, with the reason, for a save that cannot be stripped safely."""
    if is_link(save.path):  # Its target is a save in its own right, or lies outside the run.
        return None
    if not store_of(save.path).can_rename:
        raise cannot_strip(
            save.path, "on_a_store", "on remote storage, a save cannot be changed without changing its file time"
        )
    if names_data(save.name):
        raise cannot_strip(
            save.path, "would_change", "without its optimizer state, its name would make it look like data"
        )
    planned = stripping.stripping_of(save, max_memory)
    if planned is None:
        return None
    files = stripping.changed_files(save, planned.changes)
    stamps = [each for each in save.stamps if each.path in files]
    require_unshared(save, stamps, trash)
    new = {path: blob.size for path, blob in planned.changes.items() if blob is not None}
    for digest in listed_digests(new, [save.path] if save.path.is_dir() else []):
        detail = f"{digest.keeper} has the hash of {digest.file.name}, so the stripped file would be taken for damaged"
        raise cannot_strip(digest.file, "hash_listed", detail)
    freed = sum(each.size for each in stamps) - sum(new.values()) - (len(planned.mark[1]) if planned.mark else 0)
    removed = tuple(file for file in files if file not in new)
    return Strip(save, removed, tuple(new), freed, max(new.values(), default=0)) if freed > 0 else None


def has_empty_optimizer(save: Entry, max_memory: int) -> bool:
    """As when a script saves an optimizer that it has just made. The saves before it then have the only state."""
    with suppress(CheckpointError):  # A live job has rotated it away, which applying the plan will notice.
        return all(t.role != "optimizer" for part in stripping.parts_of(save, max_memory) for t in part.tensors)
    return False


def require_unshared(save: Entry, stamps: Sequence[Stamp], trash: Path | None) -> None:
    for each in stamps:
        name = each.path.relative_to(save.run)
        if is_link(each.path):
            raise cannot_strip(each.path, "symbolic_link", f"{name} is a link, so stripping it would free nothing")
        # An interrupted prune may have linked it into the trash already.
        if each.links > 1 + (trash is not None and is_same_file(each.path, trash / name)):
            raise cannot_strip(each.path, "hard_linked", f"{name} has hard links, so stripping it would free nothing")


def carry_out(strip: Strip, trash: Path | None, resources: Resources) -> None:
    """The caller holds the run's lock. Each step leaves whole weights, and the mark explains the steps made so far."""
    save = strip.entry
    _require_as_listed(save, save.stamps)
    planned = stripping.stripping_of(save, resources.max_memory, checksums=True)
    assert planned is not None
    folders = {parent for file in save.files for parent in file.parents if save.run in parent.parents}
    with replacing.keeping_times(sorted(folders)):
        if planned.mark is not None:
            _write_mark(save, *planned.mark)
        for path, contents in planned.changes.items():
            if contents is None:
                files = [file for file in save.files if path in (file, *file.parents)]
                store_of(path).remove(save.run, [path], files, save.stamps, trash)
            else:
                _rewrite(save, planned, path, contents, trash, resources)


def _write_mark(save: Entry, path: Path, text: bytes) -> None:
    """It has the time of the save's newest file, which may be the one that goes."""
    with replacing.drafted(save.run, MemoryBlob(path, text)) as draft:
        replacing.make_like(draft, save.files[-1], max(each.modified_ns for each in save.stamps))
        replacing.put_in_place(draft, path)


def _rewrite(
    save: Entry, planned: Stripping, path: Path, contents: Blob, trash: Path | None, resources: Resources
) -> None:
    def report(done: int) -> None:
        if resources.progress is not None:
            resources.progress(f"stripping {path.name}", done, contents.size)

    with replacing.drafted(save.run, contents, report) as draft:
        _require_same_values(save, planned, path, draft, replace(resources, cluster=None))
        replacing.make_like(draft, path)
        if trash is not None:
            replacing.keep_in_trash(path, trash, path.relative_to(save.run).as_posix())
        _require_as_listed(save, [each for each in save.stamps if each.path == path])
        replacing.put_in_place(draft, path)


def _require_same_values(save: Entry, planned: Stripping, path: Path, draft: Path, resources: Resources) -> None:
    """The file on the disk is read back in full, and held against the original and the original's checksums."""
    written = Slice(path, (file := open_file(draft)).size, file, 0)  # Under the name that it is about to have.
    before, after = (
        stripping.kept_tensors(stripping.parts_after(save, planned, changes, resources.max_memory))
        for changes in ({}, {path: written})
    )
    keys = [key for key, tensor in before.items() if _lies_in(tensor, path)]
    if not after.keys() >= set(keys):
        raise _unfaithful(path)
    old, new = [before[key] for key in keys], [after[key] for key in keys]
    if hash_tensors(old, resources) != hash_tensors(new, resources):  # Hashing also checks each CRC.
        raise _unfaithful(path)


def _lies_in(tensor: Tensor, path: Path) -> bool:
    return tensor.source is not None and any(blob.path == path for blob in tensor.source.blobs())


def _unfaithful(path: Path) -> CheckpointError:
    detail = "the stripped copy does not read back as the original does, so the original stays"
    return RefusedError(path, "verify_failed", detail, "Check the disk, and run prune again")


def _require_as_listed(save: Entry, stamps: Sequence[Stamp]) -> None:
    for then in stamps:
        now = stamp(then.path)
        if now is None or replace(now, links=then.links) != then:
            detail = f"it was to be stripped, but {then.path.name} is not as it was when the plan was made"
            raise RefusedError(save.path, "save_changed", detail, "Run prune again")
