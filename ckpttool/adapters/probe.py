"""A path being examined. What one adapter has read of it is kept for the next."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ckpttool.containers.detect import HEAD_BYTES, read_document
from ckpttool.containers.document import Document
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.storage.files import Listing, is_folder, list_folder, open_file

T = TypeVar("T")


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
        return Probe(self.path.parent if self.path.name not in ("", "..") else self.path / "..", self.max_memory)

    @cached_property
    def is_folder(self) -> bool:
        return is_folder(self.path)

    @cached_property
    def listing(self) -> Listing:
        """Empty for a file."""
        return list_folder(self.path) if self.is_folder else Listing((), ())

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
