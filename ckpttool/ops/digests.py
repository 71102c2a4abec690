"""The hashes that are kept outside a checkpoint's files: in a list beside them, or as names in the Hub's cache."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpttool.adapters.probe import Probe, shared
from ckpttool.compute.meter import advance
from ckpttool.compute.pool import run_units
from ckpttool.containers.text.files import read_text
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError
from ckpttool.model.limits import DEFAULT_MAX_MEMORY
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import CHUNK_BYTES
from ckpttool.storage.files import exists, is_link, list_folder, open_file
from ckpttool.storage.scratch import scratch

_LIST = re.compile(r"sha256sums?(\.txt)?|.+\.sha256(sum)?", re.IGNORECASE)
_LINES = (  # As sha256sum writes them, and as it does with --tag.
    re.compile(r"\\?(?P<digest>[0-9a-fA-F]{64})(\s+\*?(?P<name>.+))?"),
    re.compile(r"SHA2?-?256 ?\((?P<name>.+)\) ?= (?P<digest>[0-9a-fA-F]{64})"),
)
_CACHED = re.compile(r"(\.\.[/\\])+blobs[/\\](?P<digest>[0-9a-f]{64}|[0-9a-f]{40})")
_GIT_DIGITS = 40


class Digest(NamedTuple):
    file: Path
    expected: str  # SHA-256, or git's SHA-1 for a small file of the Hub's.
    keeper: str  # Where it is recorded, for a message.


def recorded_digests(checkpoint: Checkpoint) -> list[Digest]:
    """Those of its own files; for a folder, also those of all else in it that a list names."""
    own = {file for file in checkpoint.files if not file.is_dir()}
    inside = [checkpoint.path] if checkpoint.path.is_dir() else []
    folders = dict.fromkeys([*inside, *sorted(file.parent for file in own)])
    listed = (digest for folder in folders for digest in _listed_in(folder))
    wanted = [d for d in listed if d.file in own or checkpoint.path in d.file.parents]
    return [digest for digest in (*wanted, *filter(None, map(_cached_as, sorted(own)))) if exists(digest.file)]


def listed_digests(files: Collection[Path], inside: Sequence[Path] = ()) -> list[Digest]:
    """Those that a list beside one of these files, or in a folder of `inside`, has for them."""
    folders = dict.fromkeys([*inside, *(file.parent for file in files)])
    known = [shared(folder, DEFAULT_MAX_MEMORY).once(_by_file) for folder in folders]
    return [by_file[file] for by_file in known for file in files if file in by_file]


def _by_file(folder: Probe) -> dict[Path, Digest]:
    return {digest.file: digest for digest in _listed_in(folder.path)}


def _listed_in(folder: Path) -> Iterator[Digest]:
    names: Sequence[str] = ()
    with suppress(UnreadableError):  # A web server need not list its folders.
        names = list_folder(folder).files
    for name in filter(_LIST.fullmatch, names):
        for line in read_text(folder / name).splitlines():
            if match := next(filter(None, (form.fullmatch(line.strip()) for form in _LINES)), None):
                target = (match["name"] or name.rpartition(".")[0]).replace("\\", "/").removeprefix("./")
                if name.rpartition(".")[0] == target.rpartition("/")[2]:  # Of one file, wherever it then lay.
                    target = name.rpartition(".")[0]
                if target not in (name, "") and ".." not in target.split("/") and not target.startswith("/"):
                    yield Digest(folder / target, match["digest"].lower(), name)


def _cached_as(file: Path) -> Digest | None:
    match = _CACHED.fullmatch(os.readlink(file)) if is_link(file) else None
    return match and Digest(file, match["digest"], "its name in the Hub's cache")


def mismatches(digests: Sequence[Digest], resources: Resources) -> list[CheckpointError]:
    """Reads each file in full."""
    units = {(d.file, len(d.expected) == _GIT_DIGITS): open_file(d.file) for d in digests}
    work = [(blob, is_git) for (_, is_git), blob in units.items()]
    total = sum(blob.size for blob in units.values())
    hashes = run_units(_hash, work, resources, label="hashing files", total_bytes=total, memory_per_thread=CHUNK_BYTES)
    found = dict(zip(units, hashes, strict=True))
    return [
        DamagedError(
            digest.file,
            "digest_mismatch",
            f"it hashes to {actual[:12]}..., and {digest.keeper} says {digest.expected[:12]}...",
            "Copy or download it again",
        )
        for digest in digests
        if (actual := found[digest.file, len(digest.expected) == _GIT_DIGITS]) != digest.expected
    ]


def _hash(unit: tuple[Blob, bool]) -> str:
    blob, is_git = unit
    digest = hashlib.sha1(b"blob %d\0" % blob.size, usedforsecurity=False) if is_git else hashlib.sha256()
    for offset in range(0, blob.size, CHUNK_BYTES):
        chunk = scratch("digest", min(CHUNK_BYTES, blob.size - offset))
        blob.read_into(offset, chunk)
        digest.update(chunk)
        advance(len(chunk))
    return digest.hexdigest()
