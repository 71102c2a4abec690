"""A look at a file of very many parts, at a small share of the cost of reading it. It tells data from a model.

A data set of a million records takes the pickle interpreter half a minute, and a search of its bytes a few
hundredths of a second. Every doubt and every fault gives "read": the glance itself never calls a file damaged.
"""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from ckpttool.containers import hdf5
from ckpttool.containers.detect import PICKLE_STARTS, ZIP_MAGIC
from ckpttool.containers.safetensors import is_safetensors
from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError
from ckpttool.model.limits import MIB
from ckpttool.storage.blobs import slice_of

# read: it is cheap to read, or shows signs of a model. no_arrays: it cannot hold a tensor.
# arrays: it may hold some, and what was looked at shows no sign of a model.
Finding = Literal["read", "no_arrays", "arrays"]

SMALL_BYTES = MIB // 4  # Less than this is read in a tenth of a second, whatever it holds.
_CHEAP_PICKLE_MEMORY = 8 * MIB  # About 200,000 opcodes.
_MANY_PARTS = 1000
_PIECE_BYTES, _END_BYTES, _FIRST_KEYS_BYTES = MIB // 16, 8 * MIB, 4096
_ARRAY_MODULES = (b"torch.", b"numpy.")  # Every tensor that the interpreter can build is spelt with one.
_REMEMBERED = rb"(?:[\x94qr]|'?\np)"  # What follows a string in a pickle, by protocol.
_MODEL_KEYS = [
    re.compile(re.escape(key) + _REMEMBERED)
    for key in (b".weight", b".bias", b"_parameters", b"param_groups", b"state_dict", b"opt_state", b"params")
]
_FIRST_KEYS = re.compile(rb"(?:weights|bias|kernel|model|net)" + _REMEMBERED)  # A corpus has these as words.
_MODEL_PATH = re.compile(rb"(?i)weight|bias|kernel|param|model|layer|optimizer|(?<![a-z])(w|vars|gamma)(?![a-z])")
_ZIP_END = struct.Struct("<4s8xLL2x")
_ZIP64_END = struct.Struct("<4s36xQQ")
_ZIP_ENTRY = struct.Struct("<4s6xH12xL14xL")
_ZIP_HEADER = struct.Struct("<4s22xHH")


def glance(file: Blob, head: bytes, endings: Sequence[str]) -> Finding:
    """`head` is the file's first bytes. `endings` are those of the files that may hold tensors."""
    if file.size < SMALL_BYTES or is_safetensors(head):
        return "read"
    with suppress(CheckpointError, struct.error):
        if head.startswith(PICKLE_STARTS):
            return _of_pickle(file, head)
        if head.startswith(ZIP_MAGIC):
            return _of_zip(file, head, endings)
        if head.startswith(hdf5.MAGIC):
            return "arrays" if hdf5.has_many_names_unlike(file, _MODEL_PATH, _MANY_PARTS) else "read"
    return "read"


def _of_pickle(blob: Blob, head: bytes) -> Finding:
    first = blob.read(0, _PIECE_BYTES)
    has_early_key = _has_model_key(first) or _FIRST_KEYS.search(first, 0, _FIRST_KEYS_BYTES) is not None
    if (has_early_key and _names_arrays(first)) or _is_cheap(blob, head):
        return "read"
    is_whole = blob.read(blob.size - 1) == pickle.STOP  # One that was cut short may have lost its arrays.
    if is_whole and not any(_names_arrays(blob.read(at, MIB + 8)) for at in range(0, blob.size, MIB)):
        return "no_arrays"
    ends = (blob.read(at, _END_BYTES) for at in {0, max(blob.size - _END_BYTES, 0)})
    return "read" if has_early_key or any(map(_has_model_key, ends)) else "arrays"


def _names_arrays(data: bytes) -> bool:
    return any(module in data for module in _ARRAY_MODULES)


def _has_model_key(data: bytes) -> bool:
    return any(key.search(data) for key in _MODEL_KEYS)


def _is_cheap(blob: Blob, head: bytes) -> bool:
    """A pickle of a few large arrays is, whatever its size: they stay in the file."""
    from ckpttool.containers.pickle.machine import PickleMachine
    from ckpttool.containers.torch.file import is_legacy

    machine = PickleMachine(blob, _CHEAP_PICKLE_MEMORY)
    try:
        for _ in range(4 if is_legacy(head) else 1):  # Three small pickles come before a legacy file's own.
            machine.load()
    except CheckpointError as error:
        return error.cause != "memory_limit"
    return True


def _of_zip(file: Blob, head: bytes, endings: Sequence[str]) -> Finding:
    if _has_model_key(head):
        return "read"
    directory = _zip_directory(file)
    if b"/data.pkl" in directory:
        main = _stored_record(file, directory, directory.index(b"/data.pkl"))
        return "read" if main is None or main.size < SMALL_BYTES else _of_pickle(main, b"")
    if directory.count(b"PK\x01\x02") < _MANY_PARTS:
        return "read"
    if not any(ending.encode() in directory for ending in endings):
        return "no_arrays"
    return "read" if _MODEL_PATH.search(directory[:MIB] + directory[-MIB:]) else "arrays"


def _zip_directory(file: Blob) -> bytes:
    """Undecoded. Empty where the archive does not end in the usual way."""
    tail = file.read(file.size - _ZIP64_END.size - 20 - _ZIP_END.size)
    magic, size, start = _ZIP_END.unpack(tail[-_ZIP_END.size :])
    if tail.startswith(b"PK\x06\x06"):
        _, size, start = _ZIP64_END.unpack_from(tail)
    return file.read(start, size) if magic == b"PK\x05\x06" and size <= 128 * MIB and start < file.size else b""


def _stored_record(file: Blob, directory: bytes, within_name: int) -> Blob | None:
    """The record whose name lies at this place in the directory. None if it is compressed."""
    magic, method, size, start = _ZIP_ENTRY.unpack_from(directory, directory.rfind(b"PK\x01\x02", 0, within_name))
    if magic != b"PK\x01\x02" or method or start >= file.size:
        return None
    _, name_size, extra_size = _ZIP_HEADER.unpack(file.read(start, _ZIP_HEADER.size))
    return slice_of(file, start + _ZIP_HEADER.size + name_size + extra_size, size, "the pickle")
