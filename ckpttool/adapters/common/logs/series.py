"""`<metric>.series.txt`: one metric, with a step and a value on each line."""

from __future__ import annotations

from pathlib import Path

from ckpttool.adapters.common.logs.reader import LogReader
from ckpttool.adapters.probe import Probe
from ckpttool.model.history import Log

ENDING = ".series.txt"


def add_series(reader: LogReader, folder: Probe) -> None:
    for name in folder.listing.files:
        if name.endswith(ENDING):
            reader.add(folder, name, series_log)


def series_log(path: Path) -> Log:
    from ckpttool.containers.text.tables import read_series

    metric = path.name.removesuffix(ENDING)
    return Log(path, "step", {step: {metric: value} for step, value in read_series(path)}, "aligned", "likely")
