"""`Store.remove` under the name by which prune knows it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ckpttool.model.run import Stamp
from ckpttool.storage.store import store_of


def remove_remote(folder: Path, whole: Path | None, files: Sequence[Path], stamps: set[tuple[Path, int, int]]) -> None:
    store_of(folder).remove(folder, files if whole is None else [whole], files, [Stamp(*each) for each in stamps])
