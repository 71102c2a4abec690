"""The large data sets that lie among checkpoints, which are left unread. A file's name and contents must agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttool.adapters.common.companions import label_of
from ckpttool.adapters.common.filenames import names_a_data_set, names_a_model, parse_name
from ckpttool.adapters.common.vocabulary import without_digits
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import declared_suffixes
from ckpttool.containers.glance import glance
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.runs.examine import Candidate


@dataclass(frozen=True)
class DataFile:
    path: Path
    is_plain: bool  # Otherwise it is only likely to be data, and a note says that it was not read.


def as_data_file(file: Probe) -> DataFile | None:
    """None for a file that must be read."""
    with suppress(CheckpointError):  # Reading it will say why.
        finding = glance(file.blob, file.head, declared_suffixes())
        if finding == "read" or label_of(file.name).part is not None:
            return None
        if finding == "no_arrays" or names_a_data_set(file.name):
            return DataFile(file.path, is_plain=True)
        if parse_name(file.name).counter is None and not names_a_model(file.name):
            return DataFile(file.path, is_plain=False)
    return None


def named_as_saves(files: Sequence[DataFile], candidates: Sequence[Candidate]) -> list[DataFile]:
    """`agent_900.pkl` is read beside a model called `agent_500.pkl`, however large its replay buffer has grown."""
    shapes = (
        {without_digits(each.entry.path.name) for each in candidates if each.entry.contents.is_model} if files else ()
    )
    return [file for file in files if without_digits(file.path.name) in shapes]


def notes_on(files: Sequence[DataFile]) -> Iterator[Note]:
    if paths := [file.path for file in files if not file.is_plain]:
        text = f"not read to the end, as large and with no sign of a model: {some(paths)}"
        yield Note("taken_for_data", f"{text}; `ckpttool inspect` reads such a file")
