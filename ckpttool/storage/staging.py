"""Writing files to any store so that they appear whole or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ckpttool.storage.stage import Stage
from ckpttool.storage.store import store_of


def staging(folder: Path, names: Sequence[str] = ()) -> AbstractContextManager[Stage]:
    return store_of(folder).stage(folder, names)


def recover(folder: Path) -> list[str]:
    return list(store_of(folder).recover(folder))
