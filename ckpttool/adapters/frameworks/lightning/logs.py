"""Lightning's logs, also of checkpoints that a `dirpath` put away from their logger's `version_N` folder.

Neither records where the other is, so such a log is joined only where settings, scores and times leave no other choice.
"""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.common.logs.finding import logs_in
from ckpttool.adapters.common.logs.folder_names import says_checkpoints
from ckpttool.adapters.common.vocabulary import words
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.settings import read_mapping
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import History, Log
from ckpttool.model.notes import Note
from ckpttool.storage.removal import stamp

_VERSION = re.compile(r"version_\d+")
_OF_A_SECOND_TRAINING = re.compile(r"-v\d+\.ckpt$")
_LOG_WORDS = {"log", "logs", "tb", "tensorboard"}
_SETTINGS_FILE = "hparams.yaml"
_SLACK_SECONDS = 600
_OFFSET = 1  # Rows are logged before the step counter moves on: those of global_step 12 say 11.


@dataclass(frozen=True)
class _Version:
    path: Path
    logs: tuple[Log, ...]
    is_ruled_out: bool
    has_their_scores: bool
    was_written_with_them: bool


def history_of(folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
    near = general_history(folder, checkpoints, skips=_is_version)
    logs = tuple(replace(log, numbering="unchecked") if log.numbering == "unlabelled" else log for log in near.logs)
    far = History() if any(log.standing == "likely" for log in logs) else _logs_elsewhere(folder, checkpoints)
    return History((*far.logs, *logs), (), (*far.notes, *near.notes), far.spare, {"step": _OFFSET})


def _is_version(name: str) -> bool:
    return _VERSION.fullmatch(name) is not None


def _logs_elsewhere(folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
    versions = [found for place in _version_folders(folder) if (found := _weigh(place, checkpoints))]
    is_reused = any(_OF_A_SECOND_TRAINING.search(each.path.name) for each in checkpoints)
    possible = [each for each in versions if is_reused or not each.is_ruled_out]
    if not is_reused and (chosen := _choose(possible, set(map(_logged_step, checkpoints)))):
        note = Note("log_source", f"scores are taken from {', '.join(str(each.path) for each in chosen)}")
        return History(_logs_of(chosen), notes=(note,))
    spare = _logs_of(possible)
    listed = ", ".join(str(log.path) for log in spare[-3:])
    note = Note(
        "log_unowned", f"it is unclear which log belongs to {folder.path}; name it with --metrics-file: {listed}"
    )
    return History(notes=(note,) if spare else (), spare=spare)


def _choose(versions: Sequence[_Version], steps: Container[float]) -> list[_Version]:
    """Several that agree are one training that was resumed."""
    fitting = [each for each in versions if each.has_their_scores or each.was_written_with_them]
    choices = (fitting, [each for each in fitting if each.has_their_scores])
    return next((chosen for chosen in choices if chosen and not _disagree(_logs_of(chosen), steps)), [])


def _logs_of(versions: Sequence[_Version]) -> tuple[Log, ...]:
    return tuple(log for each in versions for log in each.logs)


def _disagree(logs: Sequence[Log], steps: Container[float]) -> bool:
    seen: dict[tuple[float, str], str] = {}
    rows = ((step, row) for log in logs for step, row in log.rows.items() if step in steps)
    cells = ((step, name, f"{value:.5g}") for step, row in rows for name, value in row.items())
    return any(seen.setdefault((step, name), value) != value for step, name, value in cells)


def _aligned(log: Log) -> Log:
    rows = {step + _OFFSET: row for step, row in log.rows.items()}
    return replace(log, rows=rows, numbering="aligned", standing="certain", earlier={})


def _version_folders(folder: Probe) -> Iterator[Probe]:
    """Such as `lightning_logs/version_0` and `logs/name/version_0`, in the folder or beside it."""
    is_two_down = says_checkpoints(folder.parent.name)
    for home in (folder, folder.parent, *([folder.parent.parent] if is_two_down else [])):
        yield from home.once(_versions_in)


def _versions_in(home: Probe) -> list[Probe]:
    tops = (top for top in _subfolders(home) if _LOG_WORDS.intersection(words(top.name)))
    inner = (each for top in tops for each in _subfolders(top))
    return [each for folder in inner for each in (folder, *_subfolders(folder)) if _is_version(each.name)]


def _subfolders(folder: Probe) -> list[Probe]:
    with suppress(CheckpointError):
        return [folder / name for name in folder.listing.folders]
    return []


def _logged_step(checkpoint: Checkpoint) -> float:
    step = checkpoint.step if checkpoint.log_step is None else checkpoint.log_step
    return -1 if step is None else step


def _weigh(version: Probe, checkpoints: Sequence[Checkpoint]) -> _Version | None:
    """None if it has checkpoints of its own, or no row for any of these."""
    if any(each.name == "checkpoints" for each in _subfolders(version)):
        return None
    logs = tuple(_aligned(log) for log in logs_in(version).logs if log.axis == "step")
    rows = [(each, row) for each in checkpoints for log in logs if (row := log.rows.get(_logged_step(each)))]
    alike = [
        math.isclose(score, row[name], rel_tol=1e-5)
        for each, row in rows
        for name, score in each.metrics.items()
        if name in row and not math.isnan(score)
    ]
    if not rows:
        return None
    logged = _times([version.path / name for name in version.files])
    saved = _times([each.files[0] for each, _ in rows])
    is_timely = (
        bool(logged and saved) and logged[0] - _SLACK_SECONDS <= saved[0] <= saved[-1] <= logged[-1] + _SLACK_SECONDS
    )
    return _Version(
        version.path, logs, not all(alike) or _has_other_settings(version, checkpoints), bool(alike), is_timely
    )


def _has_other_settings(version: Probe, checkpoints: Sequence[Checkpoint]) -> bool:
    config = next((each.config for each in reversed(checkpoints) if each.config), {})
    with suppress(CheckpointError):
        logged = read_mapping(version.path / _SETTINGS_FILE)
        pairs = ((value, logged.get(key)) for key, value in config.items() if isinstance(value, (int, float, str)))
        return any(type(ours) is type(theirs) and ours != theirs for ours, theirs in pairs)
    return False


def _times(files: Sequence[Path]) -> list[float]:
    return sorted(each.modified_ns / 1e9 for each in map(stamp, files) if each is not None)
