"""Comparing every byte of every file under two paths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.compute.pool import advance, run_units
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, usage
from ckpttool.model.limits import MIB
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.ops.diff_files.explaining import explained
from ckpttool.ops.diff_files.records import FileDifference, FilesDiff
from ckpttool.storage.files import PathLike, as_path, exists, is_folder, is_link, list_folder, open_file, real_path
from ckpttool.storage.outages import stops_at_outage

_CHUNK, _UNIT = 4 * MIB, 256 * MIB


@stops_at_outage
def diff_files(a: PathLike, b: PathLike, *, resources: Resources = DEFAULT_RESOURCES) -> FilesDiff:
    """Check that folder `b` is a copy of `a`, byte for byte. Either may be on a store. Times and modes do not count.

    What differs is named by checkpoint and, where it can be, by tensor. Raises `CheckpointError` if all that could be
    read is the same and something could not be read.
    """
    first, second = as_path(a), as_path(b)
    if is_folder(first) != is_folder(second):
        raise usage(
            "--files compares two folders or two files, and only one is a folder", "Give two folders, or two files"
        )
    ours, theirs = _Tree(first), _Tree(second)
    comparison = _Comparison(ours, theirs)
    comparison.compare(resources)
    differences = sorted(comparison.differences.values(), key=lambda each: each.name)
    if comparison.errors and all(each.status == "unchecked" for each in differences):
        raise comparison.errors[0]
    same = [blob.size for name, (blob, _) in comparison.pairs.items() if name not in comparison.differences]
    notes = [Note("no_files", f"neither {first} nor {second} holds a file")] * (not same and not differences)
    if ours.real_root == theirs.real_root:
        notes.append(Note("same_place", f"{first} and {second} are one and the same, so neither is a copy"))
    files = tuple(explained(first, second, differences, resources))
    return FilesDiff(first, second, len(same), sum(same), files, tuple(notes))


class _Tree:
    """Links are followed, as a copy to a store follows them. A file that is given by itself has the name ""."""

    def __init__(self, root: Path) -> None:
        self.real_root = real_path(root)
        self.files: dict[str, Path] = {}
        self.unlisted: dict[str, CheckpointError] = {}  # By the folder's name, with its slash.
        if is_folder(root):
            self._add(root, "", ())
        else:
            self.files[""] = root

    def _add(self, folder: Path, prefix: str, above: tuple[Path, ...]) -> None:
        try:
            listing = list_folder(folder)
        except CheckpointError as error:
            self.unlisted[prefix] = error
            return
        self.files |= {prefix + name: folder / name for name in listing.files}
        above = (*above, real_path(folder))
        for name in listing.folders:
            inner = folder / name
            if is_link(inner) and any(each.is_relative_to(real_path(inner)) for each in above):  # It leads back up.
                self.files[prefix + name] = inner
            else:
                self._add(inner, f"{prefix}{name}/", above)

    def may_have(self, name: str) -> bool:
        return name.startswith(tuple(self.unlisted))


@dataclass
class _Comparison:
    ours: _Tree
    theirs: _Tree
    pairs: dict[str, tuple[Blob, Blob]] = field(default_factory=dict)  # Those of equal size.
    differences: dict[str, FileDifference] = field(default_factory=dict)
    errors: list[CheckpointError] = field(default_factory=list)

    def compare(self, resources: Resources) -> None:
        for name, error in (*self.ours.unlisted.items(), *self.theirs.unlisted.items()):
            self._unchecked(name, error)
        for name in self.ours.files | self.theirs.files:
            self._by_name_and_size(name)
        total = sum(blob.size for blob, _ in self.pairs.values())
        outcomes = run_units(
            _first_difference, _units(self.pairs), resources,
            label="comparing", total_bytes=total, memory_per_thread=2 * _CHUNK,
        )  # fmt: skip
        for name, outcome in outcomes:
            if isinstance(outcome, CheckpointError):
                self._unchecked(name, outcome)
            elif outcome is not None:
                why = f"the same size, but different from byte {outcome:,} on"
                self.differences.setdefault(name, FileDifference(name, "different", why))

    def _by_name_and_size(self, name: str) -> None:
        a, b = self.ours.files.get(name), self.theirs.files.get(name)
        if a is None or b is None:
            if not (self.ours if a is None else self.theirs).may_have(name):
                self.differences[name] = FileDifference(name, "extra" if a is None else "missing")
        elif _leads_to_no_file(a) or _leads_to_no_file(b):
            if not (_leads_to_no_file(a) and _leads_to_no_file(b) and a.readlink() == b.readlink()):
                self.differences[name] = FileDifference(name, "different", "one is a link that leads to no file")
        elif self._leads_to_the_original(b):
            self.differences[name] = FileDifference(name, "different", "it is a link into the original, not a copy")
        else:
            self._by_size(name, a, b)

    def _leads_to_the_original(self, b: Path) -> bool:
        """Such a file is lost with the original."""
        ours, theirs, real = self.ours.real_root, self.theirs.real_root, real_path(b)
        is_in_the_copy = real.is_relative_to(theirs) and theirs.is_relative_to(ours)
        return real.is_relative_to(ours) and not is_in_the_copy

    def _by_size(self, name: str, a: Path, b: Path) -> None:
        try:
            first, second = open_file(a), open_file(b)
        except CheckpointError as error:
            self._unchecked(name, error)
            return
        if first.size == second.size:
            self.pairs[name] = first, second
        else:
            self.differences[name] = FileDifference(name, "different", f"{first.size:,} bytes, and {second.size:,}")

    def _unchecked(self, name: str, error: CheckpointError) -> None:
        self.errors.append(error)
        self.differences.setdefault(name, FileDifference(name, "unchecked", f"{error.path}: {error.detail}"))


def _leads_to_no_file(path: Path) -> bool:
    return is_link(path) and (not exists(path) or is_folder(path))


def _units(pairs: Mapping[str, tuple[Blob, Blob]]) -> Iterator[tuple[str, Blob, Blob, int]]:
    return ((name, a, b, start) for name, (a, b) in pairs.items() for start in range(0, a.size, _UNIT))


def _first_difference(unit: tuple[str, Blob, Blob, int]) -> tuple[str, int | CheckpointError | None]:
    name, a, b, start = unit
    ours, theirs = bytearray(), bytearray()
    for offset in range(start, min(start + _UNIT, a.size), _CHUNK):
        if len(ours) != (size := min(_CHUNK, a.size - offset)):
            ours, theirs = bytearray(size), bytearray(size)
        try:
            a.read_into(offset, memoryview(ours))
            b.read_into(offset, memoryview(theirs))
        except CheckpointError as error:
            return name, error
        advance(size)
        if ours != theirs:
            return name, offset + next(at for at, (x, y) in enumerate(zip(ours, theirs, strict=True)) if x != y)
    return name, None
