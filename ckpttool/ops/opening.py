"""From what a user types to the checkpoint or runs that it means."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for, read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, RefusedError, not_a_checkpoint
from ckpttool.model.phrases import plural
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Entry, Run
from ckpttool.storage.files import PathLike, as_path, is_remote

if TYPE_CHECKING:
    from ckpttool.storage.remote.path import RemotePath

_FORMS = "{0}@latest, {0}@best, {0}@best:METRIC, {0}@STEP or {0}@epoch:N"
_SELECTOR = re.compile(r"latest|best(:(?P<metric>.+))?|(?P<axis>epoch:|step:|)(?P<count>\d+(\.\d+)?)")


def open(path: PathLike = ".", *, resources: Resources = DEFAULT_RESOURCES) -> Checkpoint:
    """Open a checkpoint of any format. Only its headers are read, and nothing in it is run.

    `path` is a file, a folder, or a form such as `RUN@latest`. Raises `CheckpointError` if any part is damaged.
    """
    checkpoint = load_checkpoint(path, resources)
    checkpoint.require_whole()
    return checkpoint


def load_checkpoint(path: PathLike, resources: Resources) -> Checkpoint:
    """One checkpoint, with damage to a part left in its `problems`. A run with a final model is that model."""
    probe = Probe(locate(path, resources), resources.max_memory)
    if probe.is_folder and adapter_for(probe) is None:
        runs = _runs(probe)
        entries = [entry for run in runs for entry in run.entries]
        finals = [entry for entry in entries if entry.kind == "final" and entry.run == probe.path]
        alone = _alone(probe, runs) or (finals[0] if len(finals) == 1 else None)
        if alone is None:
            raise is_a_run(probe.path, runs)
        probe = Probe(alone.path, resources.max_memory)
    return read_checkpoint(probe)


def load_target(path: PathLike, resources: Resources) -> Checkpoint | tuple[Run, ...]:
    """As `load_checkpoint`, but a folder of checkpoints gives its runs, and one with none gives no runs."""
    probe = Probe(locate(path, resources), resources.max_memory)
    if probe.is_folder:
        runs = _runs(probe)
        if (alone := _alone(probe, runs)) is None:
            return runs
        if alone.path != probe.path:
            probe = Probe(alone.path, resources.max_memory)
    return read_checkpoint(probe)


def is_a_run(path: Path, runs: tuple[Run, ...]) -> CheckpointError:
    """The error for a folder that was given where one checkpoint is needed."""
    entries = [entry for run in runs for entry in run.entries]
    if not entries:
        return not_a_checkpoint(path, "the folder holds no weights in any layout that is known")
    remedy = f"Choose one, such as {entries[-1].path}"
    if any(entry.is_own for entry in entries):
        remedy = f"Choose one with {_FORMS.format(runs[0].path if len(runs) > 1 else path)}"
    detail = f"this is a run folder with {plural(len(entries), 'checkpoint')}, and one is needed"
    return RefusedError(path, "is_a_run", detail, remedy)


def _runs(folder: Probe) -> tuple[Run, ...]:
    from ckpttool.runs.walk import survey_of

    found = survey_of(folder)
    # Such as a subfolder that could not be listed, which must not go unmentioned.
    return tuple(replace(run, notes=(*found.notes, *run.notes)) for run in found.runs[:1]) + found.runs[1:]


def _alone(folder: Probe, runs: tuple[Run, ...]) -> Entry | None:
    """The model that is all that a folder holds: the folder itself, or one file in it."""
    entries = [entry for run in runs for entry in run.entries]
    return entries[0] if len(entries) == 1 and not entries[0].is_own and entries[0].run == folder.path else None


def locate(path: PathLike, resources: Resources) -> Path:
    """The path that `RUN@...` stands for. A path that exists is itself."""
    given = as_path(path)
    if is_remote(given):
        return _locate_remote(given, resources)
    text = os.fspath(path)
    if "@" not in text or os.path.lexists(given):
        return given
    for at in (match.start() for match in re.finditer("@", text)):
        if os.path.isdir(text[:at]):
            return _select(Path(text[:at]), text[at + 1 :], resources)
    run, _, selector = text.partition("@")
    if _SELECTOR.fullmatch(selector):
        return _select(as_path(run), selector, resources)  # Says what is wrong with the folder.
    return given


def _locate_remote(given: RemotePath, resources: Resources) -> Path:
    for run, selector in given.splits_at("@"):
        if _SELECTOR.fullmatch(selector):
            return given if given.exists() else _select(run, selector, resources)
    return given


def _select(run: Path, selector: str, resources: Resources) -> Path:
    from ckpttool.ops import latest_best
    from ckpttool.runs.walk import survey

    match = _SELECTOR.fullmatch(selector)
    if match is None:
        raise RefusedError(run, "usage", f"@{selector} names no checkpoint", f"Write {_FORMS.format(run)}")
    if match["count"]:
        only = survey(run, resources.max_memory).only_run(latest_best.ONE_RUN)
        return _at_count(run, only, "epoch" if match["axis"] == "epoch:" else "step", float(match["count"]))
    if selector == "latest":
        picks = latest_best.latest(run, resources=resources)
    else:
        picks = latest_best.best(run, metric=match["metric"], resources=resources)
    if picks.path is None:
        detail = f"there is no @{selector}: {picks.notes[-1]}"
        raise RefusedError(run, "no_checkpoint", detail, f"See what it holds with `ckpttool ls {run}`")
    if picks.rivals:
        detail = f"{picks.path.name} and {picks.rivals[0].name} are both the latest"
        raise RefusedError(run, "ambiguous", detail, "Give the path of one")
    return picks.path


def _at_count(path: Path, run: Run | None, axis: str, count: float) -> Path:
    entries = [entry for entry in (run.entries if run else ()) if entry.is_own]
    if axis == "step" and all(entry.step is None for entry in entries):
        found = [entry for entry in entries if entry.number == count]
    else:
        found = [entry for entry in entries if getattr(entry, axis) == count]
    found = [entry for entry in found if entry.resumable] or [entry for entry in found if entry.has_weights] or found
    if len(found) == 1:
        return found[0].path
    if found:
        detail = f"{len(found):,} checkpoints are at {axis} {count:.12g}: {', '.join(e.name for e in found[:6])}"
        raise RefusedError(path, "ambiguous", detail, "Give the path of one")
    known = sorted({value for entry in entries if (value := getattr(entry, axis)) is not None})
    near = sorted(sorted(known, key=lambda value: abs(value - count))[:4])
    remedy = f"The nearest are {', '.join(f'{value:.12g}' for value in near)}" if near else f"See `ckpttool ls {path}`"
    raise RefusedError(path, "no_checkpoint", f"it has no checkpoint at {axis} {count:.12g}", remedy)
