"""From the loop's objects to the three files of a checkpoint."""

from __future__ import annotations

import json
import pickle
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.containers.safetensors import DTYPES
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor, tied_groups
from ckpttool.storage import crc
from ckpttool.training import parts
from ckpttool.training.randomness import random_state
from ckpttool.training.snapshot import Snapshot
from ckpttool.training.values import to_tree
from ckpttool.writers import safetensors
from ckpttool.writers.bundle import Bundle, Packaging
from ckpttool.writers.emit import emit
from ckpttool.writers.plan import Plan, copied_file
from ckpttool.writers.torch import torch_file

_SAFETENSORS_DTYPES = frozenset(DTYPES.values())


@dataclass(frozen=True)
class Contents:
    weights: Mapping[str, Tensor]
    state: Mapping[str, Any]  # The entries of the state file that come from the loop's objects.


def capture(state: parts.State, dicts: Mapping[str, Any], snapshot: Snapshot) -> Contents:
    """`dicts` are the parts' state dicts."""
    models = parts.model_names(state, dicts)
    trees = {name: to_tree(OrderedDict(each) if _is_odd_model(name, each, models) else each, snapshot, name)
             for name, each in dicts.items()}  # fmt: skip
    snapshot.seal()
    weights = {}
    for name in models:
        for key, value in list(trees[name].items()):
            if isinstance(value, Tensor) and value.dtype in _SAFETENSORS_DTYPES:  # The rest stay in the state file.
                stored = f"{name}.{key}" if len(models) > 1 else key
                weights[stored] = trees[name].pop(key).placed("model", stored, ())
    kinds = {name: kind for name, part in state.items() if (kind := parts.torch_optimizer_kind(part))}
    return Contents(weights, {"models": models, "parts": trees, "classes": kinds})


def _is_odd_model(name: str, state_dict: Any, models: Sequence[str]) -> bool:
    """Its mapping would be stored under a tag, out of reach of the weights file."""
    return name in models and type(state_dict) not in (dict, OrderedDict)


def capture_rank(state: parts.State, dicts: Mapping[str, Any], *, is_alone: bool) -> dict[str, Any]:
    """What may differ from rank to rank, in a form that can be sent to rank 0."""
    snapshot = Snapshot(copy=True)
    own = [] if is_alone else [name for name, part in state.items() if not parts.is_replicated(name, part)]
    rng = to_tree(random_state(), snapshot, "rng")
    trees = {name: to_tree(dicts[name], snapshot, name) for name in own}
    snapshot.seal()
    return {"rng": rng, "parts": trees}


def merge_ranks(ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A part is stored again only for the ranks on which it differs from rank 0's."""
    first = {name: pickle.dumps(tree) for name, tree in ranks[0]["parts"].items()}
    own = [{name: tree for name, tree in each["parts"].items() if pickle.dumps(tree) != first.get(name)}
           for each in ranks[1:]]  # fmt: skip
    return {
        "rng": [each["rng"] for each in ranks],
        "rank_parts": {rank: trees for rank, trees in enumerate(own, start=1) if trees},
    }


def write(
    path: Path, weights: Mapping[str, Tensor], state: Mapping[str, Any], config: Mapping[str, Any], resources: Resources
) -> None:
    """The folder appears by one rename, after all in it is on the disk."""
    tensors = tuple(weights.values())
    # Tied tensors are written under every name, for any loader. `whole` adds the manifest that says they are one.
    bundle = Bundle(path=path, tensors=tensors, state=dict(weights), whole=bool(tied_groups(tensors)))
    packaging = Packaging(metadata={layout.MARK: str(layout.VERSION)})
    tree = {layout.MARK: layout.VERSION, **state, "checksums": _checksums(tensors, resources)}
    files = [
        *safetensors.plan(bundle, path / layout.WEIGHTS_FILE, packaging).files,
        copied_file(layout.CONFIG_FILE, f"{json.dumps(config, indent=2)}\n".encode()),
        torch_file(layout.STATE_FILE, tree, path, False)[0],
    ]
    emit(Plan(path=path, folder=path, files=files), resources)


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
