"""Reading the logs that many frameworks share: tables of scores, and TensorBoard's event files."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.progress import EPOCH_KEYS, STEP_KEYS
from ckpttool.adapters.common.vocabulary import is_setting_name, words
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_text
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, UnreadableError
from ckpttool.model.history import Axis, Goal, History, Log

_TABLES = ("metrics.csv", "summary.csv", "metrics.jsonl")
_ROW_LABELS = {"split", "phase", "stage", "mode", "set", "subset", "dataset", "metric", "tag", "key"}
_EVENTS = re.compile(r"events\.out\.tfevents\..*")
_LOG_FOLDERS = ("logs", "log", "tensorboard", "tb", "tb_logs", "events")
CHECKPOINT_FOLDERS = ("checkpoints", "checkpoint", "ckpts", "ckpt", "weights", "snapshots")
MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
# Files that name the save which their framework resumes from, newest or not. The second is detectron2's and MMEngine's.
_TRACKERS = (MEGATRON_TRACKER, "last_checkpoint")


def _column(records: Sequence[Mapping[str, Any]], keys: tuple[str, ...]) -> str | None:
    names = {"".join(words(name)): name for record in records for name in record}
    return next((names[key] for key in keys if key in names), None)


def _label_columns(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those that say what a row's numbers are of. Without them, a step's `train` row would replace its `val` row."""
    names = dict.fromkeys(name for record in records for name in record)
    labels = (name for name in names if name.lower() in _ROW_LABELS)
    return [name for name in labels if len({each[name] for each in records if isinstance(each.get(name), str)}) > 1]


def table_logs(path: Path, axis: Axis | None = None, offset: int = 0) -> list[Log]:
    """A CSV, JSON or JSON Lines table as logs: by step and by epoch, where it has each, or by `axis` alone.

    `offset` is added to the table's counts to number them as the checkpoints are.
    """
    from ckpttool.containers.text.tables import read_records

    records = read_records(path)
    columns: dict[Axis, str | None] = {"step": _column(records, STEP_KEYS), "epoch": _column(records, EPOCH_KEYS)}
    logs, labels = [], _label_columns(records)
    for each, column in columns.items():
        if column is None or axis not in (None, each):
            continue
        rows: dict[float, dict[str, float]] = {}
        last_step: dict[float, Any] = {}
        for record in records:
            count, step = record.get(column), record.get(columns["step"] or "")
            if not isinstance(count, float):
                continue
            count += offset
            if each == "epoch" and last_step.setdefault(count, step) != step:
                rows.pop(count, None)  # An epoch's checkpoint is saved at its end: earlier steps' scores are not its.
                last_step[count] = step
            scores = {k: v for k, v in record.items() if isinstance(v, float) and k not in columns.values()}
            prefix = "".join(f"{record[name]}/" for name in labels if isinstance(record.get(name), str))
            rows.setdefault(count, {}).update({prefix + k: v for k, v in scores.items() if not is_setting_name(k)})
        logs.append(Log(path, each, rows))
    if records and not logs:
        detail = f"it has no {axis or 'step or epoch'} column; its columns are {', '.join(list(records[0])[:8])}"
        raise UnreadableError(path, "no_step_column", detail, "Name the column that says which checkpoint a row is of")
    return logs


@dataclass
class LogReader:
    """Gathers a run's logs. One that cannot be read becomes a note: it must not hide the checkpoints."""

    logs: list[Log] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.notes.append(str(error))

    def add(self, folder: Probe, name: str, read: Callable[[Path], Log]) -> None:
        if name in folder.files:
            with self.noting_failure():
                self.logs.append(read(folder.path / name))

    def add_general(self, folders: Sequence[Probe], axis: Axis | None = None, offset: int = 0) -> None:
        """The tables and event files with the usual names in these folders."""
        for folder in folders:
            with self.noting_failure():
                for name in folder.listing.files:
                    if name.lower() in _TABLES:
                        with self.noting_failure():
                            self.logs += table_logs(folder.path / name, axis, offset)
        for folder in folders:
            with self.noting_failure():
                for place in (folder, *(folder / name for name in _LOG_FOLDERS if name in folder.listing.folders)):
                    # Newest first: after a restart, the later file has the scores of the weights that were kept.
                    for name in sorted(filter(_EVENTS.fullmatch, place.listing.files), reverse=True):
                        self.add(place, name, lambda path: _event_log(path, axis or "step", offset))

    def finish(self) -> History:
        return History(tuple(self.logs), tuple(self.goals), tuple(self.notes))


def _event_log(path: Path, axis: Axis, offset: int) -> Log:
    from ckpttool.containers.tensorboard import read_scalars

    rows: dict[float, dict[str, float]] = {}
    for step, tag, value in read_scalars(path):
        if not is_setting_name(tag) and tag != "hp_metric":
            rows.setdefault(step + offset, {})[tag] = value
    return Log(path, axis, rows)


def given_logs(path: Path) -> list[Log]:
    """The scores in a file that the user names."""
    return [_event_log(path, "step", 0)] if _EVENTS.fullmatch(path.name) else table_logs(path)


def disagree(logs: Sequence[Log], counts: Container[float] | None = None) -> bool:
    """Whether they give different values for one score, at any count or at one of these."""
    seen: dict[tuple[float, str], str] = {}
    rows = ((count, row) for log in logs for count, row in log.rows.items() if counts is None or count in counts)
    cells = ((count, name, f"{value:.5g}") for count, row in rows for name, value in row.items())
    return any(seen.setdefault((count, name), value) != value for count, name, value in cells)


def read_logs(folders: Sequence[Probe], axis: Axis | None = None, offset: int = 0) -> History:
    reader = LogReader()
    reader.add_general(folders, axis, offset)
    return reader.finish()


def general_history(folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
    """For a framework with no logs of its own: the usual ones, beside the checkpoints or above their folder."""
    history = read_logs([folder, folder.parent] if folder.name.lower() in CHECKPOINT_FOLDERS else [folder])
    if not history.logs and not history.notes:
        history = read_logs(_only_event_folder(folder))
    if checkpoints and all(each.step is None for each in checkpoints):
        history = replace(history, logs=tuple(_by_epoch(log, checkpoints) for log in history.logs))
    # timm saves its arguments, and calls the score that it ranks by `eval_<name>` in summary.csv.
    watched = (checkpoints[-1].config or {}).get("eval_metric") if checkpoints else None
    goals = [Goal(f"eval_{watched}")] if isinstance(watched, str) else []
    goals += [
        Goal(best=name) for tracker in _TRACKERS if tracker in folder.files and (name := tracked_save(folder, tracker))
    ]
    return replace(history, goals=tuple(goals))


def _only_event_folder(folder: Probe) -> list[Probe]:
    """accelerate names its tracker's subfolder after the project. Of several such, none is known to be the run's."""
    found = []
    for inner in (folder / name for name in folder.listing.folders if not parse_name(name).spans):
        with suppress(CheckpointError):
            if inner.files and all(map(_EVENTS.fullmatch, inner.files)):
                found.append(inner)
    return found if len(found) == 1 else []


def tracked_save(folder: Probe, tracker: str) -> str | None:
    """The name or path of the save that a one-line file points to."""
    with suppress(CheckpointError):
        text = read_text(folder.path / tracker).strip()
        return f"iter_{text:0>7}" if tracker == MEGATRON_TRACKER and text.isdigit() else text or None
    return None


def _by_epoch(log: Log, checkpoints: Sequence[Checkpoint]) -> Log:
    """An event file does not say what it counts. It counts epochs if its counts are exactly a run of them."""
    epochs = {each.epoch for each in checkpoints if each.epoch is not None}
    is_events = _EVENTS.fullmatch(log.path.name) is not None
    fits = epochs <= log.rows.keys() and max(log.rows, default=0) == max(epochs, default=-1)
    return replace(log, axis="epoch") if is_events and fits else log
