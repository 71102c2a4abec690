"""What stripping a save changes, found by rehearsal: the save is read as it would be, before anything is written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from ckpttool.adapters.common.companions import label_of, plays_its_part, with_companions
from ckpttool.adapters.common.strip_files import (
    Request,
    holds_only_an_optimizer,
    require_no_weights_in_state,
    unknown_optimizer,
    without_optimizer,
)
from ckpttool.adapters.common.strip_marks import mark_of, mark_text
from ckpttool.adapters.probe import Probe, shared
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.run import Entry
from ckpttool.model.stripped import cannot_strip
from ckpttool.model.tensor import Tensor, files_of
from ckpttool.storage.blobs import MemoryBlob
from ckpttool.storage.failures import from_os_error
from ckpttool.storage.files import Listing, lexists

Changes = Mapping[Path, Blob | None]  # The new contents of each file. None removes it.


class Preview(Probe):
    """A path as it would be after some changes."""

    def __init__(self, path: Path, max_memory: int, changes: Changes) -> None:
        super().__init__(path, max_memory)
        self._changes = changes

    def at(self, path: Path) -> Preview:
        return Preview(path, self.max_memory, self._changes)

    def __truediv__(self, name: str) -> Probe:
        return self.at(self.path / name)

    @property
    def is_removed(self) -> bool:
        return any(self._changes.get(path, path) is None for path in (self.path, *self.path.parents))

    @cached_property
    def parent(self) -> Probe:
        return self.at(super().parent.path) if self._changes else super().parent

    @cached_property
    def listing(self) -> Listing:
        real = shared(self.path, self.max_memory).listing
        here = {path.name: blob for path, blob in self._changes.items() if path.parent == self.path}
        gone = {name for name, blob in here.items() if blob is None}
        files, folders = dict.fromkeys((*real.files, *here)), real.folders
        return Listing(*(tuple(sorted(filterfalse(gone.__contains__, names))) for names in (files, folders)))

    @cached_property
    def blob(self) -> Blob:
        if self.is_removed:
            raise from_os_error(self.path, FileNotFoundError())
        return self._changes.get(self.path) or super().blob


@dataclass(frozen=True)
class Stripping:
    changes: Changes  # A subfolder that holds only an optimizer is removed as one.
    mark: tuple[Path, bytes] | None  # The hidden file to write first.


def stripping_of(save: Entry, max_memory: int, *, checksums: bool = False) -> Stripping | None:
    """None if its optimizer has no state. Raises, with the reason, unless all else is sure to stay as it is."""
    probe = Preview(save.path, max_memory, {})
    leader, parts = read_checkpoint(probe), _parts(save, probe)
    held = _tensors_by_file(parts)
    files = [file for file in save.files if any(tensor.role == "optimizer" for tensor in held.get(file, ()))]
    files += [file for file in (leader.stripped.pending if leader.stripped else ()) if file in save.files]
    if not files:
        return None
    is_one_file = save.files == (save.path,)
    sizes = {tensor.numel for tensor in kept_tensors(parts).values()}
    request = Request(mark_text(leader, save.contents.updates, {}, ()) if is_one_file else None, checksums, sizes)
    changes: dict[Path, Blob | None] = dict.fromkeys(_optimizer_subfolders(save, parts[0], held))
    for file in dict.fromkeys(file for file in files if changes.keys().isdisjoint(file.parents)):
        if len(save.files) > 2 and _is_a_shard(file, held):
            raise cannot_strip(file, "shared_files", "its weights and its optimizer state share the shard files")
        changes[file] = without_optimizer(probe if is_one_file else Probe(file, max_memory), held[file], request)
    for part in parts:
        require_no_weights_in_state(part)
    mark = None if is_one_file else (mark_of(probe).path, _mark_for(save, leader, changes).encode())
    # Removals come first, as they make the room for the rest.
    stripping = Stripping(dict(sorted(changes.items(), key=lambda change: change[1] is not None)), mark)
    _rehearse(save, parts, stripping, max_memory)
    return stripping


def parts_of(save: Entry, max_memory: int) -> list[Checkpoint]:
    return _parts(save, Preview(save.path, max_memory, {}))


def _parts(save: Entry, probe: Preview) -> list[Checkpoint]:
    """The leader with the state that lies beside it, and then each companion that is not read with it."""
    leader = read_checkpoint(probe)
    whole = with_companions(leader, probe) if save.companions else leader
    read = files_of(whole.tensors)
    parts = [whole]
    for each in save.companions:
        label = label_of(each.path.relative_to(save.run).as_posix())
        file = probe.at(each.path)
        if each.path not in read and not label.is_declared and not file.is_removed and lexists(each.path):
            parts.append(read_checkpoint(file))
    return parts


def _tensors_by_file(parts: Sequence[Checkpoint]) -> dict[Path, list[Tensor]]:
    held: dict[Path, list[Tensor]] = {file: [] for part in parts for file in part.files}
    for tensor in (tensor for part in parts for tensor in part.tensors if tensor.source):
        for file in {blob.path for blob in tensor.source.blobs()} if tensor.source else ():
            held.setdefault(file, []).append(tensor)
    return held


def _is_a_shard(file: Path, held: Mapping[Path, Sequence[Tensor]]) -> bool:
    """Whether it has pieces of weights, which only the other files make whole."""
    sources = (tensor.source for tensor in held[file] if tensor.role == "model" and tensor.source)
    return any(blob.path != file for source in sources for blob in source.blobs())


def _optimizer_subfolders(save: Entry, whole: Checkpoint, held: Mapping[Path, Sequence[Tensor]]) -> Iterator[Path]:
    """Those that hold a sharded optimizer and nothing else, as FSDP's `optimizer_0/` does."""
    for folder in sorted({file.parent for file in save.files if file.parent.parent == save.path}):
        files = [file for file in save.files if folder in file.parents]
        is_known = set(files) <= set(whole.files)
        if is_known and holds_only_an_optimizer(folder, [tensor for file in files for tensor in held[file]]):
            yield folder


def changed_files(save: Entry, changes: Changes) -> list[Path]:
    return [file for file in save.files if not changes.keys().isdisjoint((file, *file.parents))]


def _mark_for(save: Entry, leader: Checkpoint, changes: Changes) -> str:
    earlier = leader.stripped.removed if leader.stripped else ()  # By a prune that was interrupted.
    sizes, changed = {stamp.path: stamp.size for stamp in save.stamps}, changed_files(save, changes)
    removed = {file for file in changed if changes.get(file) is None}
    kept = [file for file in save.files if file not in removed and not file.name.startswith(".")]
    # No file has the size -1, so one that an interrupted prune has written again still counts as changed.
    done = dict.fromkeys(earlier or kept[:1] * bool(leader.stripped), -1)
    return mark_text(leader, save.contents.updates, done | {file: sizes[file] for file in changed}, kept)


def parts_after(save: Entry, stripping: Stripping, changes: Changes, max_memory: int) -> list[Checkpoint]:
    """The save as it would be read after these changes, which may be only some of the stripping's."""
    if stripping.mark is not None:
        changes = {**changes, stripping.mark[0]: MemoryBlob(*stripping.mark)}
    return _parts(save, Preview(save.path, max_memory, changes))


def kept_tensors(parts: Sequence[Checkpoint]) -> dict[tuple[Path, str, str], Tensor]:
    return {(part.path, t.role, t.name): t for part in parts for t in part.tensors if t.role != "optimizer"}


def _rehearse(save: Entry, before: Sequence[Checkpoint], stripping: Stripping, max_memory: int) -> None:
    changes = stripping.changes
    for path in changes.keys() & {each.path for each in save.companions}:
        _require_still_a_companion(save, Preview(path, max_memory, changes))
    first_step = dict(list(changes.items())[:1])  # As a kill may leave it.
    for some in (first_step, changes)[len(changes) == 1 :]:
        try:
            after = parts_after(save, stripping, some, max_memory)
        except CheckpointError as error:
            raise _would_change(save, f"could not be read ({error.detail})") from error
        if what := _difference(before, after):
            raise _would_change(save, what)
    for tensor in (tensor for part in after for tensor in part.tensors if tensor.role == "optimizer"):
        raise unknown_optimizer(tensor.source.blobs()[0].path if tensor.source else save.path)
    if after[0].resume_obstacle is None:
        raise unknown_optimizer(save.path)


def _would_change(save: Entry, what: str) -> CheckpointError:
    return cannot_strip(save.path, "would_change", f"without its optimizer state it {what}")


def _difference(before: Sequence[Checkpoint], after: Sequence[Checkpoint]) -> str | None:
    old, new = before[0], after[0]
    if fault := next((f"{p.error.detail}" for part in after for p in part.problems), new.unfinished):
        return f"would be taken for damaged ({fault})"
    for name in ("format", "adapter", "step", "epoch", "log_step", "metrics", "config", "parts", "metadata", "loose"):
        if repr(getattr(old, name)) != repr(getattr(new, name)):  # As text, in which NaN equals NaN.
            return f"would not have the same {name}"
    ours, theirs = ({k: (t.dtype, t.shape) for k, t in kept_tensors(each).items()} for each in (before, after))
    return None if ours == theirs else "would not have the same tensors"


def _require_still_a_companion(save: Entry, file: Preview) -> None:
    label = label_of(file.path.relative_to(save.run).as_posix())
    if label.part is None:  # The newest of its kind would then be left alone, and no longer be told for a companion.
        detail = (
            f"without the other files like {file.name}, the newest would no longer be recognised as part of its save"
        )
        raise cannot_strip(file.path, "unnamed_companion", detail)
    if not file.is_removed:
        after = read_checkpoint(file)
        if not plays_its_part(label, after, (tensor.role for tensor in after.tensors), label_of(save.name)):
            raise _would_change(save, f"would no longer be joined with {file.name}")
