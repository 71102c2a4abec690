"""Having the safetensors library read the header of a file that was just written."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ckpttool.writers.verifying import not_as_written

# The library takes 750 bytes for each tensor of a header, so it is given a long one in parts.
TENSORS_AT_ONCE = 5000
_PARTS_AT_ONCE = 4


class Mark(NamedTuple):
    """A place between two entries of a header."""

    tensors: int  # How many come before it.
    text: int  # In the header, at a comma or the closing brace.
    data: int  # Where the data of those ends.


def open_with_library(marks: Sequence[Mark], path: Path) -> None:
    """`marks` begins after the metadata, and ends after the last tensor."""
    if len(marks) <= _PARTS_AT_ONCE + 1 or not hasattr(os, "SEEK_HOLE"):
        _require_count(path, path, marks[-1].tensors)
        return
    with open(path, "rb") as file, tempfile.TemporaryDirectory() as folder:
        size, opening = int.from_bytes(file.read(8), "little"), file.read(marks[0].text)
        for start, stop in pairwise(marks):
            part = _stand_in(Path(folder, "part"), opening, file.read(stop.text - start.text), start.data, stop.data)
            _require_count(part, path, stop.tensors - start.tensors + 1)
        closing, left = file.read(max(size - marks[-1].text, 0)), os.fstat(file.fileno()).st_size - file.tell()
    if closing.rstrip(b" ") != b"}" or left != marks[-1].data:
        raise not_as_written(path, "its header does not end where its data begins")


def _stand_in(path: Path, opening: bytes, entries: bytes, begin: int, end: int) -> Path:
    """A file with these entries as they are, after one tensor for all before them. Its data is a hole."""
    earlier = f',"{os.urandom(16).hex()}":{{"dtype":"U8","shape":[{begin}],"data_offsets":[0,{begin}]}}'
    header = opening + earlier.encode() + entries + b"}"
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return path


def _require_count(opened: Path, written: Path, count: int) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(opened, "np") as file:  # type: ignore[no-untyped-call, unused-ignore]
            found = len(file.keys())
    except SafetensorError as error:
        raise not_as_written(written, f"the safetensors library says: {error}") from error
    if found != count:
        raise not_as_written(written, f"the safetensors library finds {found:,} tensors of {count:,}")
