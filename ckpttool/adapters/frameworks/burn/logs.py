"""The logs of Burn's learner: a file for each split, epoch and metric, with a line for each batch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ckpttool.adapters.common.logs import LogReader
from ckpttool.adapters.common.vocabulary import is_score_name, is_setting_name
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import malformed, read_text
from ckpttool.model.history import Log
from ckpttool.storage.files import file_size

_SPLITS = ("valid", "train")
_EPOCH = re.compile(r"epoch-(\d{1,18})")
_LINE = re.compile(
    r"(?P<value>[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf))(\s*,\s*(?P<count>\d{1,18}|final))?", re.IGNORECASE
)


def read_split_logs(reader: LogReader, artifacts: Probe, epoch: int | None = None) -> None:
    """Add a log for `train` and one for `valid`, of every epoch or of one."""
    for split in _SPLITS:
        with reader.noting_failure():
            if split not in artifacts.listing.folders:
                continue
            rows: dict[float, dict[str, float]] = {}
            for prefix, number, folder in _epoch_folders(artifacts / split, split):
                if epoch in (None, number):
                    rows.setdefault(number, {}).update(_scores(reader, folder, prefix))
            reader.logs.append(Log(artifacts.path / split, "epoch", dict(sorted(rows.items()))))


def _epoch_folders(folder: Probe, prefix: str, tagged: bool = False) -> Iterator[tuple[str, int, Probe]]:
    for name in folder.listing.folders:
        if match := _EPOCH.fullmatch(name):
            yield prefix, int(match[1]), folder / name
        elif not tagged:
            yield from _epoch_folders(folder / name, f"{prefix}/{name}", tagged=True)


def _scores(reader: LogReader, folder: Probe, prefix: str) -> dict[str, float]:
    scores = {}
    for name in folder.listing.files:
        metric = name.removesuffix(".log")
        if metric != name and (is_score_name(metric) or not is_setting_name(metric)):
            with reader.noting_failure():
                if (value := epoch_value(folder.path / name)) is not None:
                    scores[f"{prefix}/{metric}"] = value
    return scores


def epoch_value(path: Path) -> float | None:
    """The mean of the batches, weighted by their counts. None if the file is empty or its metric is not a number."""
    text = read_text(path) if file_size(path) else ""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    matches = [_LINE.fullmatch(line) for _, line in lines]
    if len(lines) > 1 and not text.endswith("\n") and _is_cut_short(matches[0], matches[-1]):
        matches.pop()
    entries = [(float(match["value"]), (match["count"] or "1").lower()) for match in matches if match]
    if entries and entries[-1][1] == "final":  # The lines before it may be placeholders.
        return entries[-1][0]
    if entries and None in matches:
        number, line = lines[matches.index(None)]
        detail = f"line {number} has {line[:40]!r}, not a value and a count"
        raise malformed(path, detail, "Fix or remove that line")
    return _weighted_mean([(value, int(count)) for value, count in entries if count != "final"])


def _is_cut_short(first: re.Match[str] | None, last: re.Match[str] | None) -> bool:
    """Whether the last line is still being written."""
    return last is None or (first is not None and bool(first["count"]) and not last["count"])


def _weighted_mean(batches: list[tuple[float, int]]) -> float | None:
    total = sum(count for _, count in batches)
    return sum(value * count for value, count in batches) / total if total else None
