"""Keras: `.keras` archives and folders, `.weights.h5`, sharded weights, and the older `.h5`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.strip_marks import MARK
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.keras.runs import (
    ENDING,
    SHARD,
    epoch_of,
    index_name,
    is_shard,
    numberings,
    read_history,
)
from ckpttool.adapters.frameworks.keras.weights import is_keras, place_weights
from ckpttool.adapters.probe import Probe
from ckpttool.containers import hdf5
from ckpttool.containers.detect import ZIP_MAGIC
from ckpttool.containers.document import Document
from ckpttool.containers.text.files import decode_text, parse_json, read_json_object
from ckpttool.model.checkpoint import Checkpoint, Finding, Problem
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError, corrupt, unsupported
from ckpttool.model.history import History
from ckpttool.model.notes import Note
from ckpttool.model.tree import OrderedState

if TYPE_CHECKING:
    from ckpttool.adapters.common.strip_files import Request
    from ckpttool.model.blob import Blob

_CONFIG, _METADATA, _WEIGHTS, _INDEX = "config.json", "metadata.json", "model.weights.h5", "model.weights.json"
_SAVE_AGAIN = "Wait if it is still being saved; otherwise save or copy the whole model again"


class Keras(Adapter):
    name = "keras"
    suffixes = (".keras", ".h5", ".hdf5")
    markers = (_INDEX, _WEIGHTS)  # Without its weights, the folder of an unzipped model is no checkpoint.
    own_files = ("assets/*",)

    def claims(self, probe: Probe) -> bool:
        if probe.is_folder:
            return {_CONFIG, _METADATA} <= probe.files and bool({_WEIGHTS, _INDEX} & probe.files)
        if probe.head.startswith(ZIP_MAGIC):
            is_marked = probe.name.endswith(".keras") or b'"keras_version"' in probe.head
            return is_marked and probe.document_or_none() is None
        if probe.head.startswith(hdf5.MAGIC):
            document = probe.document_or_none()
            return is_keras(document.tree) if document else probe.name.endswith((".keras", ".weights.h5"))
        return probe.name.endswith(".weights.json") or (b'"weight_map"' in probe.head and b'/vars"' in probe.head)

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name)
        if probe.is_folder:
            _read_folder(draft)
        elif probe.head.startswith(ZIP_MAGIC):
            _read_archive(draft)
        elif probe.head.startswith(hdf5.MAGIC):
            _read_hdf5(draft)
        else:
            place_weights(draft, _read_shards(draft, probe))
        if isinstance(mark := getattr(draft.state.get("weights"), "attributes", {}).get("", {}).get(MARK), str):
            draft.metadata[MARK] = mark
        checkpoint = draft.finish(count_is_step=False)
        if checkpoint.epoch is None and (epoch := epoch_of(probe)) is not None:
            return replace(checkpoint, epoch=epoch, named_counters=checkpoint.named_counters | {"epoch"})
        return checkpoint

    def saves(self, folder: Probe) -> Iterable[Save]:
        names = [name for name in folder.listing.files if ENDING.search(name)]
        shards: dict[str, list[Path]] = {}
        for name in names:
            if (shard := SHARD.fullmatch(name)) and is_shard(name, folder):
                shards.setdefault(index_name(shard), []).append(folder.path / name)
        members: dict[str, dict[str, int]] = {}
        for name, (epoch, series) in numberings([name for name in names if not is_shard(name, folder)]).items():
            members.setdefault(series, {})[name] = epoch
        for series, epochs in members.items():
            # nnabla and others use .h5 too. The first file that opens speaks for its series.
            if next((ours for name in epochs if (ours := _is_ours(folder / name)) is not None), False):
                for name, epoch in epochs.items():
                    files, named = (folder.path / name, *shards.pop(name, ())), parse_name(name)
                    is_assumed = named.epoch is None and named.count is None
                    yield Save(files[0], series, files, epoch=epoch, is_assumed=is_assumed)
        # Left to the general rules, the shards of `checkpoint.weights.json` would pass for a series to prune.
        for index, parts in shards.items():
            if index in folder.files:
                series = index if parse_name(index).step is None else re.sub(r"\d+", "N", index)
                yield Save(folder.path / index, series, (folder.path / index, *parts), parse_name(index).step)
            else:
                yield from (Save(file, file.name, (file,)) for file in parts)

    def without_optimizer(self, file: Probe, request: Request) -> Blob:
        from ckpttool.adapters.frameworks.keras.stripping import without_optimizer

        return without_optimizer(file, self.read(file), _WEIGHTS, request)

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        return read_history(folder, checkpoints)

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        if "index" in checkpoint.state and not checkpoint.problems:
            yield Finding("weight_map", "pass", "the shards hold the layers and the bytes that the index lists")


def _is_ours(file: Probe) -> bool | None:
    if file.name.endswith((".keras", ".weights.h5", ".weights.json")):
        return True
    document = file.document_or_none()
    return None if document is None else document.encoding == "hdf5" and is_keras(document.tree)


def _read_hdf5(draft: Draft) -> None:
    probe = draft.probe
    tree = draft.read(probe).tree
    place_weights(draft, tree)
    with draft.part("other"):
        for key, name in (("config", "model_config"), ("training_config", "training_config")):
            if isinstance(text := tree.attributes.get("", {}).get(name), str):
                _keep(draft, key, parse_json(probe.path, text))
    if (shard := SHARD.fullmatch(probe.name)) and is_shard(probe.name, probe.parent):
        if index_name(shard) in probe.parent.files:
            text = f"this is one shard; give {index_name(shard)} to read the whole model"
        else:
            text = f"by its name this may be one shard of a model, whose {index_name(shard)} is missing"
        draft.notes.append(Note("one_shard", text))


def _keep(draft: Draft, key: str, value: Any) -> None:
    draft.state[key] = value
    if key == "config" and isinstance(value, dict):
        draft.config = value


def _read_archive(draft: Draft) -> None:
    from ckpttool.containers.zip import read_directory, read_small

    path = draft.probe.path
    draft.files.append(path)
    members = read_directory(draft.probe.blob)
    if "model.weights.npz" in members:
        raise unsupported(path, "its weights are in the npz form, which cannot be read")
    if _WEIGHTS not in members:
        detail = f"the archive has no {_WEIGHTS}, so saving the weights probably failed"
        raise DamagedError(path, "missing_file", detail, "Use an earlier checkpoint, or save the model again")
    if members[_WEIGHTS].sequential:  # It is about to be held in memory, out of its checksum's reach.
        members[_WEIGHTS].verify()
    weights = hdf5.read(members[_WEIGHTS], draft.probe.max_memory)
    checksummed = tuple(member for member in members.values() if member.crc is not None)
    draft.documents += [weights, Document(path, "keras", None, checksummed=checksummed)]
    place_weights(draft, weights.tree)
    for name in filter(members.__contains__, (_CONFIG, _METADATA)):
        with draft.part("other"):
            _keep(draft, name.removesuffix(".json"), parse_json(path, decode_text(path, read_small(members[name]))))
    if any(name.startswith("assets/") for name in members):
        draft.notes.append(Note("assets_not_read", "it also has assets, such as a vocabulary, which are not read"))


def _read_folder(draft: Draft) -> None:
    folder = draft.probe
    with draft.part("model", "optimizer"):
        is_whole = _WEIGHTS in folder.files
        place_weights(
            draft, _weights_in(draft, folder / _WEIGHTS) if is_whole else _read_shards(draft, folder / _INDEX)
        )
    for name in (_CONFIG, _METADATA):
        draft.files.append(folder.path / name)
        with draft.part("other"):
            _keep(draft, name.removesuffix(".json"), read_json_object(folder.path / name))


def _weights_in(draft: Draft, file: Probe) -> OrderedState:
    document = draft.read(file)
    if document.encoding != "hdf5":
        raise corrupt(file.path, f"it is a {document.encoding} file, not HDF5")
    tree: OrderedState = document.tree
    return tree


def _listed_groups(index: Probe, weight_map: Any) -> dict[str, set[str]]:
    """Each shard's groups of variables. A layer can span several shards."""
    if not isinstance(weight_map, dict):
        raise corrupt(index.path, "it has no weight_map from layers to files")
    listed: dict[str, set[str]] = {}
    for group, shards in weight_map.items():
        for shard in shards if isinstance(shards, list) else [shards]:
            if not isinstance(shard, str):
                raise corrupt(index.path, f"the weight_map gives no file name for {group}")
            if Path(shard).name != shard or shard in ("", "..") or "\0" in shard:
                detail = f"the index names {shard}, which is outside its folder"
                raise UnreadableError(index.path, "external_reference", detail, "Put the shards beside the index")
            listed.setdefault(shard, set()).add(group.strip("/"))
    return listed


def _read_shards(draft: Draft, index: Probe) -> OrderedState:
    draft.files.append(index.path)
    contents = draft.state["index"] = read_json_object(index.path)
    merged, faults = OrderedState(), []
    for shard, groups in sorted(_listed_groups(index, contents.get("weight_map")).items()):
        with draft.part("model", "optimizer"):
            try:
                held = _weights_in(draft, index.parent / shard)
            except CheckpointError as error:
                if error.cause != "not_found":
                    raise
                detail = f"this shard is missing; {index.name} places weights in it"
                raise DamagedError(draft.files.pop(), "missing_shard", detail, "Copy or download it again") from error
            found = {name.rpartition("/")[0] for name in held}
            faults += [f"the index and {shard} disagree on whether it holds {g}" for g in sorted(groups ^ found)]
            faults += [f"{name} is in two shards" for name in held if name in merged]
            merged.update(held)
            merged.attributes.update(held.attributes)
    metadata, size = contents.get("metadata"), sum(tensor.nbytes for tensor in merged.values())
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    # The index is written again as each shard is closed, and its total then counts a weight that is still to come.
    if isinstance(total, (int, float)) and size < total and not draft.problems:
        faults.append(f"the index counts {total:,.0f} bytes of weights and the shards hold {size:,}")
    for fault in faults[:1]:
        error_found = DamagedError(index.path, "index_mismatch", fault, _SAVE_AGAIN)
        draft.problems.append(Problem(error_found, ("model", "optimizer"), unreadable=False))
    return merged


ADAPTER = Keras()
