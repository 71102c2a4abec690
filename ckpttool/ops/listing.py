"""`ls`: the checkpoints under a folder."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.adapters.probe import Probe
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Entry, Run, Stamp
from ckpttool.runs import ranking
from ckpttool.runs.best import choose_best
from ckpttool.runs.survey import Need, Survey, main_runs, survey
from ckpttool.runs.walk import OnRead
from ckpttool.storage.files import PathLike, as_path, is_link
from ckpttool.storage.outages import stops_at_outage


@dataclass(frozen=True)
class RunListing:
    path: Path
    runs: tuple[Run, ...]
    latest: frozenset[Path]  # One for each run.
    best: Mapping[Path, str]  # One for each run, to the metric that it is best by.
    main_metrics: Mapping[Path, tuple[str, ...]]  # By run, the most telling first.
    notes: tuple[Note, ...]

    @property
    def checkpoints(self) -> list[Entry]:
        return [entry for run in self.runs for entry in run.entries]

    def to_json(self) -> dict[str, Any]:
        checkpoints = [self._entry_json(entry) for entry in self.checkpoints]
        return {"checkpoints": checkpoints, "bytes": bytes_of(self.checkpoints), "notes": self.notes}

    def _entry_json(self, entry: Entry) -> dict[str, Any]:
        names = (
            "path", "run", "status", "step", "epoch", "metrics", "files", "bytes", "format", "kind", "series",
            "modified", "resumable", "copy_of", "why",
        )  # fmt: skip
        return {
            **{name: getattr(entry, name) for name in names},
            "cause": entry.error.cause if entry.error else None,
            "stripped": entry.stripped is not None,
            "latest": entry.path in self.latest,
            "best": entry.path in self.best,
        }


def bytes_of(entries: Iterable[Entry]) -> int:
    """A file that is hard-linked, or that two checkpoints share, counts once, and a symbolic link not at all."""
    stamps = (stamp for entry in entries for stamp in entry.stamps if not is_link(stamp.path))
    return sum({_identity_of(stamp): stamp.size for stamp in stamps}.values())


def _identity_of(stamp: Stamp) -> Hashable:
    """The same for the hard links of one file. Stores and some mounts number no files."""
    return stamp.inode if stamp.links > 1 else stamp.path


def find_runs(
    run: PathLike,
    patterns: Sequence[str],
    metrics_file: PathLike | None,
    resources: Resources,
    *,
    need: Need = "scores",
    on_read: OnRead | None = None,
) -> Survey:
    patterns = (patterns,) if isinstance(patterns, str) else patterns
    scores = None if metrics_file is None else as_path(metrics_file)
    return survey(Probe(as_path(run), resources.max_memory), patterns, scores, need=need, on_read=on_read)


def notes_of(runs: Sequence[Run], general: Sequence[Note]) -> list[Note]:
    return list(dict.fromkeys([*general, *(note for run in runs for note in run.notes)]))


@stops_at_outage
def ls(
    run: PathLike = ".",
    *,
    patterns: Sequence[str] = (),
    metrics_file: PathLike | None = None,
    resources: Resources = DEFAULT_RESOURCES,
) -> RunListing:
    """List the checkpoints of every run under a folder, oldest first, with their scores. No weights are read in full.

    `patterns` name series that the general rules cannot tell, such as `model_{step}.pt`. `metrics_file` is a CSV,
    JSON or JSON Lines table of scores by step or epoch.
    """
    found = find_runs(run, patterns, metrics_file, resources)
    return listing_of(found.path, found.runs, (*found.notes, *found.doubt_notes))


def listing_of(path: Path, runs: Sequence[Run], notes: Sequence[Note] = ()) -> RunListing:
    latest = set()
    best: dict[Path, str] = {}
    for run in main_runs(runs):
        if (entry := ranking.newest(run)) is not None:
            latest.add(entry.path)
        with suppress(RefusedError):  # Which metric, or which way, is not plain: nothing is marked.
            picks, _ = choose_best(run.path, [run], None, None, None)
            best |= {pick.path: pick.metric for pick in picks[:1] if pick.metric}
    metrics = {run.path: tuple(ranking.main_metrics([run])) for run in runs}
    return RunListing(path, tuple(runs), frozenset(latest), best, metrics, tuple(notes_of(runs, notes)))
