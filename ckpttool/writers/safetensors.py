"""Writing one safetensors file."""

from __future__ import annotations

import json
from array import array
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate
from json.encoder import encode_basestring
from pathlib import Path
from typing import Any

from ckpttool.containers import manifest
from ckpttool.containers.safetensors import DTYPES, METADATA_KEY, VALUES_PER_ELEMENT
from ckpttool.containers.tree_json import Encoder
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.lazy import Joined, Mapped
from ckpttool.model.limits import MAX_HEADER_BYTES
from ckpttool.model.table import Form
from ckpttool.model.tensor import Tensor, forms_of
from ckpttool.model.ties import tied_groups
from ckpttool.writers.bundle import Bundle, Packaging, cannot_hold, has_frozen, require_plain
from ckpttool.writers.plain_data import foreign_objects
from ckpttool.writers.plan import FilePlan, Piece, Plan, read_back_by_key
from ckpttool.writers.safetensors_check import TENSORS_AT_ONCE, Mark, open_with_library

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_PARTS_KEPT = 12


def plan(bundle: Bundle, destination: Path, packaging: Packaging) -> Plan:
    metadata = merged_metadata(bundle, packaging)
    once = packaging.tied == "once"
    if bundle.whole or has_frozen(bundle.tensors) or (once and tied_groups(bundle.tensors)):
        stored, added = _with_manifest(bundle, once)
        metadata |= added
    else:
        stored = bundle.state  # A flat dict of these tensors, and for this target nothing else.
    file = safetensors_file(destination.name, stored, metadata, bundle.path)
    objects = foreign_objects(bundle.state, "recorded") if bundle.whole else []
    return Plan(path=destination, folder=destination.parent, files=[file], objects=objects)


def merged_metadata(bundle: Bundle, packaging: Packaging) -> dict[str, str]:
    carried = {key: value for key, value in bundle.metadata.items() if key != manifest.METADATA_KEY}
    return {**carried, "format": "pt", **packaging.metadata}


def _with_manifest(bundle: Bundle, once: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors by their keys in the file, and the metadata that says what each is."""
    table = list(bundle.tensors)
    numbers = {tensor: number for number, tensor in enumerate(table)}

    def number_of(tensor: Tensor) -> int:
        if numbers.setdefault(tensor, len(table)) == len(table):  # Such as a dict's key, which has no role or name.
            table.append(tensor)
        return numbers[tensor]

    encoder = Encoder(number_of)
    fields: dict[str, Any] = {"state": encoder.encode(bundle.state)} if bundle.whole else {}
    stored: dict[str, Tensor] = {}
    first_keys: dict[Hashable, str] = {}
    entries, aliases, taken = [], {}, {tensor.name for tensor in bundle.weights}
    for number, tensor in enumerate(table):
        is_listed = number < len(bundle.tensors)
        key = tensor.name if is_listed and tensor.role == "model" else _free_key(tensor, taken)
        first = first_keys.setdefault(tensor.memory or tensor, key)
        entry: dict[str, Any] = {"role": tensor.role, "name": tensor.name if is_listed else None, "key": key}
        if first == key or not (once or not is_listed):
            stored[key] = tensor
            entry |= {"copy_of": first} if first != key else {}
        else:
            entry["key"] = first
            if is_listed and tensor.role == "model":
                aliases[key] = first  # As safetensors.torch.save_model notes them.
        if tensor.attributes:
            entry["attributes"] = encoder.encode(dict(tensor.attributes))
        entries.append(entry)
    if bundle.whole:
        fields["facts"] = encoder.encode(dict(bundle.facts))
    aliases.pop("format", None)
    return stored, {**aliases, manifest.METADATA_KEY: manifest.dumps({"tensors": entries, **fields})}


def _free_key(tensor: Tensor, taken: set[str]) -> str:
    wanted = f"{tensor.role}/{tensor.name.removeprefix(f'{tensor.role}/')}".encode("utf-8", "replace").decode()
    key = wanted
    while key in taken:
        key = f"{wanted}#{len(taken)}" if key == wanted else f"{key}#"
    taken.add(key)
    return key


def safetensors_file(name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], source: Path) -> FilePlan:
    require_plain(source, tensors.values(), "safetensors", _CODES)
    forms = forms_of(tensors.values())
    if unfit := [tensor for key, tensor in tensors.items() if key == METADATA_KEY or not _is_text(key)]:
        raise cannot_hold(source, unfit, "safetensors cannot hold the name", "Change it with --rename")
    if shapeless := {form for form in forms if form.dtype in VALUES_PER_ELEMENT and not form.shape}:
        unfit = [tensor for tensor in tensors.values() if tensor.form in shapeless]
        raise cannot_hold(source, unfit, "safetensors cannot hold packed values with no shape", "Use --to torch")
    if not all(_is_text(text) for pair in metadata.items() for text in pair):
        raise usage("the metadata is not valid Unicode", "Give it as UTF-8")
    # The widest first, so that every tensor is aligned for mmap.
    widths = {form: -(form.dtype.itemsize & -form.dtype.itemsize) for form in forms}
    keys = sorted(tensors, key=lambda key: widths[tensors[key].form])
    offsets = array("Q", accumulate((tensors[key].form.nbytes for key in keys), initial=0))
    pieces, marks, length = _header(keys, tensors, offsets, metadata)
    if length > MAX_HEADER_BYTES:
        detail = f"the header would be {length:,} bytes, and safetensors allows {MAX_HEADER_BYTES:,}"
        raise RefusedError(source, "cannot_hold", detail, "Use --to torch, or select less")
    start = 8 + length
    return FilePlan(
        name=name,
        size=start + offsets[-1],
        pieces=pieces,
        tensors=Mapped(lambda index: (start + offsets[index], tensors[keys[index]]), range(len(keys))),
        check=partial(open_with_library, marks),
        read_back=partial(read_back_by_key, tensors),
    )


def _header(
    keys: Sequence[str], tensors: Mapping[str, Tensor], offsets: Sequence[int], metadata: Mapping[str, str]
) -> tuple[Sequence[Piece], list[Mark], int]:
    """Its pieces, the places between its parts, and its length."""
    described = cache(_described)

    @lru_cache(_PARTS_KEPT)  # A longer header is made twice, and is never held whole.
    def part(first: int) -> bytes:
        return "".join(
            f",{encode_basestring(key)}:{{{described(tensors[key].form)},"
            f'"data_offsets":[{offsets[at]},{offsets[at + 1]}]}}'
            for at, key in enumerate(keys[first : first + TENSORS_AT_ONCE], first)
        ).encode()

    opening = f'{{"{METADATA_KEY}":{_compact(dict(sorted(metadata.items())))}'.encode()
    marks = [Mark(0, len(opening), 0)]
    while (first := marks[-1].tensors) < len(keys):
        after = min(first + TENSORS_AT_ONCE, len(keys))
        marks.append(Mark(after, marks[-1].text + len(part(first)), offsets[after]))
    closing = b"}" + b" " * (-(marks[-1].text + 1) % 8)
    length = marks[-1].text + len(closing)
    ends: list[Piece] = [(0, length.to_bytes(8, "little") + opening), (8 + marks[-1].text, closing)]
    return Joined(ends, Mapped(lambda mark: (8 + mark.text, part(mark.tensors)), marks[:-1])), marks, length


def _described(form: Form) -> str:
    shape = [*form.shape[:-1], *(size * VALUES_PER_ELEMENT.get(form.dtype, 1) for size in form.shape[-1:])]
    return f'"dtype":"{_CODES[form.dtype]}","shape":[{",".join(map(str, shape))}]'


_compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def _is_text(text: str) -> bool:
    """False for lone surrogates, which a pickle or a file name can hold and UTF-8 cannot."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)
