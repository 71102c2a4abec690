"""Telling encodings apart by their first bytes, and saying what a file is when it is none of them."""

from __future__ import annotations

from ckpttool.containers import hdf5, nnabla_protobuf
from ckpttool.containers import safetensors as safetensors_file
from ckpttool.containers.document import Document
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, DamagedError, not_a_checkpoint, truncated, unsupported

HEAD_BYTES = 512
ZIP_MAGIC = b"PK\x03\x04"
_OLD_PICKLE_STARTS = (b"(dp", b"(lp", b"}q", b"]q", b"ccollections\n", b"ccopy_reg\n")  # Protocols 0 and 1.
PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", *_OLD_PICKLE_STARTS)
_OTHER_FILES = {
    b"\x1f\x8b": "gzip data; unpack it first",
    b"BZh": "bzip2 data; unpack it first",
    b"\xfd7zXZ": "xz data; unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd data; unpack it first",
}


def read_document(file: Blob, max_memory: int) -> Document:
    """Read a file of tensors in any of the general encodings, whatever its name says."""
    head = file.read(0, HEAD_BYTES)
    if safetensors_file.is_safetensors(head):  # First, as its length can begin like any magic number.
        return safetensors_file.read(file)
    if head.startswith(hdf5.MAGIC):
        return hdf5.read(file, max_memory)
    if head.startswith(nnabla_protobuf.MAGIC):
        return nnabla_protobuf.read(file)

    from ckpttool.containers import zip as zip_archive
    from ckpttool.containers.torch import file as torch_file

    if head.startswith(ZIP_MAGIC):
        members = zip_archive.read_directory(file)
        torch_file.refuse_other_archives(file.path, members)
        if (root := torch_file.zip_root(members)) is not None:
            return torch_file.read_zip(file, members, root, max_memory)
        raise not_a_checkpoint(file.path, "it is a zip archive that torch.save did not write; unpack it first")
    if torch_file.is_legacy(head):
        return torch_file.read_legacy(file, max_memory)
    if head.startswith(PICKLE_STARTS):
        return torch_file.read_plain(file, max_memory)
    raise diagnose(file)


def stand_in(file: Blob, head: bytes) -> DamagedError | None:
    """The error for a file that a failed save, clone or download left in the real one's place."""
    path, text = file.path, head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        remedy = "Wait if it is still being saved; otherwise check that the disk was not full, and copy it again"
        return DamagedError(path, "empty_file", "the file is empty", remedy)
    if text.startswith(b"version https://git-lfs"):
        detail = "this is a Git LFS pointer, not the file that it points to"
        return DamagedError(path, "git_lfs_pointer", detail, "Run `git lfs install && git lfs pull` in the repository")
    if text.startswith(b"<") and any(
        tag in text for tag in (b"<!doctype html", b"<html", b"<head", b"<body", b"<error>")
    ):
        remedy = "Download it again from the file's direct link, signed in if the site needs that"
        return DamagedError(path, "html_page", "this is a web page (HTML), saved in place of the file", remedy)
    return None


def diagnose(file: Blob) -> CheckpointError:
    """Why a file that nothing recognises cannot be read."""
    path, head = file.path, file.read(0, HEAD_BYTES)
    if (error := stand_in(file, head)) is not None:
        return error
    cut_magic = any(magic.startswith(head) for magic in (ZIP_MAGIC, hdf5.MAGIC, b"\x80"))
    if cut_magic or (len(head) <= 8 and head[4:] == bytes(len(head[4:])) and b"\0" in head):
        return truncated(path, f"it has only {len(head)} bytes")
    if head[257:262] == b"ustar":
        return unsupported(path, "this is a tar archive: either it needs unpacking, or torch wrote it before 2017")
    for magic, what in _OTHER_FILES.items():
        if head.startswith(magic):
            return not_a_checkpoint(path, f"it is {what}")
    if not any(head):
        return not_a_checkpoint(path, "it starts with nothing but zeros, which suggests an unfinished download or copy")
    text = head.decode("utf-8", "replace")
    if "\0" not in text and "\ufffd" not in text[:-1]:
        return not_a_checkpoint(path, f"it is a text file, which starts with {text[:24]!r}")
    return not_a_checkpoint(path, f"its contents are in no known format (they start {head[:24]!r})")
