"""Writing the archive that `numpy.savez` does. It holds no pickle, so `numpy.load` opens it as it is."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ckpttool.adapters.frameworks.numpy import ROLE_PREFIXES
from ckpttool.containers.numpy import MAGIC, read_npz
from ckpttool.model.dtypes import BY_NUMPY_CODE, DType
from ckpttool.model.errors import corrupt
from ckpttool.model.lazy import Mapped
from ckpttool.model.limits import DEFAULT_MAX_MEMORY
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import CONTAINERS, children, key_text
from ckpttool.sources.dense import Contiguous
from ckpttool.storage.blobs import MemoryBlob
from ckpttool.storage.files import open_file
from ckpttool.writers.bundle import Bundle, Omission, Packaging, cannot_hold, require_plain
from ckpttool.writers.plan import Pairs, Plan
from ckpttool.writers.zip_archive import Contents, stored_zip

_ALIGNMENT = 64
_LONGEST_KEY = 0xFFFF - len(".npy")


def plan(bundle: Bundle, destination: Path, packaging: Packaging) -> Plan:
    require_plain(bundle.path, bundle.tensors, "npz", set(BY_NUMPY_CODE.values()))
    keys = [_key(tensor) if bundle.whole else tensor.name for tensor in bundle.tensors]
    arrays = dict(zip(keys, bundle.tensors, strict=True))
    if unfit := [t for key, t in zip(keys, bundle.tensors, strict=True) if arrays[key] is not t or not _is_name(key)]:
        raise cannot_hold(bundle.path, unfit, "npz cannot hold the name", "Change it with --rename")
    if bundle.whole:
        arrays |= {key: array for key, array in _progress(bundle).items() if key not in arrays and _is_name(key)}
    records: Contents = Mapped(lambda key: (f"{key}.npy", [_header(arrays[key]), arrays[key]]), list(arrays))
    file = stored_zip(destination.name, records, partial(_read_back, arrays))
    omitted = _values_left_out(bundle, arrays) if bundle.whole else []
    return Plan(path=destination, folder=destination.parent, files=[file], omitted=omitted)


def _key(tensor: Tensor) -> str:
    """With more than the model, a key starts with what tells its role when the file is read again."""
    if tensor.role in ("model", "ema"):
        return f"{'params' if tensor.role == 'model' else 'ema'}/{tensor.name}"
    first, _, rest = tensor.name.partition("/")
    role = ROLE_PREFIXES.get(first, "other") if rest else "other"
    return tensor.name if role == tensor.role else f"{tensor.role}/{tensor.name}"


def _is_name(key: str) -> bool:
    """A zip reader cuts a name at a NUL, and UTF-8 has no lone surrogates."""
    is_text = not any(char == "\0" or "\ud800" <= char <= "\udfff" for char in key)
    return is_text and len(key.encode()) <= _LONGEST_KEY


def _progress(bundle: Bundle) -> dict[str, Tensor]:
    """The step, the epoch and the scores, each as the 0-d array that numpy makes of a number."""
    numbers = {**bundle.facts.get("metrics", {}), **{key: bundle.facts.get(key) for key in ("step", "epoch")}}
    arrays = {}
    for key, number in numbers.items():
        if number is not None:
            is_whole = isinstance(number, int) and abs(number) < 1 << 63
            blob = MemoryBlob(bundle.path, struct.pack("<q" if is_whole else "<d", number))
            arrays[key] = Tensor(DType.INT64 if is_whole else DType.FLOAT64, (), Contiguous(blob, 0, 8), name=key)
    return arrays


def _values_left_out(bundle: Bundle, written: Mapping[str, Tensor]) -> list[Omission]:
    """Each top key of the state under which there is a value that is no tensor, such as a config."""
    omitted = []
    for key, top in children(bundle.state):
        pending, entered = [top], set()
        while pending and isinstance(node := pending[-1], (Tensor, *CONTAINERS, type(None))):
            pending.pop()
            if id(node) not in entered:
                entered.add(id(node))
                pending += [child for _, child in children(node)]
        if pending and not (key in written and isinstance(top, (int, float))):
            omitted.append(Omission("other", key_text(key), "target", kind="value"))
    return omitted


def _header(tensor: Tensor) -> bytes:
    text = f"{{'descr': '{tensor.dtype.numpy}', 'fortran_order': False, 'shape': {tensor.shape}, }}"
    text += " " * (-(len(MAGIC) + 4 + len(text) + 1) % _ALIGNMENT) + "\n"
    return MAGIC + b"\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def _read_back(meant: Mapping[str, Tensor], path: Path) -> Pairs:
    found = read_npz(open_file(path), DEFAULT_MAX_MEMORY).tree
    if found.keys() != meant.keys():
        raise corrupt(path, "it lists other arrays than were written")
    return [(tensor, found[key]) for key, tensor in meant.items()]
