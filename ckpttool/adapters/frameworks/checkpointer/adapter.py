"""The `step_N/` folders of our own `Checkpointer`."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.adapters.frameworks.checkpointer.shards import Shards
from ckpttool.adapters.frameworks.hf.folder import PRETRAINED_FILES, numbered_folders, side_files
from ckpttool.adapters.probe import Probe
from ckpttool.containers import manifest
from ckpttool.containers.document import Document, parsing
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, UnreadableError, corrupt
from ckpttool.model.history import Goal, History, Log, Mode
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural
from ckpttool.model.tensor import ROLES, Tensor
from ckpttool.model.tree import lookup
from ckpttool.sources.dense import Contiguous

_MARK_WITHIN = 512  # The files have the mark near one end, so nothing need be parsed to claim a folder.


@dataclass(frozen=True, slots=True)
class _Checksummed(Blob):
    """One tensor of the weights file, with the CRC-32 that the state file has for it: safetensors stores none."""

    path: Path
    size: int
    parent: Blob
    start: int
    checksum: int

    def read_into(self, offset: int, out: memoryview) -> None:
        self.parent.read_into(self.start + offset, out)

    @property
    def crc(self) -> int:
        return self.checksum


class CheckpointerFolders(Adapter):
    name = layout.FORMAT
    priority = 4  # Graphcore's folders have the same names.
    markers = (layout.STATE_FILE,)
    own_files = (*PRETRAINED_FILES, layout.SHARDS_METADATA, f"{layout.SHARDS}/__*.distcp")

    def claims(self, probe: Probe) -> bool:
        if layout.STATE_FILE not in probe.files:
            return _has_shards(probe)
        state = probe / layout.STATE_FILE
        if _is_marked(state):
            return True
        return (_is_marked(probe / layout.WEIGHTS_FILE) or _has_shards(probe)) and state.document_or_none() is None

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name, loads_every_name=True)
        checksums, shards = None, None
        draft.state["model"] = {}
        with draft.part("ema", "optimizer", "scheduler", "rng", "other"):
            checksums = _read_state(draft)
        state = draft.state.get("training_state")
        if _has_shards(probe) if state is None else "shards" in state:
            with draft.part(*ROLES):
                shards = _read_shards(draft)
        else:
            with draft.part("model"):
                draft.state["model"] = _read_weights(draft, checksums)
        with draft.part("other"):
            config = _needed(probe, layout.CONFIG_FILE).path
            draft.files.append(config)
            draft.state["config"] = read_json_object(config)
            draft.config = draft.state["config"] or None
        draft.files += side_files(probe)
        parts = draft.parts
        draft.place({("model",): ""})
        draft.parts = parts
        if shards is not None:
            shards.finish()
        return draft.finish()

    def saves(self, folder: Probe) -> Iterable[Save]:
        return numbered_folders(folder, layout.FOLDER, layout.STATE_FILE, "step_N")

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        others = general_history(folder, checkpoints)
        newest = next((each for each in reversed(checkpoints) if lookup(each.state, "training_state")), None)
        if newest is None:
            return others
        path, state = newest.path / layout.STATE_FILE, newest.state["training_state"]
        try:
            with parsing(path, "the metric history"):
                watched = [(str(name), mode) for name, mode in state["best"].items() if mode in ("min", "max")]
                rows: dict[float, dict[str, float]] = {}
                for name, series in state["history"].items():
                    for step, value in zip(
                        _numbers(series["steps"], "q"), _numbers(series["values"], "d"), strict=True
                    ):
                        rows.setdefault(step, {})[str(name)] = value
        except CheckpointError as error:
            return replace(others, notes=(*others.notes, Note.of(error)))
        goals = (Goal(name, mode, _best_of(checkpoints, name, mode)) for name, mode in watched)
        return History((Log(path, "step", rows), *others.logs), (*goals, *others.goals), others.notes)


def _best_of(checkpoints: Sequence[Checkpoint], metric: str, mode: Mode) -> str | None:
    """The one that the loop keeps as its best, which a prune beside it must not take away."""
    whole = [each for each in checkpoints if not each.problems and layout.FOLDER.fullmatch(each.path.name)]
    scores = {each.path.name: each.metrics.get(metric, math.nan) for each in whole}
    names = [name for name, score in scores.items() if not math.isnan(score)]
    return (min if mode == "min" else max)(names, key=scores.__getitem__) if names else None


def _is_marked(file: Probe, *, at_end: bool = False) -> bool:
    try:
        return layout.MARK.encode() in file.blob.read(
            max(file.blob.size - _MARK_WITHIN, 0) if at_end else 0, _MARK_WITHIN
        )
    except CheckpointError:
        return False


def _has_shards(folder: Probe) -> bool:
    if not folder.is_folder or layout.SHARDS not in folder.listing.folders:
        return False
    return _is_marked(folder / layout.SHARDS / layout.METADATA_FILE, at_end=True)


def _needed(folder: Probe, name: str) -> Probe:
    if name not in folder.files:
        raise missing_file(folder.path / name, "the checkpoint")
    return folder / name


def _read_state(draft: Draft) -> Mapping[str, int]:
    """Returns the checksums of the weights."""
    file = _needed(draft.probe, layout.STATE_FILE)
    state = draft.read(file).tree
    with parsing(file.path, "the training state"):
        if state[layout.MARK] not in range(1, layout.NEWEST_VERSION + 1):
            detail = f"it is of version {state[layout.MARK]}, and only those up to {layout.NEWEST_VERSION} can be read"
            raise UnreadableError(file.path, "unsupported", detail, "Upgrade ckpttool")
        draft.step = int(state["step"])
        draft.metrics = {str(name): float(value) for name, value in state["metrics"].items()}
        draft.parts = tuple(map(str, state["models"])) if len(state["models"]) > 1 else ()
        checksums = {name: int(value) for name, value in state["checksums"].items()}
        if type(epoch := state["parts"].get("epoch")) in (int, float) and math.isfinite(epoch):
            draft.epoch = epoch
        if count := sum(len(each.keys()) for each in state.get("frozen", {}).values()):
            text = f"it holds only what trained, without {plural(count, 'frozen weight')} of its base model"
            draft.notes.append(Note("frozen_left_out", text))
    # The checksums are the weights' own from here on, and no part of the state to show or compare.
    draft.state["training_state"] = {key: value for key, value in state.items() if key != "checksums"}
    return checksums


def _read_shards(draft: Draft) -> Shards:
    shards, state = Shards(draft), draft.state.get("training_state", {})
    with parsing(draft.probe.path / layout.STATE_FILE, "the training state"):
        draft.state["model"] = shards.weights(state["shards"]["ties"] if state else ())
        with draft.part("ema", "optimizer", "scheduler", "rng", "other"):
            for key in filter(state.__contains__, ("parts", "rank_parts")):
                shards.filled(state[key], ("training_state", key))
    return shards


def _read_weights(draft: Draft, checksums: Mapping[str, int] | None) -> Any:
    document = draft.read(_needed(draft.probe, layout.WEIGHTS_FILE))
    if document.encoding != "safetensors":
        raise corrupt(document.path, "it is not the safetensors file that was saved")
    if checksums is not None:
        document = draft.documents[-1] = _with_checksums(document, checksums)
    draft.metadata = {k: v for k, v in document.metadata.items() if k not in (layout.MARK, manifest.METADATA_KEY)}
    restored = manifest.restore(document) if manifest.has_manifest(document) else None  # It says what is tied.
    return document.tree if restored is None else restored.state


def _with_checksums(document: Document, checksums: Mapping[str, int]) -> Document:
    if odd := sorted(map(str, document.tree.keys() ^ checksums.keys())):
        raise corrupt(document.path, f"it and {layout.STATE_FILE} list different tensors, such as {odd[0]}")
    tree, records = {}, []
    for name, tensor in document.tree.items():
        blob, offset = tensor.source.verbatim()
        records.append(_Checksummed(document.path, tensor.nbytes, blob, offset, checksums[name]))
        tree[name] = replace(tensor, source=Contiguous(records[-1], 0, tensor.dtype.itemsize))
    return replace(document, tree=tree, checksummed=tuple(records))


def _numbers(tensor: Tensor, code: str) -> tuple[Any, ...]:
    for blob in tensor.source.blobs() if tensor.source else ():
        blob.enclosing()[0].verify()
    return struct.unpack(f"<{tensor.numel}{code}", tensor.read())


ADAPTER = CheckpointerFolders()
