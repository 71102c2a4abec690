"""TensorBoard's event files. Each start of a training adds one to its folder."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ckpttool.adapters.common.logs.reader import LogReader, may_be_score
from ckpttool.adapters.common.logs.starts import merged
from ckpttool.adapters.probe import Probe
from ckpttool.model.history import Log


class _Start(NamedTuple):
    log: Log
    purged_from: float  # The rows of earlier files from this step on no longer hold.


def is_event_file(name: str) -> bool:
    return ".tfevents." in name and not name.startswith(".") and not name.endswith(".profile-empty")


def add_events(reader: LogReader, folder: Probe) -> None:
    starts = []
    for name in filter(is_event_file, folder.listing.files):
        with reader.noting_failure():
            starts.append(_read(folder.path / name))
    logs: list[Log] = []
    for log, purged_from in sorted(starts, key=lambda start: (start.log.period or (0, 0))[0]):
        if purged_from < math.inf:
            logs = [replace(each, rows={k: row for k, row in each.rows.items() if k < purged_from}) for each in logs]
        logs.append(log)
    if logs := [log for log in logs if log.rows]:
        reader.logs.append(merged(logs))


def event_log(path: Path) -> Log:
    return _read(path).log


def _read(path: Path) -> _Start:
    from ckpttool.containers.tensorboard import read_events

    rows: dict[float, dict[str, float]] = {}
    purged_from, period = math.inf, None
    for time, step, scalars, is_restart in read_events(path):
        period = (period[0] if period else time, time)
        if is_restart:
            purged_from = min(purged_from, step)
            rows = {count: row for count, row in rows.items() if count < step}
        for tag, value in scalars:
            if may_be_score(tag):
                rows.setdefault(step, {})[sys.intern(tag)] = value
    return _Start(Log(path, "step", rows, "unlabelled", "likely", period=period), purged_from)
