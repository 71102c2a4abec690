"""A safetensors file without some of its tensors."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import Any

from ckpttool.containers import manifest
from ckpttool.containers.safetensors import METADATA_KEY
from ckpttool.containers.stripping.spliced import Spliced
from ckpttool.containers.stripping.trees import Where, without
from ckpttool.containers.tree_json import Decoder, Encoder
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.stripped import cannot_strip
from ckpttool.model.tensor import Tensor
from ckpttool.storage.blobs import slice_of


def without_keys(file: Blob, keys: Collection[str]) -> Blob:
    header, start = _header(file)
    return _spliced(file, start, {key: entry for key, entry in header.items() if key not in keys})


def without_places(file: Blob, places: Sequence[Where]) -> Blob:
    """For a file whose manifest holds the state tree, in which the optimizers lie at `places`."""
    header, start = _header(file)
    fields = json.loads(header[METADATA_KEY][manifest.METADATA_KEY])
    table = [Tensor(DType.UINT8, (), None) for _ in fields["tensors"]]  # Only their identities matter.
    kept = {t: entry for t, entry in zip(table, fields["tensors"], strict=True) if entry["role"] != "optimizer"}
    decoder, encoder = Decoder(table), Encoder({tensor: number for number, tensor in enumerate(kept)}.__getitem__)
    try:
        fields["state"] = encoder.encode(without(decoder.decode(fields["state"]), places))
        for entry in (entry for entry in kept.values() if "attributes" in entry):
            entry["attributes"] = encoder.encode(decoder.decode(entry["attributes"]))
        fields["facts"] = encoder.encode({**decoder.decode(fields["facts"]), "optimizers": []})
    except KeyError as error:
        detail = f"other values of {file.path.name} use its optimizer's tensors"
        raise cannot_strip(file.path, "unknown_optimizer", detail) from error
    fields["tensors"] = list(kept.values())
    header[METADATA_KEY][manifest.METADATA_KEY] = manifest.dumps(fields)
    staying = {METADATA_KEY, *(entry["key"] for entry in kept.values())}
    return _spliced(file, start, {key: entry for key, entry in header.items() if key in staying})


def _header(file: Blob) -> tuple[dict[str, Any], int]:
    """With the offset of the data."""
    size = int.from_bytes(file.read(0, 8), "little")
    return json.loads(file.read(8, size)), 8 + size


def _spliced(file: Blob, start: int, header: dict[str, Any]) -> Blob:
    data, position = [], 0
    for key in sorted(header.keys() - {METADATA_KEY}, key=lambda key: header[key]["data_offsets"]):
        begin, end = header[key]["data_offsets"]
        data.append(slice_of(file, start + begin, end - begin, key))
        header[key]["data_offsets"] = [position, position := position + end - begin]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    out = Spliced(file.path)
    out.append(len(text).to_bytes(8, "little") + text)
    for each in data:
        out.append(each)
    return out
