"""From what a user types to the checkpoint or runs that it means."""

from __future__ import annotations

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttool.adapters.common.companions import with_companions
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for, all_adapters, read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, RefusedError, not_a_checkpoint
from ckpttool.model.phrases import counter, plural
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.storage.files import PathLike, as_path, is_dir, is_seen, lexists, splits_at
from ckpttool.storage.outages import stops_at_outage
from ckpttool.storage.store import store_of

if TYPE_CHECKING:
    from ckpttool.model.run import Entry, Run

_FORMS = "{0}@latest, {0}@valid, {0}@best, {0}@best:METRIC, {0}@STEP or {0}@epoch:N"
_SELECTOR = re.compile(r"latest|valid|best(:(?P<metric>.+))?|(?P<axis>epoch:|step:|)(?P<count>\d+(\.\d+)?)")


@stops_at_outage
def open(path: PathLike = ".", *, resources: Resources = DEFAULT_RESOURCES) -> Checkpoint:
    """Open a checkpoint of any format. Only its headers are read, and nothing in it is run.

    `path` is a file, a folder, or a form such as `RUN@latest`. Raises `CheckpointError` if any part is damaged.
    """
    probe = _one_checkpoint(path, resources)
    read_checkpoint(probe).require_whole()  # A damaged companion is left in `problems`: the file itself is whole.
    return read_save(probe)


def read_save(probe: Probe) -> Checkpoint:
    """A checkpoint, with the companions that lie beside it."""
    return with_companions(read_checkpoint(probe), probe)


def load_checkpoint(path: PathLike, resources: Resources) -> Checkpoint:
    """One checkpoint, with damage to a part left in its `problems`. A run with a final model is that model."""
    return read_save(_one_checkpoint(path, resources))


def _one_checkpoint(path: PathLike, resources: Resources) -> Probe:
    probe = Probe(locate(path, resources), resources.max_memory)
    if probe.is_folder and adapter_for(probe) is None:
        runs = _runs(probe)
        entries = [entry for run in runs for entry in run.entries]
        finals = [entry for entry in entries if entry.kind == "final" and entry.run == probe.path]
        alone = _alone(probe, runs) or (finals[0] if len(finals) == 1 else None)
        if alone is None:
            raise is_a_run(probe.path, runs)
        probe = Probe(alone.path, resources.max_memory)
    return probe


def load_target(path: PathLike, resources: Resources) -> Checkpoint | tuple[Run, ...]:
    """As `load_checkpoint`, but a folder of checkpoints gives its runs, and one with none gives no runs."""
    probe = Probe(locate(path, resources), resources.max_memory)
    if probe.is_folder and not _is_only_a_model(probe):
        runs = _runs(probe)
        if (alone := _alone(probe, runs)) is None:
            return runs
        if alone.path != probe.path:
            probe = Probe(alone.path, resources.max_memory)
    return read_save(probe)


def _is_only_a_model(folder: Probe) -> bool:
    """Whether all that the folder holds belongs to one checkpoint, so that no run need be looked for in it."""
    if folder.listing.folders or not store_of(folder.path).can_rename or (adapter := adapter_for(folder)) is None:
        return False
    try:
        read = {file.name for file in read_checkpoint(folder).files}
    except CheckpointError:
        return False
    return all(any(fnmatchcase(name, glob) for glob in adapter.own_files) for name in folder.files - read)


def is_a_run(path: Path, runs: tuple[Run, ...]) -> CheckpointError:
    """The error for a folder that was given where one checkpoint is needed."""
    entries = [entry for run in runs for entry in run.entries]
    if not entries:
        return not_a_checkpoint(path, "no weights in a known format were found in this folder")
    remedy = f"Choose one, such as {entries[-1].path}"
    if any(entry.is_own for entry in entries):
        remedy = f"Choose one with {_FORMS.format(runs[0].path if len(runs) > 1 else path)}"
    detail = f"this is a run folder with {plural(len(entries), 'checkpoint')}, but a single checkpoint is needed"
    return RefusedError(path, "is_a_run", detail, remedy)


def _runs(folder: Probe) -> tuple[Run, ...]:
    from ckpttool.runs.survey import survey

    found = survey(folder)
    # Such as a subfolder that could not be listed, which must not go unmentioned.
    return (
        tuple(replace(run, notes=(*found.notes, *found.doubt_notes, *run.notes)) for run in found.runs[:1])
        + found.runs[1:]
    )


def _alone(folder: Probe, runs: tuple[Run, ...]) -> Entry | None:
    """The model that is all that a folder holds: the folder itself, or one file in it."""
    entries = [entry for run in runs for entry in run.entries]
    return entries[0] if len(entries) == 1 and not entries[0].is_own and entries[0].run == folder.path else None


def locate(path: PathLike, resources: Resources) -> Path:
    """The path that `RUN@...` stands for, or a name without its implied ending. A path that exists is itself."""
    given = as_path(path)
    splits = splits_at(given, "@")
    well_formed = [(run, selector) for run, selector in splits if _SELECTOR.fullmatch(selector)]
    # On a store every question costs a request, so a plain path is left to be found missing when it is read.
    if (store_of(given).reads_ahead and not well_formed) or (is_seen if well_formed else lexists)(given):
        return given
    if chosen := next((each for each in splits if is_dir(each[0])), next(iter(well_formed), None)):
        return _select(*chosen, resources)
    suffixes = (adapter.implied_suffix for adapter in all_adapters() if adapter.implied_suffix and given.name)
    return next((path for suffix in suffixes if lexists(path := given.with_name(given.name + suffix))), given)


def _select(run: Path, selector: str, resources: Resources) -> Path:
    from ckpttool.ops import latest_best
    from ckpttool.runs.survey import survey

    match = _SELECTOR.fullmatch(selector)
    if match is None:
        raise RefusedError(
            run, "usage", f"@{selector} is not a way to choose a checkpoint", f"Write {_FORMS.format(run)}"
        )
    if match["count"]:
        only = survey(Probe(run, resources.max_memory), need="saves").only_run(latest_best.ONE_RUN)
        return _at_count(run, only, "epoch" if match["axis"] == "epoch:" else "step", float(match["count"]))
    if selector in ("latest", "valid"):
        picks = latest_best.latest(run, valid=selector == "valid", resources=resources)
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
        counted = [(entry, value) for entry in entries if (value := getattr(entry, axis)) is not None]
        found = [entry for entry, value in counted if value == count]
        found = found or [entry for entry, value in counted if float(counter(value)) == count]  # As `ls` shows it.
    found = [entry for entry in found if entry.resumable] or [entry for entry in found if entry.has_weights] or found
    if len(found) == 1:
        return found[0].path
    if found:
        detail = f"{len(found):,} checkpoints are at {axis} {count:.12g}: {', '.join(e.name for e in found[:6])}"
        raise RefusedError(path, "ambiguous", detail, "Give the path of one")
    raise _nothing_at(path, entries, axis, count)


def _nothing_at(path: Path, entries: list[Entry], axis: str, count: float) -> RefusedError:
    known = sorted({value for entry in entries if (value := getattr(entry, axis)) is not None})
    near = sorted(sorted(known, key=lambda value: abs(value - count))[:4])
    remedy = f"The nearest are {', '.join(map(counter, near))}" if near else f"See `ckpttool ls {path}`"
    return RefusedError(path, "no_checkpoint", f"it has no checkpoint at {axis} {count:.12g}", remedy)
