"""The mark of a stripped save: it says that what is missing was taken out on purpose, and keeps what went with it.

A save of one file carries the mark inside, where its framework never looks. Any other has it as a hidden file, which is
written before anything is changed and counts only once something has been. docs/stored-formats.md defines it.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import parsing
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.limits import MAX_HEADER_BYTES
from ckpttool.model.plain_values import number_in
from ckpttool.model.stripped import Stripped

MARK = ".ckpttool-stripped"
_VERSION = 1
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 4, 256


def mark_of(save: Probe) -> Probe:
    """Where the hidden file belongs: in a save's folder, or beside its leading file."""
    return save / MARK if save.is_folder else save.parent / f".{save.name}{MARK}"


def mark_text(checkpoint: Checkpoint, updates: float | None, changed: Mapping[Path, int], kept: Sequence[Path]) -> str:
    """`changed` has the files that are to be removed or written again, with their present sizes."""
    counters = {name: getattr(checkpoint, name) for name in ("step", "epoch") if name not in checkpoint.named_counters}
    fields = {"version": _VERSION, **counters, "log_step": checkpoint.log_step, "updates": updates}
    if changed:
        base = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
        fields |= {
            "weights": _glance(checkpoint),
            "changed": {Path(os.path.relpath(file, base)).as_posix(): size for file, size in changed.items()},
            "kept": [Path(os.path.relpath(file, base)).as_posix() for file in kept],
        }
    return json.dumps(fields)


def with_mark(checkpoint: Checkpoint, probe: Probe, *, look_beside: bool) -> Checkpoint:
    """The checkpoint as its mark explains it. A mark that cannot be read explains nothing, and changes nothing."""
    if checkpoint.stripped is not None:
        return checkpoint
    with suppress(CheckpointError), parsing(probe.path, "the mark of a stripped save"):
        if (text := _mark_inside(checkpoint)) is not None:
            metadata = {key: value for key, value in checkpoint.metadata.items() if key != MARK}
            return _with_facts(replace(checkpoint, metadata=metadata), _fields(text), Stripped())
        if MARK in probe.files or (look_beside and not probe.is_folder):
            return _with_hidden_file(checkpoint, probe)
    return checkpoint


def _mark_inside(checkpoint: Checkpoint) -> str | bytes | None:
    """The last record of a zip, or what an adapter has passed on as metadata."""
    records = (record for record in checkpoint.checksummed[-1:] if record.path == checkpoint.path)
    record = next((record for record in records if record.label.endswith(MARK)), None)
    return checkpoint.metadata.get(MARK) if record is None else _text_of(record)


def _text_of(blob: Blob) -> bytes:
    return blob.read(0, MAX_HEADER_BYTES)


def _fields(text: str | bytes) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(text)
    if fields["version"] != _VERSION:
        raise ValueError("it is of another version")
    return fields


def _with_facts(checkpoint: Checkpoint, fields: Mapping[str, Any], stripped: Stripped) -> Checkpoint:
    """A step may have been the optimizer's own count."""
    lost = {
        name: value
        for name in ("step", "epoch")
        if getattr(checkpoint, name) is None or name in checkpoint.named_counters
        if (value := number_in(fields.get(name))) is not None
    }
    return replace(
        checkpoint,
        step=lost.get("step", checkpoint.step),
        epoch=lost.get("epoch", checkpoint.epoch),
        named_counters=checkpoint.named_counters - lost.keys(),
        log_step=number_in(fields["log_step"]),
        loose=False,
        stripped=replace(stripped, updates=number_in(fields["updates"])),
    )


def _with_hidden_file(checkpoint: Checkpoint, probe: Probe) -> Checkpoint:
    mark = mark_of(probe)
    fields = _fields(_text_of(mark.blob))
    base = probe if probe.is_folder else probe.parent
    changed = [(_at(base, name), size) for name, size in fields["changed"].items()]
    sizes = {file.path: _size(file) for file, _ in changed}
    pending = tuple(file.path for file, size in changed if sizes[file.path] == size)
    # Nothing has been changed yet, or the files have been put back, or another save has taken the name.
    if len(pending) == len(changed) or fields["weights"] != _glance(checkpoint):
        return replace(checkpoint, files=(*checkpoint.files, mark.path))
    removed = tuple(path for path, size in sizes.items() if size is None)
    has_all = all(_size(_at(base, name)) is not None for name in fields["kept"])
    explained = _without_what_was_removed(checkpoint, removed, bool(pending))
    files = (*explained.files, *(pending if probe.is_folder else ()), mark.path)
    explained = replace(
        explained, files=tuple(dict.fromkeys(files)), unfinished=None if has_all else explained.unfinished
    )
    return _with_facts(explained, fields, Stripped(mark.path, removed, pending, has_all))


def _without_what_was_removed(checkpoint: Checkpoint, removed: Collection[Path], is_half_done: bool) -> Checkpoint:
    problems = (
        problem
        for problem in checkpoint.problems
        if problem.error.path not in removed and not (is_half_done and problem.roles == ("optimizer",))
    )
    files = (file for file in checkpoint.files if file not in removed)
    return replace(checkpoint, problems=tuple(problems), files=tuple(files))


def _at(folder: Probe, name: str) -> Probe:
    for part in name.split("/"):
        folder = folder.parent if part == ".." else folder / part
    return folder


def _size(file: Probe) -> int | None:
    try:
        return file.blob.size
    except CheckpointError as error:
        if error.cause != "not_found":
            raise
        return None


def _glance(checkpoint: Checkpoint) -> int:
    """A checksum of a few of its weights, which tells this save from a later one of the same name."""
    weights = [tensor for tensor in checkpoint.tensors if tensor.role == "model" and tensor.has_data]
    ordered = sorted(weights, key=lambda tensor: (len(tensor.shape) > 1, tensor.name))
    chosen = ordered[::-1][:: max(len(ordered) // _SAMPLED_TENSORS, 1)]
    return zlib.crc32(b"".join(tensor.read(0, min(tensor.numel, _SAMPLED_ELEMENTS)) for tensor in chosen))
