"""Opening a file that another file names."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath

from ckpttool.containers.detect import stand_in
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError
from ckpttool.storage.files import open_file

_POINTER_SIZES = range(120, 150)


def open_inside(folder: Path, name: str) -> Blob | None:
    """None if there is no such file. The name is judged, and not where a link leads: the Hub's cache is all links."""
    parsed = PureWindowsPath(name)  # Its separators and roots include those of POSIX.
    if not parsed.parts or parsed.anchor or ".." in parsed.parts or not name.isprintable():
        detail = f"the checkpoint names {name!r}, which is not a file inside its folder"
        raise UnreadableError(folder, "external_reference", detail, "Save it again with its files beside it")
    try:
        file = open_file(folder / name)
    except CheckpointError as error:
        if error.cause != "not_found":
            raise
        return None
    # A clone without Git LFS has a short text in each file's place, which would otherwise pass for a cut file.
    fault = stand_in(file, file.read()) if file.size in _POINTER_SIZES else None
    if fault is not None and fault.cause == "git_lfs_pointer":
        raise fault
    return file


def missing_shard(path: Path, what: str) -> DamagedError:
    remedy = "Wait if the checkpoint is still being saved; otherwise copy all of its files again"
    return DamagedError(path, "missing_shard", f"{what} is missing", remedy)
