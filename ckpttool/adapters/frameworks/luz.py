"""R's torch and luz: `torch_save`, `luz_save`, and the checkpoints that luz's callbacks write."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs import LogReader, general_history
from ckpttool.adapters.common.role_hints import is_optimizer, is_scheduler
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.compressed import unpacked_head
from ckpttool.containers.document import Document
from ckpttool.containers.safetensors import is_safetensors
from ckpttool.containers.text.files import malformed
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History, Log
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import number_in, to_plain
from ckpttool.model.tree import lookup

_R_STREAM = re.compile(rb"X\n\0\0\0[\x02\x03]")
_DEFAULT_NAME = re.compile(
    r"epoch-(?P<epoch>\d{1,18})-(?P<monitor>(train|valid)_.+?)-(?P<value>-?\d+\.\d+|-?Inf|NaN|NA)\.pt"
)
_SAVED_FILE = re.compile(r".+\.(pt|pth|rds|ckpt|safetensors)", re.IGNORECASE)
_MOST_FILES_IN_A_SAVE = 8
_SETS = ("train", "valid")


class Luz(Adapter):
    name = "luz"
    priority = 10  # Read as plain safetensors, a version 3 file has addresses for names and R code for a weight.
    suffixes = (".rds", ".pt")

    def claims(self, probe: Probe) -> bool:
        return bool(_saved_files(probe)) if probe.is_folder else _is_from_r(probe)

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.containers.r import torch as r_torch

        files = _saved_files(probe) if probe.is_folder else [probe]
        documents = [r_torch.read(file.blob, probe.max_memory) for file in files]
        draft = Draft(probe, "r-torch", files=[file.path for file in files], documents=documents)
        if len(documents) == 1:
            draft.state = documents[0].tree
            draft.metadata = {f"r_torch.{key}": value for key, value in documents[0].metadata.items()}
            place = _model_place(documents[0])
            draft.place(None if place is None else {place: ""})
        else:
            _place_several(draft)
        for document in documents:
            _learn(draft, document)
        draft.step, draft.epoch = _whole(draft.step), _whole(draft.epoch)
        return draft.finish()

    def saves(self, folder: Probe) -> Iterable[Save]:
        named = [match for name in folder.listing.files if (match := _DEFAULT_NAME.fullmatch(name))]
        if any(_is_from_r(folder / match[0]) for match in named):
            for match in named:
                path = folder.path / match[0]
                yield Save(path, f"epoch-N-{match['monitor']}-N.pt", (path,), epoch=int(match["epoch"]))

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        history = general_history(folder, checkpoints, _add_csv_log)
        rounded: dict[float, dict[str, float]] = {}
        for match in filter(None, (_DEFAULT_NAME.fullmatch(each.path.name) for each in checkpoints)):
            value = float(match["value"].replace("NA", "NaN"))
            rounded.setdefault(int(match["epoch"]), {})[match["monitor"]] = value
        named = [Log(folder.path, "epoch", rounded)] if rounded else []
        goals = dict.fromkeys(Goal(monitor) for row in rounded.values() for monitor in row)
        return replace(history, logs=(*history.logs, *named), goals=tuple(goals))


def _is_from_r(file: Probe) -> bool:
    try:
        if is_safetensors(file.head):
            return "__r__" in file.document().metadata
        return _R_STREAM.match(unpacked_head(file.blob, file.head)) is not None
    except CheckpointError:
        return False


def _saved_files(folder: Probe) -> list[Probe]:
    """The files of a folder that is one save, such as `epoch-03/model.pt`."""
    if not parse_name(folder.name).spans:
        return []
    names = [name for name in folder.listing.files if _SAVED_FILE.fullmatch(name)]
    if len(names) > _MOST_FILES_IN_A_SAVE or any(_is_of_a_series(name, len(names) == 1) for name in names):
        return []
    files = [folder / name for name in names]
    # A file that nothing recognises is a damaged part; one of another framework's makes the folder theirs.
    is_ours = any(map(_is_from_r, files)) and all(_is_from_r(file) or file.document_or_none() is None for file in files)
    return files if is_ours else []


def _is_of_a_series(name: str, alone: bool) -> bool:
    facts = parse_name(name)
    return (facts.step, facts.epoch, facts.count) != (None,) * 3 or (not alone and any(map(str.isdigit, name)))


def _is_luz_checkpoint(document: Document) -> bool:
    tree = document.tree
    return document.metadata["type"] == "list" and isinstance(tree, dict) and {"model", "records"} <= tree.keys()


def _model_place(document: Document) -> tuple[str, ...] | None:
    """Where the weights are, unless it is a script's own list, which the general rules search."""
    kind = document.metadata["type"]
    return () if kind == "module" else ("model",) if kind == "luz_save" or _is_luz_checkpoint(document) else None


def _place_several(draft: Draft) -> None:
    models = {}
    for document in draft.documents:
        key = document.path.name if document.path.stem in draft.state else document.path.stem
        draft.state[key] = document.tree
        if (place := _model_place(document)) is not None:
            models[(key, *place)] = f"{key}."
    draft.place(dict.fromkeys(models, "") if len(models) == 1 else models or None)


def _learn(draft: Draft, document: Document) -> None:
    kind, tree = document.metadata["type"], document.tree
    if kind == "luz_save":
        draft.format, train = "luz", lookup(tree, "records", "metrics", "train")
        draft.epoch = len(train) if isinstance(train, list) and train else None
        draft.config = to_plain({**tree["opt_hparams"], **tree["hparams"]}) or None
    elif _is_luz_checkpoint(document):
        draft.format = "luz"
        draft.learn({"epoch": tree.get("epoch")})
    else:
        if kind == "list" and not is_optimizer(tree) and not is_scheduler(tree):
            draft.learn(tree)
        return
    for split in _SETS:
        epochs = lookup(tree, "records", "metrics", split)
        if isinstance(epochs, list) and draft.epoch is not None and 1 <= draft.epoch <= len(epochs):
            scores = epochs[int(draft.epoch) - 1]
            for name, value in scores.items() if isinstance(scores, dict) else ():
                draft.metrics.update(_scores(f"{split}_{name}", value))


def _whole(count: int | float | None) -> int | float | None:
    """A number typed in R is a double."""
    return int(count) if isinstance(count, float) and count.is_integer() else count


def _scores(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A metric of several numbers gives `valid_loss/1`, `valid_loss/2` and so on, counted as R counts."""
    if (number := number_in(value)) is not None:
        yield name, float(number)
    elif isinstance(value, (dict, list)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
            yield from _scores(name if len(value) == 1 and key == 1 else f"{name}/{key}", inner)


def _add_csv_log(reader: LogReader, folder: Probe) -> None:
    tables = [name for name in folder.listing.files if _is_csv_log(folder / name)]
    if len(tables) == 1:
        reader.add(folder, tables[0], _csv_log)
    elif tables:
        reader.taken.update(folder.path / name for name in tables)
        text = f"{folder.path} has several logs of luz ({', '.join(tables)}), so none is used"
        reader.notes.append(Note("logs_disagree", text))


def _is_csv_log(file: Probe) -> bool:
    from ckpttool.adapters.common.logs.tables import ascii_head

    if not file.name.lower().endswith(".csv"):
        return False
    try:
        return {"epoch", "set"} <= set(re.findall(r"\w+", ascii_head(file).lower()))
    except CheckpointError:
        return False


def _csv_log(path: Path) -> Log:
    from ckpttool.containers.text.tables import read_records

    rows: dict[float, dict[str, float]] = {}
    for record in read_records(path):
        columns = {name.lower(): name for name in record}
        epoch, split = (record.pop(columns.get(name, name), None) for name in ("epoch", "set"))
        if not isinstance(epoch, float):
            continue
        if (split := str(split).lower()) not in _SETS:
            detail = f"a row of epoch {epoch:g} has {split!r} for its set, which is neither train nor valid"
            raise malformed(path, detail, "Fix or remove that row")
        scores = {f"{split}_{name}": value for name, value in record.items() if isinstance(value, float)}
        rows.setdefault(epoch, {}).update(scores)
    return Log(path, "epoch", rows)


ADAPTER = Luz()
