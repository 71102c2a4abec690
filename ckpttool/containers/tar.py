"""Tar members as blobs. The standard library reads the headers; the data is read by range."""

from __future__ import annotations

import posixpath
import tarfile

from ckpttool.containers.compressed import unpacked
from ckpttool.containers.document import parsing
from ckpttool.model.blob import Blob
from ckpttool.model.errors import corrupt, truncated, unsupported
from ckpttool.model.limits import MAX_TENSORS, over_limit
from ckpttool.storage.blobs import slice_of, stream


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def read_members(file: Blob, max_memory: int) -> dict[str, Blob]:
    """The regular files by name, without a leading `./`. The archive may be compressed."""
    archive, members, end = unpacked(file, max_memory), {}, 0
    try:
        with parsing(file.path, "a tar header"), tarfile.open(fileobj=stream(archive), mode="r:") as headers:
            for count, entry in enumerate(headers):
                if count > MAX_TENSORS:
                    raise over_limit(file.path, "the number of tar members", MAX_TENSORS)
                if entry.issparse():
                    raise unsupported(file.path, f"the member {entry.name} is stored sparse")
                if entry.isfile():
                    blob = slice_of(archive, entry.offset_data, entry.size, f"the member {entry.name}")
                    members[posixpath.normpath(entry.name)] = blob
                end = headers.offset
    except tarfile.TarError as error:
        if archive.size % tarfile.BLOCKSIZE or archive.size < end + tarfile.BLOCKSIZE:
            raise truncated(file.path, "the tar archive stops in the middle") from error
        raise corrupt(file.path, f"its tar headers cannot be read ({error})") from error
    # tarfile takes a missing or damaged header for the archive's end.
    if end + 2 * tarfile.BLOCKSIZE > archive.size:
        raise truncated(file.path, "the two empty blocks that end a tar archive are missing")
    if any(archive.read(end, tarfile.BLOCKSIZE)):
        raise corrupt(file.path, f"the tar header at byte {end:,} cannot be read")
    return members
