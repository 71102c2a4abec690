"""Where a tree's keys, such as `params.kernel/0.0`, have their values."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from ckpttool.containers.named_files import open_inside
from ckpttool.model.blob import Blob


class Store(Protocol):
    folder: Path

    def get(self, key: str) -> Blob | None:
        """None if there is no such key. Raises if there is, and its bytes are missing."""


class FileStore:
    """Each key is a file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> Blob | None:
        return open_inside(self.folder, key)
