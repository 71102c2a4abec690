"""A run in MLflow's file store: `metrics/` has a file for each metric, with a time, a value and a step on each line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ckpttool.adapters.common.logs.reader import LogReader, may_be_score
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import malformed, read_text
from ckpttool.model.history import Log
from ckpttool.storage.files import file_size, files_under

_METRICS, _ABOUT = "metrics", "meta.yaml"
_DELETED = re.compile(r"^lifecycle_stage:\s*deleted", re.MULTILINE)


def is_mlflow_run(folder: Probe) -> bool:
    return _ABOUT in folder.files and _METRICS in folder.listing.folders


def add_mlflow(reader: LogReader, folder: Probe) -> None:
    if not is_mlflow_run(folder):
        return
    rows: dict[float, dict[str, float]] = {}
    times: list[float] = []
    with reader.noting_failure():
        if _DELETED.search(read_text(folder.path / _ABOUT)):
            return
        for file in files_under(folder.path / _METRICS):
            name = file.relative_to(folder.path / _METRICS).as_posix()
            if may_be_score(name) and not name.startswith("system/") and file.name[0] != "." and file_size(file):
                with reader.noting_failure():
                    times += _add_metric(rows, name, file)
    if rows:
        period = (min(times), max(times))
        reader.logs.append(Log(folder.path, "step", dict(sorted(rows.items())), "unlabelled", "likely", period=period))


def _add_metric(rows: dict[float, dict[str, float]], name: str, file: Path) -> list[float]:
    """Returns the times of its first and last values. A metric that was logged with no step has 0 for all of them."""
    points = sorted(_points(file), key=lambda point: point[0])
    if not any(step for _, _, step in points):
        return []
    for _, value, step in points:
        rows.setdefault(step, {})[name] = value
    return [points[0][0], points[-1][0]]


def _points(file: Path) -> Iterator[tuple[float, float, int]]:
    *lines, rest = read_text(file).split("\n")
    # A line without its newline may still be being written, and then its step is missing or too short.
    steps = [line.split()[2:3] or [""] for line in (*lines[-1:], rest)]
    if len(steps[-1][0]) >= max(len(steps[0][0]), 1):
        lines.append(rest)
    for number, line in enumerate(lines, start=1):
        if cells := line.split():
            try:
                yield int(cells[0]) / 1000, float(cells[1]), int(cells[2]) if len(cells) > 2 else 0
            except (ValueError, IndexError, OverflowError):
                detail = f"line {number} is not a time, a value and a step"
                raise malformed(file, detail, "Fix or remove that line") from None
