"""From the loop's objects to the files of a checkpoint."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.containers.safetensors import DTYPES
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import tied_groups
from ckpttool.storage import crc
from ckpttool.training import parts
from ckpttool.training.snapshot import Snapshot
from ckpttool.training.values import to_tree
from ckpttool.writers import safetensors
from ckpttool.writers.bundle import Bundle, Packaging
from ckpttool.writers.emit import emit
from ckpttool.writers.plan import FilePlan, Plan, copied_file
from ckpttool.writers.torch import torch_file

_SAFETENSORS_DTYPES = frozenset(DTYPES.values())


@dataclass(frozen=True)
class Contents:
    weights: Mapping[str, Tensor]
    state: Mapping[str, Any]  # The entries of the state file that come from the loop's objects.


def capture(state: parts.Parts, dicts: Mapping[str, Any], models: Sequence[str], snapshot: Snapshot) -> Contents:
    """`dicts` are the parts' state dicts. The caller seals the snapshot."""
    trees = {name: to_tree(OrderedDict(each) if _is_odd_model(name, each, models) else each, snapshot, name)
             for name, each in dicts.items()}  # fmt: skip
    weights = {}
    for name in models:
        for key, value in list(trees[name].items()):
            if isinstance(value, Tensor) and value.dtype in _SAFETENSORS_DTYPES:  # The rest stay in the state file.
                stored = parts.stored_name(name, key, models)
                weights[stored] = trees[name].pop(key).placed("model", stored, ())
    kinds = {name: kind for name, part in state.items() if (kind := parts.torch_optimizer_kind(part))}
    return Contents(weights, {"models": list(models), "parts": trees, "classes": kinds})


def _is_odd_model(name: str, state_dict: Any, models: Sequence[str]) -> bool:
    """Its mapping would be stored under a tag, out of reach of the weights file."""
    return name in models and type(state_dict) not in (dict, OrderedDict)


def write(
    path: Path, weights: Mapping[str, Tensor], state: Mapping[str, Any], config: Mapping[str, Any], resources: Resources
) -> None:
    """A save that is not sharded. Its folder appears whole or not at all."""
    tensors = tuple(weights.values())
    # Tied tensors are written under every name, for any loader. `whole` adds the manifest that says they are one.
    bundle = Bundle(path=path, tensors=tensors, state=dict(weights), whole=bool(tied_groups(tensors)))
    version = layout.NEWEST_VERSION if "frozen" in state else layout.WHOLE_VERSION
    packaging = Packaging(metadata={layout.MARK: str(version)})
    tree = {layout.MARK: version, **state, "checksums": _checksums(tensors, resources)}
    files = [*safetensors.plan(bundle, path / layout.WEIGHTS_FILE, packaging).files, *_last_files(path, tree, config)]
    emit(Plan(path=path, folder=path, files=files), resources)


def files_beside_shards(
    path: Path, state: Mapping[str, Any], ties: list[list[str]], config: Mapping[str, Any]
) -> list[FilePlan]:
    """Each shard has its own CRC-32, so the state file has none."""
    tree = {layout.MARK: layout.NEWEST_VERSION, **state, "shards": {"ties": ties}, "checksums": {}}
    return _last_files(path, tree, config)


def _last_files(path: Path, tree: Mapping[str, Any], config: Mapping[str, Any]) -> list[FilePlan]:
    config_file = copied_file(layout.CONFIG_FILE, f"{json.dumps(config, indent=2)}\n".encode())
    return [config_file, torch_file(layout.STATE_FILE, tree, path, False)[0]]


def _checksums(tensors: Sequence[Tensor], resources: Resources) -> dict[str, int]:
    found = dict.fromkeys((tensor.name for tensor in tensors), 0)
    for index, (value, size) in map_spans(_crc_of_span, [Row((t,)) for t in tensors], resources, "computing CRCs"):
        found[tensors[index].name] = crc.combine(found[tensors[index].name], value, size)
    return found


def _crc_of_span(span: Span) -> tuple[int, int]:
    value = 0
    for _, (chunk,) in span.chunks():
        value = crc.crc32(chunk, value)
    return value, (span.stop - span.start) * span.row.width
