"""The interface of files on their way into a folder of any store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from ckpttool.model.errors import usage
from ckpttool.model.resources import Progress


class Stage(ABC):
    # Whether files are built in this machine's temporary folder and then sent. Build them one at a time if so.
    builds_elsewhere: bool

    @abstractmethod
    def can_undo(self, count: int) -> bool:
        """Whether a commit that replaces or removes `count` files leaves the old ones if it fails."""

    @abstractmethod
    def path(self, name: str) -> Path:
        """The local file in which to write what will be `folder / name`. The writer must sync it."""

    def delegate(self, name: str) -> Path:
        """Where another process, on any node, is to write this file: once, in sequence, and synced before `commit`."""
        raise usage("only one process can write to this store at a time", "Write to a disk or a mount")

    @abstractmethod
    def send(self, name: str, progress: Progress | None = None) -> None:
        """Say that a file is finished, so that the room that it takes can be freed. `commit` sends the rest."""

    @abstractmethod
    def commit(self, names: Sequence[str], *, remove: Sequence[str] = (), overwrite: bool = False) -> None:
        """Make these files appear and those in `remove` go. The last name is the one that marks the set as complete."""
