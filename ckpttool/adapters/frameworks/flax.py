"""flax's MessagePack files: `checkpoint_100`, any `to_bytes` of a tree, and Hugging Face's `flax_model.msgpack`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.array_trees import Leaf, placed
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.folder import read_config, side_files
from ckpttool.adapters.probe import Probe
from ckpttool.containers.named_files import missing_shard, open_inside
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Checkpoint, Problem
from ckpttool.model.errors import CheckpointError, DamagedError, corrupt, not_a_checkpoint, unsupported
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tree import key_text

_WEIGHTS, _INDEX = "flax_model.msgpack", "flax_model.msgpack.index.json"
_SHARD = re.compile(r"flax_model-0*(\d+)-of-0*(\d+)\.msgpack")
_OPTIMIZER_FILES = ("opt_state.msgpack", "optimizer.msgpack")  # As the Flax example scripts name them.
_PROGRESS_FILE = "training_state.json"
# There is no magic number: a map whose first key is text stands in for one.
_START = re.compile(rb"([\x81-\x8f]|\xde..|\xdf\0...)([\xa1-\xbf]|\xd9[\x20-\xff])[\x20-\x7e]", re.DOTALL)
_KEPT_ELSEWHERE = "//GDAPlaceholder:"


class Flax(Adapter):
    name = "flax"
    priority = -11  # Where a folder has torch weights too, those are its model.
    suffixes = (".msgpack",)
    markers = (_INDEX, _WEIGHTS)

    def claims(self, probe: Probe) -> bool:
        if probe.is_folder:
            return _WEIGHTS in probe.files or _INDEX in probe.files or any(map(_SHARD.fullmatch, probe.files))
        return probe.name.endswith(".msgpack.index.json") or (is_flax(probe) and probe.document_or_none() is None)

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name)
        if probe.is_folder:
            _read_folder(draft)
        elif probe.name.endswith(".json"):
            draft.state = _read_shards(draft, probe)
            _place_pretrained(draft)
            read_config(draft, probe.parent)
        else:
            _read_file(draft)
        return draft.finish()

    def saves(self, folder: Probe) -> Iterable[Save]:
        """`<prefix>tmp` is the save in progress. The finished ones follow the general rules."""
        for name in folder.listing.files:
            if name.endswith("tmp") and "." not in name:
                numbered = re.compile(re.escape(name[:-3]) + r"\d+(\.\d+)?")
                alike = [name, *filter(numbered.fullmatch, folder.listing.files)][:3]
                if name[:-3] and any(is_flax(folder / each) for each in alike):
                    path = folder.path / name
                    yield Save(
                        path,
                        f"{name[:-3]}N",
                        (path,),
                        unfinished="it still has the temporary name that flax uses while saving",
                    )


def is_flax(file: Probe) -> bool:
    with suppress(CheckpointError):
        return _START.match(file.head) is not None
    return False


def read_tree(draft: Draft, file: Probe) -> Any:
    from ckpttool.containers import flax
    from ckpttool.containers.detect import diagnose

    blob = file.blob
    draft.files.append(file.path)
    if not is_flax(file) and file.head != b"\x80":
        raise diagnose(blob)
    tree = flax.read(blob, file.max_memory).tree
    return tree if isinstance(tree, dict) else {"array": tree}  # One array in pieces is a map in the file too.


def leaves_of(tree: Any, where: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value that is no map or list, or is an empty one, after its keys."""
    if not isinstance(tree, (dict, list)) or not tree:
        yield where, tree
        return
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves_of(value, (*where, key))


def _read_file(draft: Draft) -> None:
    from ckpttool.adapters.common.jax_trees import place_jax_tree

    file = draft.probe
    draft.state = read_tree(draft, file)
    shard = _SHARD.fullmatch(file.name)
    (_place_pretrained if shard or file.name == _WEIGHTS else place_jax_tree)(draft)
    if shard:
        text = f"this is shard {shard[1]} of {shard[2]}; give the folder to read the whole model"
        draft.notes.append(Note("one_shard", text))
    if any(isinstance(value, str) and value.startswith(_KEPT_ELSEWHERE) for _, value in leaves_of(draft.state)):
        detail = f"some of its arrays are in the folder {file.name}_gda, which cannot be read"
        draft.problems.append(Problem(unsupported(file.path, detail)))
    elif not draft.tensors:
        raise not_a_checkpoint(file.path, "it is MessagePack with none of flax's arrays in it")


def _place_pretrained(draft: Draft) -> None:
    """transformers saves the bare parameters, whose keys are layers' names even where they say `model`."""
    from ckpttool.adapters.common.jax_trees import place_jax_tree
    from ckpttool.containers.tree_json import tensor_leaves

    if "params" in draft.state:  # A model with batch norm has `params` and `batch_stats`.
        place_jax_tree(draft)
    else:
        found = tensor_leaves(draft.state)
        draft.tensors = placed(Leaf("model", ".".join(map(key_text, where)), where, each) for where, each in found)


def _read_folder(draft: Draft) -> None:
    from ckpttool.adapters.common.jax_trees import place_jax_tree

    folder, weights = draft.probe, {}
    with draft.part("model"):
        if _WEIGHTS in folder.files:
            weights = read_tree(draft, folder / _WEIGHTS)
        elif _INDEX in folder.files:
            weights = _read_shards(draft, folder / _INDEX)
        else:
            detail = "there are shards but no index, which is written last"
            raise DamagedError(folder.path, "missing_file", detail, "Wait if it is being saved; else copy it again")
    draft.state = {"params": weights}
    for name in filter(folder.files.__contains__, _OPTIMIZER_FILES):
        with draft.part("optimizer"):
            draft.state[name.removesuffix(".msgpack")] = read_tree(draft, folder / name)
    if _PROGRESS_FILE in folder.files:
        draft.files.append(folder.path / _PROGRESS_FILE)
        with draft.part("other"):
            draft.state["training_state"] = read_json_object(folder.path / _PROGRESS_FILE)
    place_jax_tree(draft, ("params",))
    if read_config(draft, folder):
        draft.state["config"] = draft.config
    draft.files += side_files(folder)


def _read_shards(draft: Draft, index: Probe) -> dict[Any, Any]:
    draft.files.append(index.path)
    weight_map = read_json_object(index.path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise corrupt(index.path, "it has no weight_map from tensor names to files")
    merged: dict[Any, Any] = {}
    for shard in sorted(set(weight_map.values())):
        with draft.part("model"):
            if open_inside(index.parent.path, shard) is None:
                raise missing_shard(index.parent.path / shard, "this shard")
            tree = read_tree(draft, index.parent / shard)
            _merge(merged, tree)
            held = {"/".join(map(key_text, where)) for where, _ in leaves_of(tree)}
            if odd := sorted(held ^ {name for name, place in weight_map.items() if place == shard}):
                detail = f"the index and {shard} disagree on whether it holds {some(odd, 1)}"
                error = DamagedError(index.path, "index_mismatch", detail, "Save or download the whole model again")
                draft.problems.append(Problem(error, ("model",), unreadable=False))
    return merged


def _merge(tree: dict[Any, Any], part: dict[Any, Any]) -> None:
    for key, value in part.items():
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree.setdefault(key, value)


ADAPTER = Flax()
