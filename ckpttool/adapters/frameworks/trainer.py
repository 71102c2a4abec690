"""Hugging Face Trainer: `checkpoint-<step>/` folders, and the final model that it leaves at a run's top."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.progress import scores_in
from ckpttool.adapters.common.subfolders import Host, sharded_among, with_subfolders
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.accelerate import SHARDED_FOLDER
from ckpttool.adapters.frameworks.deepspeed.adapter import latest_tag
from ckpttool.adapters.frameworks.hf.folder import PRETRAINED_FILES, named_adapters, numbered_folders, read_pretrained
from ckpttool.adapters.frameworks.hf.shards import weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import decode_text, parse_json, read_json_object
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History, Log, Mode
from ckpttool.model.limits import MAX_HEADER_BYTES, require_memory
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import number_in
from ckpttool.model.tree import lookup

STATE_FILE = "trainer_state.json"
_FOLDER = re.compile(r"checkpoint-(\d{1,18})")
_OWN_FILES = frozenset({STATE_FILE, "training_args.bin"})
_DEEPSPEED_TAG = re.compile(r"global_step\d+")
_MEMORY_PER_JSON_BYTE = 6
_UNFINISHED = f"it has no {STATE_FILE}, which is written last"


class Trainer(Host):
    name = "hf-trainer"
    markers = (STATE_FILE,)
    own_files = (
        *PRETRAINED_FILES, "latest", "zero_to_fp32.py", "pytorch_model_fsdp.bin", "rank*-of-*-optimizer.pt",
        "optimizer.pt_*", "global_step*/*_states.pt", "*/adapter_config.json", "*/adapter_model.*",
    )  # fmt: skip

    def claims(self, probe: Probe) -> bool:
        if _OWN_FILES.isdisjoint(probe.files):
            return False
        return bool(weight_sets(probe) or self.subfolders(probe) or named_adapters(probe))

    def subfolders(self, folder: Probe) -> Mapping[str, Adapter]:
        if _OWN_FILES.isdisjoint(folder.files):
            return {}
        tags = list(filter(_DEEPSPEED_TAG.fullmatch, folder.listing.folders))
        if len(tags) > 1:  # Each save_model() into one folder adds a tag.
            tags = [tag for tag in tags if tag == latest_tag(folder)]
        return sharded_among(folder, [*filter(SHARDED_FOLDER.fullmatch, folder.listing.folders), *tags])

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name)
        read_pretrained(draft)
        if STATE_FILE in probe.files:
            draft.files.append(probe.path / STATE_FILE)
            with draft.part("other"):
                draft.state["trainer_state"] = _read_state(probe)
                _read_progress(draft)
        elif _FOLDER.fullmatch(probe.name):
            draft.unfinished = _UNFINISHED
        return with_subfolders(draft.finish(), probe, self.subfolders(probe))

    def saves(self, folder: Probe) -> Iterable[Save]:
        return numbered_folders(folder, _FOLDER, STATE_FILE, "checkpoint-N")

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        states = [(c.path / STATE_FILE, lookup(c.state, "trainer_state")) for c in reversed(checkpoints)]
        states = [(path, state) for path, state in states if state]
        notes = []
        if STATE_FILE in folder.files:  # Written when training ends, so it knows of the steps after the last save.
            try:
                states.append((folder.path / STATE_FILE, _read_state(folder)))
            except CheckpointError as error:
                notes.append(Note.of(error))
        # Each state repeats the history before it, so the newest and the final one say all that there is.
        states = states[:1] + states[1:][-1:] if STATE_FILE in folder.files else states[:1]
        logs = tuple(Log(path, "step", _rows(state)) for path, state in states)
        arguments = next((a for c in reversed(checkpoints) if (a := lookup(c.state, "training_args"))), None)
        return History(logs, tuple(_goal(arguments, state) for _, state in states), tuple(notes))


def _read_state(folder: Probe) -> Any:
    """It holds every logged step, so a long run outgrows the limit on other text. Only memory bounds it."""
    file = (folder / STATE_FILE).blob
    if file.size <= MAX_HEADER_BYTES or not file.read(0, 1).startswith(b"{"):
        return read_json_object(file.path)
    require_memory(file.path, "its log history", file.size * _MEMORY_PER_JSON_BYTE, folder.max_memory)
    return parse_json(file.path, decode_text(file.path, file.read()))


def _entries(state: Any) -> list[dict[str, Any]]:
    entries = lookup(state, "log_history")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _rows(state: Any, only_step: float | None = None) -> dict[float, dict[str, float]]:
    rows: dict[float, dict[str, float]] = {}
    ended = -1.0
    for entry in _entries(state):
        step = number_in(entry.get("step"))
        # The closing summary. Until training goes on, evaluations may be of the reloaded best model.
        if "train_runtime" in entry:
            ended = math.inf if step is None else step
        if step is not None and step > ended and only_step in (None, step):
            rows.setdefault(step, {}).update(scores_in({k: v for k, v in entry.items() if k != "grad_norm"}))
    return rows


def _read_progress(draft: Draft) -> None:
    state = draft.state["trainer_state"]
    draft.step, draft.epoch = number_in(state.get("global_step")), number_in(state.get("epoch"))
    best, entries = state.get("best_model_checkpoint"), _entries(state)
    has_ended = not _FOLDER.fullmatch(draft.probe.name) and any("train_runtime" in entry for entry in entries)
    if has_ended and isinstance(best, str) and lookup(draft.state, "training_args", "load_best_model_at_end") is True:
        name = re.split(r"[/\\]", best.rstrip("/\\"))[-1]
        text = f"training ended at step {draft.step} and went back to the best weights, those of {name}"
        draft.notes.append(Note("best_weights_reloaded", text))
        draft.step = parse_name(name).count
        draft.epoch = next((number_in(e.get("epoch")) for e in entries if e.get("step") == draft.step), None)
    if draft.step is not None:
        draft.metrics = _rows(state, draft.step).get(draft.step, {})


def _goal(arguments: Any, state: Any) -> Goal:
    metric, greater = lookup(arguments, "metric_for_best_model"), lookup(arguments, "greater_is_better")
    best = lookup(state, "best_model_checkpoint")
    mode: Mode | None = None if not isinstance(greater, bool) else "max" if greater else "min"
    name = f"eval_{metric.removeprefix('eval_')}" if isinstance(metric, str) else None
    return Goal(name, mode, best if isinstance(best, str) else None)


ADAPTER = Trainer()
