"""Finding the logs of a run, and saying of each how sure it is that it is this run's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.adapters.common.logs.evaluations import add_evaluations, evaluations_log
from ckpttool.adapters.common.logs.events import add_events, event_log, is_event_file
from ckpttool.adapters.common.logs.folder_names import is_generated, label_of, says_checkpoints, says_logs
from ckpttool.adapters.common.logs.mlflow import add_mlflow, is_mlflow_run
from ckpttool.adapters.common.logs.places import Place, Search, log_bytes
from ckpttool.adapters.common.logs.reader import LogKind, LogReader, of_split
from ckpttool.adapters.common.logs.series import ENDING, add_series, series_log
from ckpttool.adapters.common.logs.starts import as_one_training
from ckpttool.adapters.common.logs.surroundings import labels_in, surroundings_of
from ckpttool.adapters.common.logs.tables import add_tables, table_logs
from ckpttool.adapters.common.logs.wandb import add_wandb, wandb_logs
from ckpttool.adapters.common.vocabulary import without_digits
from ckpttool.adapters.probe import Probe, shared
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, UnreadableError
from ckpttool.model.history import STANDINGS, History, Log, Standing
from ckpttool.model.limits import DEFAULT_MAX_MEMORY, MIB
from ckpttool.model.notes import Note

KINDS: tuple[LogKind, ...] = (add_series, add_tables, add_events, add_evaluations, add_mlflow, add_wandb)
_MOST_DOUBTFUL_PLACES = 4  # Each run of a sweep would otherwise read the logs of all the others.

_LARGE_BYTES = MIB
_skips_large_logs = ContextVar("skips_large_logs", default=False)


class _LargeLog(Exception):
    """A search has met logs that take long to read, and no score is needed."""


@contextmanager
def without_large_logs(is_asked: bool) -> Iterator[None]:
    """For a caller that asks the adapters for a run's history, and has no use for scores."""
    token = _skips_large_logs.set(is_asked)
    try:
        yield
    finally:
        _skips_large_logs.reset(token)


@dataclass(frozen=True)
class _Found:
    log: Log
    place: Place

    @property
    def names(self) -> tuple[str, ...]:
        """Those on the way to it that a person or a tool chose."""
        is_named = self.log.standing == "possible"  # A table with an unusual name.
        return (*self.place.parts, *([self.log.path.stem] if is_named else ()))

    @property
    def slot(self) -> tuple[object, ...]:
        """The same for logs that are alternatives, as those of `runs/a/` and `runs/b/` are."""
        parts = tuple(part if part == self.place.split or not label_of(part) else "*" for part in self.place.parts)
        name = self.log.path.name
        is_tracker = self.log.period is not None
        return parts, self.log.axis, self.log.numbering, "" if is_tracker else without_digits(name)

    def at_most(self, standing: Standing) -> _Found:
        return replace(self, log=replace(self.log, standing=max(self.log.standing, standing, key=STANDINGS.index)))


def search(
    folder: Probe, checkpoints: Sequence[Checkpoint], own_kind: LogKind | None, skips: Callable[[str], bool]
) -> History:
    try:
        return _search(folder, checkpoints, own_kind, skips)
    except _LargeLog:  # The other logs are judged against it, so none is used.
        return History()


def _search(
    folder: Probe, checkpoints: Sequence[Checkpoint], own_kind: LogKind | None, skips: Callable[[str], bool]
) -> History:
    finder = _Finder(folder, checkpoints, KINDS if own_kind is None else (own_kind, *KINDS), skips)
    found = finder.inside()
    if says_checkpoints(folder.name) or not found:
        found += finder.around(folder.parent)
        if says_checkpoints(folder.parent.name) and not found:  # Such as `checkpoints/small/` beside `runs/small/`.
            found += finder.around(folder.parent.parent)
    logs = sorted((each.log for each in found), key=lambda log: STANDINGS.index(log.standing))
    return replace(finder.reader.finish(), logs=tuple(logs))


class _Finder:
    def __init__(
        self, folder: Probe, checkpoints: Sequence[Checkpoint], kinds: Sequence[LogKind], skips: Callable[[str], bool]
    ) -> None:
        self.reader = LogReader()
        self._folder, self._kinds, self._skips = folder, kinds, skips
        self._own = {folder.path, *(each.path for each in checkpoints)}
        self._counts = {n for each in checkpoints for n in (each.step, each.epoch, each.log_step) if n is not None}
        self._label = label_of(folder.name)

    def inside(self) -> list[_Found]:
        search = Search(self._own, self._skips)
        places = search.places(self._folder)
        found = [each for place in places for each in _read(self.reader, place, self._kinds)]
        is_shared = bool(search.other_runs) or search.is_cut_short
        found = [
            each if _is_usual(each.place) else each.at_most("doubtful" if is_shared else "possible") for each in found
        ]
        return _without_rivals(found, self._counts)

    def around(self, home: Probe) -> list[_Found]:
        """The logs in the folder above and in its other subfolders, which may be the experiment's or many's."""
        # The run may have been given as `.`, and so have another path when it is reached from above.
        way = [self._folder.name] if home is self._folder.parent else [self._folder.parent.name, self._folder.name]
        around = surroundings_of(self._folder, home, way, self._skips)
        if named := around.named(self._label):
            return self._claimed(self._in_shared(self.reader, named), [], around.is_shared)
        is_experiment = any(map(label_of, way))  # Otherwise the folder above is the experiment's, whatever lies there.
        near = around.unlabelled if is_experiment else [*around.unlabelled, *around.labelled]
        next_door, is_shared = around.labelled if is_experiment else [], around.is_shared
        if is_shared and len(near) > _MOST_DOUBTFUL_PLACES:
            text = (
                f"the logs in {home.path} are not used: other runs keep their logs there too; "
                "give this run's log with --metrics-file"
            )
            self.reader.notes.append(Note("log_unowned", text))
            return []
        # A reader of their own keeps their faults and goals out of this run's.
        others = self._in_shared(LogReader(), next_door) if len(next_door) <= _MOST_DOUBTFUL_PLACES else []
        return self._claimed(self._in_shared(self.reader, near), others, is_shared)

    def _in_shared(self, reader: LogReader, places: Sequence[Place]) -> list[_Found]:
        """Many runs may look into these, and the usual kinds of log are read there only once."""
        if self._kinds is not KINDS:
            return [each for place in places for each in _read(reader, place, self._kinds)]
        return [each for place in places for each in _read(reader, place, (_add_shared,))]

    def _claimed(self, found: Sequence[_Found], next_door: Sequence[_Found], is_shared: bool) -> list[_Found]:
        if ours := [
            each for each in (*found, *next_door) if any(self._label in labels_in(name) for name in each.names)
        ]:
            return _without_rivals([each.at_most("possible") for each in ours], self._counts)
        found = [each.at_most("doubtful" if is_shared else self._standing_by_names(each)) for each in found]
        others = [each.at_most("next_door") for each in _without_rivals(next_door, self._counts)]
        return [*_without_rivals(found, self._counts), *others]

    def _standing_by_names(self, found: _Found) -> Standing:
        if not self._label:
            return "likely" if says_checkpoints(self._folder.name) and _is_usual(found.place) else "possible"
        chosen = [name for name in found.names if is_generated(self._folder.name) or not is_generated(name)]
        return "doubtful" if any(map(label_of, chosen)) else "possible"


def _add_shared(reader: LogReader, folder: Probe) -> None:
    history = shared(folder.path, folder.max_memory).once(_history_in)
    reader.logs += history.logs
    reader.notes += history.notes


def _history_in(folder: Probe) -> History:
    reader = LogReader()
    for kind in KINDS:
        with reader.noting_failure():
            kind(reader, folder)
    return reader.finish()


def _is_usual(place: Place) -> bool:
    return not place.parts or (len(place.parts) == 1 and says_logs(place.parts[0]) and not label_of(place.parts[0]))


def _read(reader: LogReader, place: Place, kinds: Sequence[LogKind]) -> Iterator[_Found]:
    if _skips_large_logs.get() and log_bytes(place.folder) > _LARGE_BYTES:
        raise _LargeLog
    known = len(reader.logs)
    for kind in kinds:
        with reader.noting_failure():
            kind(reader, place.folder)
    for log in reader.logs[known:]:
        if log.metrics:
            yield _Found(log if place.split is None else of_split(log, place.split), place)


def _without_rivals(found: Sequence[_Found], counts: set[float]) -> list[_Found]:
    """Logs that are alternatives become one if they are the starts of one training, and doubtful otherwise."""
    slots: dict[object, list[_Found]] = {}
    for index, each in enumerate(found):
        slots.setdefault(index if each.log.by_name else each.slot, []).append(each)
    result = []
    for alike in slots.values():
        # A start that failed early has no row near any checkpoint.
        useful = [each for each in alike if any(n + shift in each.log.rows for n in counts for shift in (-1, 0, 1))]
        one = as_one_training([each.log for each in alike]) or as_one_training([each.log for each in useful])
        if one is None:
            result += [each.at_most("doubtful") for each in alike]
        else:
            result.append(replace(alike[0], log=one))
    return result


def logs_in(folder: Probe) -> History:
    """The logs that lie directly in one folder."""
    reader = LogReader()
    with suppress(_LargeLog):
        logs = tuple(each.log for each in _read(reader, Place(folder, ()), (_add_shared,)))
        return replace(reader.finish(), logs=logs)
    return History()


def given_logs(path: Path) -> list[Log]:
    """The scores in a file or folder that the user names."""
    probe = Probe(path, DEFAULT_MAX_MEMORY)
    return [replace(log, standing="certain") for log in (_given_folder if probe.is_folder else _given_file)(probe)]


def _given_file(file: Probe) -> list[Log]:
    if is_event_file(file.name) or b"brain.Event:" in file.head[:64]:
        return [event_log(file.path)]
    if file.head.startswith(b":W&B"):
        return wandb_logs(file.path)
    if file.name.endswith(".npz"):
        return [evaluations_log(file.path)]
    return [series_log(file.path)] if file.name.endswith(ENDING) else table_logs(file.path)


def _given_folder(folder: Probe) -> list[Log]:
    if folder.name == "metrics" and is_mlflow_run(folder.parent):
        folder = folder.parent
    reader, search = LogReader(), Search((), is_under_logs=True)
    found = [each for place in search.places(folder) for each in _read(reader, place, KINDS)]
    logs = [each.log for each in _without_rivals(found, set())]
    if rivals := list(dict.fromkeys(str(log.path) for log in logs if log.standing == "doubtful")):
        detail = f"it holds the logs of more than one training: {', '.join(rivals[:4])}"
        raise RefusedError(folder.path, "several_logs", detail, "Give --metrics-file the one that is this run's")
    if reader.notes:
        detail = f"a log in it cannot be read: {reader.notes[0].rstrip('.')}"
        raise UnreadableError(folder.path, "unreadable_log", detail, "Or give --metrics-file one of the other logs")
    if not logs:
        remedy = "Give a table with a step, epoch or checkpoint column, or a folder of TensorBoard, MLflow or W&B"
        raise UnreadableError(folder.path, "no_logs", "there is no log of scores in it", remedy)
    return logs
