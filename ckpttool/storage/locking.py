"""One process at a time in a folder of any store that can lock."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from ckpttool.storage.store import store_of


def locked(folder: Path) -> AbstractContextManager[None]:
    return store_of(folder).lock(folder)
