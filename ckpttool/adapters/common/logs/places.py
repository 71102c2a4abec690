"""The folders in which a run's logs may lie, and whether other runs could own them. Only names are looked at."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.adapters.common.filenames import has_checkpoint_ending, parse_name, stem_of
from ckpttool.adapters.common.logs import series, wandb
from ckpttool.adapters.common.logs.evaluations import is_evaluations_file
from ckpttool.adapters.common.logs.events import is_event_file
from ckpttool.adapters.common.logs.folder_names import is_generated, label_of, says_checkpoints, says_logs
from ckpttool.adapters.common.logs.mlflow import is_mlflow_run
from ckpttool.adapters.common.logs.tables import PLAIN_ENDINGS, may_be_table
from ckpttool.adapters.common.vocabulary import SPLITS, words
from ckpttool.adapters.probe import Probe
from ckpttool.model.errors import CheckpointError
from ckpttool.storage.files import file_size, files_under, is_link

_NOT_ENTERED = {
    "data", "dataset", "datasets", "images", "imgs", "samples", "media", "plots", "figures", "videos", "cache", "src",
    "code", "configs", "venv", "env", "node_modules", "site-packages", "__pycache__", "lost+found", "superseded",
    "pretrained", "plugins", "tmp",
}  # fmt: skip
_COPIES = {"best", "final", "export", "exports", "exported", "converted", "release", "ema", "optim", "optimizer"}
_MOST_LISTINGS = 200
_DEPTH, _DEPTH_UNDER_LOGS = 2, 4
_MOST_PLAIN_SUBFOLDERS = 12


@dataclass(frozen=True)
class Place:
    folder: Probe
    parts: tuple[str, ...]  # The way to it from where the search began.
    split: str | None = None  # Its name, if it is one of a set such as `train/` and `validation/`.


@dataclass
class Search:
    """A walk down from one folder that stays out of other experiments."""

    own: Collection[Path]  # The run's folder and its checkpoints.
    skips: Callable[[str], bool] = lambda name: False
    is_under_logs: bool = False  # Whether the walk is known to begin in a folder of logs.
    enters_any: bool = True  # Otherwise it only goes into folders whose names say that they hold logs.
    other_runs: list[Path] = field(default_factory=list)  # Those without logs of their own, which could own any.
    listings: int = 0
    unvisited: list[Place] = field(default_factory=list)  # Folders of logs that it came to after it had to stop.
    has_met_a_run: bool = False  # With logs of its own or without.

    @property
    def is_cut_short(self) -> bool:
        return self.listings > _MOST_LISTINGS

    def places(self, top: Probe) -> list[Place]:
        found = [Place(top, ())]
        with suppress(CheckpointError):
            found += self._below(found[0])
        return [place for place in found if _may_hold_logs(place.folder)]

    def afresh_from(self, place: Place) -> list[Place]:
        """What one of the unvisited would have given."""
        with suppress(CheckpointError):
            return [each for each in Search(self.own, self.skips)._visit(place) if _may_hold_logs(each.folder)]
        return []

    def meets_a_run(self, top: Probe) -> bool:
        """Whether there is any other run, or too much to tell."""
        with suppress(CheckpointError):
            for name in self._subfolders(Place(top, ())):
                with suppress(CheckpointError):
                    self.listings += 1
                    self._visit(Place(top / name, (name,)))
                if self.has_met_a_run or self.is_cut_short:
                    return True
        return False

    def _below(self, place: Place) -> Iterator[Place]:
        folder = place.folder
        if is_mlflow_run(folder) or any(name.endswith(wandb.ENDING) for name in folder.listing.files):
            return
        splits = _split_folders(folder)
        for name in sorted(self._subfolders(place), key=lambda name: not says_logs(name)):
            # Once another run is known, only a log that is named after this one could still be used.
            if not any(map(says_logs, (*place.parts, name))) and (self.other_runs or not self.enters_any):
                return
            self.listings += 1
            inner = Place(folder / name, (*place.parts, name), name if name in splits else None)
            if self.is_cut_short:
                self.unvisited += [inner] * any(map(says_logs, inner.parts))
                continue
            with suppress(CheckpointError):
                yield from self._visit(inner)

    def _subfolders(self, place: Place) -> list[str]:
        folder, is_under_logs = place.folder, self.is_under_logs or any(map(says_logs, place.parts))
        if len(place.parts) >= (_DEPTH_UNDER_LOGS if is_under_logs else _DEPTH):
            return []
        names = [
            name
            for name in folder.listing.folders
            if name[0] != "." and name.lower() not in _NOT_ENTERED and folder.path / name not in self.own
            if not _is_counted(name) and not self.skips(name)
        ]
        if place.parts and not is_under_logs and len(names) > _MOST_PLAIN_SUBFOLDERS:
            names = [name for name in names if says_logs(name) or says_checkpoints(name)]
        # Trackers link `latest-run` to one of their runs, but `logs` may well be a link to another disk.
        return [name for name in names if not (place.parts and is_link(folder.path / name))]

    def _visit(self, place: Place) -> list[Place]:
        """Nothing of a folder that is another experiment: the logs in it are its own."""
        folder, known = place.folder, len(self.other_runs)
        if "pyvenv.cfg" in folder.files:
            return []
        found = [place, *self._below(place)]
        is_shared = says_logs(folder.name) and not label_of(folder.name)  # As `runs/` is.
        if holds_saves(folder):
            self.other_runs.append(folder.path)
            self.has_met_a_run = True
        elif is_shared:
            return found
        if len(self.other_runs) > known and any(_holds_plain_logs(each.folder) for each in found):
            del self.other_runs[known:]
            return []
        holds_model = label_of(folder.name) and any(map(has_checkpoint_ending, folder.listing.files))
        return [] if len(self.other_runs) > known or holds_model else found


def _is_counted(name: str) -> bool:
    facts = parse_name(name)
    return (facts.step, facts.epoch, facts.count) != (None, None, None)


def holds_saves(folder: Probe, at_least: int = 1) -> bool:
    """Whether its names are those of a run. Folders such as `best/` and `export/` hold copies of another's."""
    if not _COPIES.isdisjoint(words(folder.name)) and _COPIES.issuperset(label_of(folder.name)):
        return False
    files = (name for name in folder.listing.files if has_checkpoint_ending(name) or name.endswith(".zip"))
    numbered = sum(_is_counted(name) or _ends_in_a_number(name) or "last" in words(name) for name in files)
    folders = (name for name in folder.listing.folders if not says_logs(folder.name) or says_checkpoints(name))
    return numbered + sum(map(_is_counted, folders)) >= at_least


def _ends_in_a_number(name: str) -> bool:
    last = stem_of(name).replace("-", "_").rpartition("_")[2]
    return last.isdigit() and "-of-" not in name


def _holds_plain_logs(folder: Probe) -> bool:
    return is_mlflow_run(folder) or any(map(_is_plain_log, folder.listing.files))


def _is_plain_log(name: str) -> bool:
    return (
        name.endswith((*PLAIN_ENDINGS, series.ENDING, wandb.ENDING)) or is_event_file(name) or is_evaluations_file(name)
    )


def log_bytes(folder: Probe) -> int:
    """The size of the files in a folder that may be logs."""
    with suppress(CheckpointError):
        files = [folder.path / name for name in folder.listing.files if _is_plain_log(name) or may_be_table(name)]
        return sum(map(file_size, files_under(folder.path / "metrics") if is_mlflow_run(folder) else files))
    return 0


def _may_hold_logs(folder: Probe) -> bool:
    with suppress(CheckpointError):
        return _holds_plain_logs(folder) or any(map(may_be_table, folder.listing.files))
    return False


def _split_folders(folder: Probe) -> set[str]:
    """`train/` and `validation/`, or the `Loss_train/` and `Loss_val/` that `add_scalars` makes."""
    splits = {name: SPLITS.intersection(words(name)) for name in folder.listing.folders if not is_generated(name)}
    is_set = len({word for found in splits.values() for word in found}) > 1
    has_events = any(map(is_event_file, folder.listing.files))
    return {name for name, found in splits.items() if found and (is_set or has_events)}
