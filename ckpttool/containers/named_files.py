"""Opening a file that another file names."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError
from ckpttool.storage.files import open_file


def open_inside(folder: Path, name: str) -> Blob | None:
    """None if there is no such file. The name is judged, and not where a link leads: the Hub's cache is all links."""
    parsed = PureWindowsPath(name)  # Its separators and roots include those of POSIX.
    if not parsed.parts or parsed.anchor or ".." in parsed.parts or not name.isprintable():
        detail = f"the checkpoint names {name!r}, which is no file inside its folder"
        raise UnreadableError(folder, "external_reference", detail, "Save it again with its files beside it")
    try:
        return open_file(folder / name)
    except CheckpointError as error:
        if error.cause != "not_found":
            raise
        return None


def missing_shard(path: Path, what: str) -> DamagedError:
    remedy = "Wait if the checkpoint is still being saved; otherwise copy all of its files again"
    return DamagedError(path, "missing_shard", f"{what} is missing", remedy)
