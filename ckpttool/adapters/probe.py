"""A path being examined. What one adapter has read of it is kept for the next."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ckpttool.adapters.common.vocabulary import MEDIA_ENDINGS
from ckpttool.containers.detect import HEAD_BYTES, read_document
from ckpttool.containers.document import Document
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.storage.files import Listing, is_folder, list_folder, open_file

T = TypeVar("T")

_MEDIA_IN_ANY_CASE = (*MEDIA_ENDINGS, *map(str.upper, MEDIA_ENDINGS))
_CROWD = 16
_shared: ContextVar[dict[Path, Probe] | None] = ContextVar("shared", default=None)


@contextmanager
def sharing_folders() -> Iterator[None]:
    """For a job that reads many saves and changes nothing. Ten thousand saves would each list their folder."""
    known = _shared.get()
    token = _shared.set({} if known is None else known)
    try:
        yield
    finally:
        _shared.reset(token)


def shared(folder: Path, max_memory: int) -> Probe:
    """Within `sharing_folders`, always the same probe, with its listing and all that was worked out `once`."""
    probe, known = Probe(folder, max_memory), _shared.get()
    return probe if known is None else known.setdefault(folder, probe)


def _without_crowds_of_media(listing: Listing) -> Listing:
    """One of them stays, so that the folder does not seem empty."""
    others = [name for name in listing.files if not name.endswith(_MEDIA_IN_ANY_CASE)]
    if len(listing.files) - len(others) <= _CROWD:
        return listing
    first = next(name for name in listing.files if name.endswith(_MEDIA_IN_ANY_CASE))
    return Listing(tuple(sorted([*others, first])), listing.folders)


class Probe:
    """A file or folder that adapters are asked about. `probe / name` is one inside it."""

    def __init__(self, path: Path, max_memory: int) -> None:
        self.path, self.max_memory = path, max_memory
        self.checkpoint: Checkpoint | None = None  # Once an adapter has read it.
        self._outcome: Document | CheckpointError | None = None
        self._answers: dict[Callable[[Probe], Any], Any] = {}

    def __truediv__(self, name: str) -> Probe:
        return Probe(self.path / name, self.max_memory)

    def once(self, question: Callable[[Probe], T]) -> T:
        """`question(self)`, worked out only the first time: `claims` often needs what `read` needs again."""
        if question not in self._answers:
            self._answers[question] = question(self)
        answer: T = self._answers[question]
        return answer

    @cached_property
    def name(self) -> str:
        """The last part of the path, also when it is given as `.`."""
        return self.path.name if self.path.name not in ("", "..") else os.path.basename(os.path.abspath(self.path))

    @cached_property
    def parent(self) -> Probe:
        return shared(self.path.parent if self.path.name not in ("", "..") else self.path / "..", self.max_memory)

    @cached_property
    def is_folder(self) -> bool:
        return is_folder(self.path)

    @cached_property
    def listing(self) -> Listing:
        """Empty for a file. Pictures and recordings are left out where there are many: every adapter scans this."""
        return _without_crowds_of_media(list_folder(self.path)) if self.is_folder else Listing((), ())

    @cached_property
    def files(self) -> frozenset[str]:
        return frozenset(self.listing.files)

    @cached_property
    def blob(self) -> Blob:
        return open_file(self.path)

    @cached_property
    def head(self) -> bytes:
        """The first bytes. Empty for a folder."""
        return b"" if self.is_folder else self.blob.read(0, HEAD_BYTES)

    def document(self) -> Document:
        """The file in one of the general encodings. Raises what is wrong with it otherwise."""
        if self._outcome is None:
            try:
                self._outcome = read_document(self.blob, self.max_memory)
            except CheckpointError as error:
                self._outcome = error
        if isinstance(self._outcome, CheckpointError):
            raise self._outcome
        return self._outcome

    def document_or_none(self) -> Document | None:
        try:
            return None if self.is_folder else self.document()
        except CheckpointError:
            return None
