"""From rows of named cells to logs: by step, by epoch, and by the name of a checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.filenames import has_checkpoint_ending, parse_name
from ckpttool.adapters.common.logs.reader import may_be_score
from ckpttool.adapters.common.logs.starts import merged
from ckpttool.adapters.common.progress import EPOCH_KEYS, STEP_KEYS
from ckpttool.model.errors import UnreadableError
from ckpttool.model.history import Axis, Log

Record = Mapping[str, Any]
# Compared without case or punctuation, the most telling first.
_COUNTERS: dict[Axis, tuple[str, ...]] = {
    "step": ("totaltimesteps", "numtimesteps", "timesteps", "timestep", *STEP_KEYS),
    "epoch": (*EPOCH_KEYS, "epochs", "ep"),
}
_CHECKPOINT = re.compile(r"(checkpoint|ckpt|snapshot)(dir|folder|file)?(name|path)?")
_MAY_BE_CHECKPOINT = re.compile(r"(model|weights|save)?(dir|folder|file)?(name|path)?")
_ROW_LABELS = {"split", "phase", "stage", "mode", "set", "subset", "dataset", "metric", "tag", "key"}
_TRAININGS = re.compile(r"(fold|seed|run|trial|exp|experiment|model|arch|variant)(id|name)?")
_MOST_RESTARTS = 200


def _squashed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def counter_columns(names: Iterable[str]) -> dict[Axis, str]:
    """The columns that count steps and epochs. `trainer/global_step` does if there is no plain one."""
    names = sorted(names)
    whole = {_squashed(name): name for name in names}
    last_parts = {_squashed(name.rpartition("/")[2]): name for name in names if "/" in name and _may_count(name)}
    columns: dict[Axis, str] = {}
    for axis, keys in _COUNTERS.items():
        if found := [spelled[key] for spelled in (whole, last_parts) for key in keys if key in spelled]:
            columns[axis] = found[0]
    return columns


def _may_count(name: str) -> bool:
    """`loss/epoch` is a loss, and `config/steps` a setting."""
    return name.partition("/")[0].lower() in ("train", "trainer", "training", "time", "progress", "global")


def is_checkpoint_column(name: str) -> bool:
    return _CHECKPOINT.fullmatch(_squashed(name)) is not None


def may_be_checkpoint_column(name: str) -> bool:
    return is_checkpoint_column(name) or (bool(_squashed(name)) and bool(_MAY_BE_CHECKPOINT.fullmatch(_squashed(name))))


def logs_of(path: Path, records: Sequence[Record], columns: Mapping[Axis, str] | None = None) -> list[Log]:
    """A log for each way in which the rows say which checkpoint they are of. Those by name come first."""
    names = list(dict.fromkeys(name for record in records for name in record))
    columns = dict(counter_columns(names) if columns is None else columns)
    table = _Table(path, _label_columns(records, names), columns)
    logs = [table.by_name(records, column) for column in _checkpoint_columns(records, names)[:1]]
    if not logs:
        _refuse_several_trainings(path, records, names, columns)
    if len(columns) == 2:
        records = _with_epoch_rows_marked(records, columns["step"], columns["epoch"])
    axes = [axis for axis in columns if axis == "epoch" or not _restarts_each_epoch(records, columns)]
    return [*logs, *(table.by_count(records, axis) for axis in axes)]


class _Table:
    def __init__(self, path: Path, labels: Sequence[str], columns: Mapping[Axis, str]) -> None:
        self._empty = Log(path, "step", {}, "unchecked", "likely")
        self._labels, self._columns = labels, columns

    def _scores(self, record: Record) -> dict[str, float]:
        prefix = "".join(f"{record[name]}/" for name in self._labels if isinstance(record.get(name), str))
        numbers = ((name, value) for name, value in record.items() if isinstance(value, float) and may_be_score(name))
        return {prefix + name: value for name, value in numbers if name not in self._columns.values()}

    def by_count(self, records: Sequence[Record], axis: Axis) -> Log:
        """Where the count falls, the training was started again."""
        starts: list[dict[float, dict[str, float]]] = [{}]
        last_count, last_step = -math.inf, None
        for record in records:
            count, step = record.get(self._columns[axis]), record.get(self._columns.get("step", ""))
            if not isinstance(count, float) or not math.isfinite(count):
                continue
            if count < last_count and len(starts) < _MOST_RESTARTS:
                starts.append({})
            elif count == last_count and None not in (step, last_step) and step != last_step:
                starts[-1].pop(count, None)  # An epoch is saved at its end: earlier steps' scores are not its.
            last_count, last_step = count, step
            starts[-1].setdefault(count, {}).update(self._scores(record))
        return merged([replace(self._empty, axis=axis, rows=rows) for rows in starts])

    def by_name(self, records: Sequence[Record], column: str) -> Log:
        rows: dict[str, dict[str, float]] = {}
        moments: dict[str, set[tuple[Any, ...]]] = {}
        for record in records:
            if (cell := record.get(column)) is not None:
                name = f"{cell:.15g}" if isinstance(cell, float) else cell
                rows.setdefault(name, {}).update(self._scores({k: v for k, v in record.items() if k != column}))
                moments.setdefault(name, set()).add(tuple(record.get(each) for each in self._columns.values()))
        # A name on the rows of several steps is a file that was written again, or the one that the run began from.
        return replace(self._empty, by_name={name: row for name, row in rows.items() if len(moments[name]) == 1})


def _label_columns(records: Sequence[Record], names: Sequence[str]) -> list[str]:
    """Those that say what a row's numbers are of. Without them, a step's `train` row would replace its `val` row."""
    labels = (name for name in names if name.lower() in _ROW_LABELS)
    return [name for name in labels if len({each[name] for each in records if isinstance(each.get(name), str)}) > 1]


def _checkpoint_columns(records: Sequence[Record], names: Sequence[str]) -> list[str]:
    def names_checkpoints(column: str) -> bool:
        cells = [record[column] for record in records[:100] if column in record]
        return all(isinstance(cell, str) and (has_checkpoint_ending(cell) or parse_name(cell).spans) for cell in cells)

    plain = [name for name in names if is_checkpoint_column(name)]
    return plain or [name for name in names if may_be_checkpoint_column(name) and names_checkpoints(name)]


def _refuse_several_trainings(
    path: Path, records: Sequence[Record], names: Sequence[str], columns: Mapping[Axis, str]
) -> None:
    for column in (name for name in names if columns and _TRAININGS.fullmatch(_squashed(name))):
        owners: dict[tuple[Any, ...], Any] = {}
        for record in records:
            moment = tuple(record.get(each) for each in columns.values())
            if column in record and owners.setdefault(moment, record[column]) != record[column]:
                detail = f"it has rows of more than one {column} for the same {next(iter(columns))}"
                remedy = "Give --metrics-file a table with only this run's rows, or with a checkpoint column"
                raise UnreadableError(path, "several_trainings", detail, remedy)


def _with_epoch_rows_marked(records: Sequence[Record], step: str, epoch: str) -> Sequence[Record]:
    """Some trainers put the epoch under `step` in validation rows. Each then repeats the epoch of the row above."""
    above: Record = {}
    marked, is_behind = list(records), False
    for index, record in enumerate(records):
        if epoch in record:
            above = record
        elif step in record and above:
            if record[step] != above[epoch]:
                return records
            is_behind = is_behind or record[step] != above.get(step)
            marked[index] = {epoch if name == step else name: value for name, value in record.items()}
    return marked if is_behind else records


def _restarts_each_epoch(records: Sequence[Record], columns: Mapping[Axis, str]) -> bool:
    """Whether the steps are counted within each epoch, and so are no checkpoint's."""
    pairs = ((record.get(columns.get("epoch", "")), record.get(columns["step"])) for record in records)
    counted = [(epoch, step) for epoch, step in pairs if isinstance(epoch, float) and isinstance(step, float)]
    is_lower = [after[1] <= before[1] for before, after in pairwise(counted) if after[0] > before[0]]
    return bool(is_lower) and all(is_lower)
