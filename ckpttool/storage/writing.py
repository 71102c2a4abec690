"""What a writer asks before it writes to any store."""

from __future__ import annotations

from pathlib import Path

from ckpttool.storage.store import store_of


def require_vacant(path: Path, overwrite: bool) -> None:
    store_of(path).require_vacant(path, overwrite)
