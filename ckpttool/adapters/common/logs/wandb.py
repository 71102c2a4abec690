"""The file that Weights & Biases keeps of each run, online or offline."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ckpttool.adapters.common.logs.reader import LogReader
from ckpttool.adapters.common.logs.records import counter_columns, logs_of
from ckpttool.adapters.probe import Probe
from ckpttool.model.history import Log

ENDING = ".wandb"
_OWN_COUNTER = "_step"


def add_wandb(reader: LogReader, folder: Probe) -> None:
    for name in folder.listing.files:
        if name.endswith(ENDING):
            reader.add(folder, name, wandb_logs)


def wandb_logs(path: Path) -> list[Log]:
    """`_step` counts the calls of `log` unless the script sets it, so a step that the script logs comes first."""
    from ckpttool.containers.wandb import read_rows

    records = list(read_rows(path))
    times = [record["_timestamp"] for record in records if "_timestamp" in record]
    columns = counter_columns({name for record in records for name in record} - {_OWN_COUNTER})
    logs = logs_of(path, records, columns)
    labelled = {name for log in logs for name in log.metrics}
    counts_calls = all(record.get(_OWN_COUNTER) == index for index, record in enumerate(records))
    if "step" not in columns:
        if counts_calls:
            records = [{k: v for k, v in record.items() if k not in labelled} for record in records]
        logs[:0] = [replace(log, numbering="unlabelled") for log in logs_of(path, records, {"step": _OWN_COUNTER})]
    return [replace(log, period=(times[0], times[-1]) if times else None) for log in logs if log.rows]
