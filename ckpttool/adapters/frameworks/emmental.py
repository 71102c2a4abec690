"""Emmental: one file a checkpoint, or three, with the weights in a pool of modules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import number_of
from ckpttool.adapters.common.logs import LogReader, general_history
from ckpttool.adapters.common.progress import scores_in
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_json_object, read_text
from ckpttool.model.checkpoint import Checkpoint, Problem
from ckpttool.model.history import Goal, History, Log
from ckpttool.model.plain_values import number_in
from ckpttool.model.tensor import Role
from ckpttool.model.tree import children, key_text, lookup

_MODEL = ".model.pth"
_COMPANIONS: dict[Role, str] = {"optimizer": ".optimizer.pth", "scheduler": ".scheduler.pth"}  # In order of writing.
_MEMBER = re.compile(r"(?P<stem>checkpoint_(?P<count>\d+(\.\d+)?)|best_model_.+)\.(model|optimizer|scheduler)\.pth")
_LOG_LINE = re.compile(r"(?:Epoch|Batch|Sample): (\d+(?:\.\d+)?) (\{.*\})\s*$", re.MULTILINE)
_LOG_SCORE = re.compile(r"'([^']+)': (?:np\.\w+\()?(-?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf))")


class Emmental(Adapter):
    name = "emmental"
    suffixes = (".pth",)

    def claims(self, probe: Probe) -> bool:
        document = probe.document_or_none()
        return document is not None and isinstance(lookup(document.tree, "model", "module_pool"), dict)

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft.of_file(probe, self.name)
        state = draft.state = dict(children(draft.state))
        if probe.name.endswith(_MODEL) and "optimizer" not in state:
            for role, ending in _COMPANIONS.items():
                self._read_companion(draft, probe.parent / (probe.name.removesuffix(_MODEL) + ending), role)
        pool = lookup(state, "model", "module_pool")
        draft.place({("model", "module_pool", module): f"{key_text(module)}." for module in pool})
        draft.step = number_in(state.get("iteration"))
        draft.metrics = scores_in(state.get("metric_dict"))
        return draft.finish()

    def _read_companion(self, draft: Draft, file: Probe, role: Role) -> None:
        if not file.path.exists():
            draft.unfinished = draft.unfinished or f"it has no {file.name}"
            draft.problems.append(Problem(missing_file(file.path, "resuming"), (role,), unreadable=False))
            return
        with draft.part(role):
            draft.state.update(children(draft.read(file).tree))

    def saves(self, folder: Probe) -> Iterable[Save]:
        sets: dict[str, str | None] = {}
        for name in folder.listing.files:
            if match := _MEMBER.fullmatch(name):
                sets[match["stem"]] = match["count"]
        if not any(self.claims(folder / (stem + _MODEL)) for stem in sets if stem + _MODEL in folder.files):
            return
        for stem, count in sets.items():
            names = [stem + ending for ending in (*reversed(_COMPANIONS.values()), _MODEL)]
            absent = [name for name in names if name not in folder.files]
            yield Save(
                folder.path / (stem + _MODEL),
                f"checkpoint_N{_MODEL}" if count else stem + _MODEL,
                tuple(folder.path / name for name in names if name not in absent),
                step=number_of(count) if count else None,
                unfinished=f"it has no {absent[-1]}" if absent else None,
            )

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        from ckpttool.containers.text.settings import read_mapping

        steps = [each.step for each in checkpoints if each.step is not None]

        def add_own_logs(reader: LogReader, place: Probe) -> None:
            known = len(reader.logs)
            reader.add(place, "log.json", _json_log)
            reader.add(place, "emmental.log", lambda path: _text_log(path, steps))
            if "config.yaml" in place.files and (place is folder or len(reader.logs) > known):
                with reader.noting_failure():
                    reader.goals += _goals(read_mapping(place.path / "config.yaml"))

        history = general_history(folder, checkpoints, add_own_logs)
        # Whatever unit it counts in, it is the checkpoints'.
        logs = (replace(log, numbering="aligned") for log in history.logs if log.axis == "step")
        return replace(history, logs=tuple(logs))


def _json_log(path: Path) -> Log:
    rows: dict[float, dict[str, float]] = {}
    for metric, series in read_json_object(path).items():
        for _, point in children(series):
            if isinstance(point, list) and len(point) == 2 and (count := number_in(point[0])) is not None:
                rows.setdefault(count, {}).update(scores_in({metric: point[1]}))
    return Log(path, "step", rows)


def _text_log(path: Path, steps: Sequence[float]) -> Log:
    """The log rounds its count to two places, so a row belongs to the one checkpoint that rounds to it."""
    rounded: dict[float, set[float]] = {}
    for step in steps:
        rounded.setdefault(round(step, 2), set()).add(step)
    logged: dict[float, list[dict[str, float]]] = {}
    for count, scores in _LOG_LINE.findall(read_text(path)):
        logged.setdefault(float(count), []).append(scores_in({k: float(v) for k, v in _LOG_SCORE.findall(scores)}))
    rows: dict[float, dict[str, float]] = {}
    for count, lines in logged.items():
        exact = rounded.get(count, {count})
        merged = {name: value for line in lines for name, value in line.items()}
        if len(exact) == 1:  # Lines that disagree may be of different counts that round alike.
            rows[min(exact)] = {k: v for k, v in merged.items() if len({repr(e[k]) for e in lines if k in e}) == 1}
    return Log(path, "step", rows)


def _goals(config: Any) -> list[Goal]:
    settings = lookup(config, "logging_config", "checkpointer_config")
    watched = [*children(lookup(settings, "checkpoint_metric")), *children(lookup(settings, "checkpoint_task_metrics"))]
    return [Goal(str(metric), mode) for metric, mode in watched if mode in ("min", "max")]


ADAPTER = Emmental()
