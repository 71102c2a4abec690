"""What the readers of all kinds of log share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from ckpttool.adapters.common.vocabulary import SPLITS, is_setting_name, words
from ckpttool.adapters.probe import Probe
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History, Log, Row
from ckpttool.model.notes import Note

_NEVER_SCORES = ("hp_metric", "_", "config/", "hparams/", "params/", "lr/")


@dataclass
class LogReader:
    """Gathers a run's logs. One that cannot be read becomes a note: it must not hide the checkpoints."""

    logs: list[Log] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    taken: set[Path] = field(default_factory=set)  # The files that a reader has dealt with.

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.notes.append(Note.of(error))

    def add(self, folder: Probe, name: str, read: Callable[[Path], Log | Sequence[Log]]) -> None:
        """Read a file, if it is there and no other reader has taken it."""
        if name in folder.files and (path := folder.path / name) not in self.taken:
            self.taken.add(path)
            with self.noting_failure():
                found = read(path)
                self.logs += [found] if isinstance(found, Log) else found

    def finish(self) -> History:
        return History(tuple(self.logs), tuple(self.goals), tuple(self.notes))


# Adds the logs of one kind that lie directly in a folder.
LogKind = Callable[[LogReader, Probe], None]


@lru_cache(maxsize=4096)
def may_be_score(name: str) -> bool:
    return name != "pid" and not name.startswith(_NEVER_SCORES) and not is_setting_name(name)


def renamed(log: Log, rename: Callable[[str], str | None]) -> Log:
    """The log with other names for its metrics, and without those that get None."""
    names = {old: new for old in log.metrics if (new := rename(old)) is not None}
    unchanged = {old for old, new in names.items() if old == new}

    def changed(row: Row) -> Row:  # A long log has a million rows, so those that stay as they are are not copied.
        return row if row.keys() <= unchanged else {names[name]: value for name, value in row.items() if name in names}

    return replace(
        log,
        rows={count: kept for count, row in log.rows.items() if (kept := changed(row))},
        by_name={name: changed(row) for name, row in log.by_name.items()},
        earlier={
            count: tuple(each._replace(row=changed(each.row)) for each in rows) for count, rows in log.earlier.items()
        },
    )


def of_split(log: Log, split: str) -> Log:
    """`loss` in a folder or file called `val` is `val/loss`. A name that tells its split already is left alone."""
    return renamed(log, lambda name: f"{split}/{name}" if SPLITS.isdisjoint(words(name)) else name)
