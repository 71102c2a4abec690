"""Writing a small file, such as a report, so that it appears whole or not at all."""

from __future__ import annotations

from pathlib import Path

from ckpttool.storage.files import os_errors
from ckpttool.storage.local.steps import write_file
from ckpttool.storage.staging import recover, staging


def write_whole(path: Path, data: bytes, *, overwrite: bool) -> None:
    recover(path.parent)
    with os_errors(path), staging(path.parent) as stage:
        write_file(stage.path(path.name), data)
        stage.commit([path.name], overwrite=overwrite)
