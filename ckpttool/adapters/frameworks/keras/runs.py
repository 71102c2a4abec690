"""The names that ModelCheckpoint gives its files, and CSVLogger's tables."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs import CHECKPOINT_FOLDERS, LogReader, disagree, table_logs
from ckpttool.adapters.common.vocabulary import is_score_name, is_setting_name, words
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import decode_text
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import History, Log

ENDING = re.compile(r"(\.weights)?\.(keras|h5|hdf5)$|\.weights\.json$")
SHARD = re.compile(r"(?P<base>.*)_(?P<number>\d{5})\.weights\.h5")
# A score, or else a whole number. In `02.0.45` the score is the last two parts.
_NUMBER = re.compile(
    r"(?P<score>(?:(?<=[-_=])-)?(?:\d+\.\d+(?!\d|\.\d)(?:e[-+]?\d+)?|(?<![A-Za-z])(?:nan|inf)(?![A-Za-z])))|\d+"
)
_DATE = re.compile(r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_T]\d\d[-_:]?\d\d([-_:]?\d\d)?(?![\d.]))?")
_MAY_TOUCH_THE_EPOCH = {"e", "cp", "model", "weights", "checkpoint", "ckpt"}  # But `resnet50` and `v2` are names.
_COUNTS_SOMETHING_ELSE = {
    "fold", "split", "seed", "run", "trial", "version", "v", "exp", "experiment", "rank", "worker", "batch", "bs",
    "size", "units", "dim", "member", "client", "task",
}  # fmt: skip
_MAX_EPOCH_DIGITS = 6
_LOG_HEADER = re.compile(r"(^|\n)[\"' ]*epoch[\"' ]*[,;\t|]", re.IGNORECASE)


class Numbering(NamedTuple):
    epoch: int
    series: str


def index_name(shard: re.Match[str]) -> str:
    return f"{shard['base']}.weights.json"


def is_shard(name: str, folder: Probe) -> bool:
    """Shards count from 0 and epochs from 1, which is all that tells them apart once the index is lost."""
    shard = SHARD.fullmatch(name)
    return shard is not None and bool({index_name(shard), f"{shard['base']}_00000.weights.h5"} & folder.files)


def _candidates(name: str) -> list[Numbering]:
    """Each whole number in a name that could be the epoch."""
    ending = ENDING.search(name)
    if ending is None:
        return []
    stem, named = name[: ending.start()], parse_name(name)
    if named.epoch is None and named.step is not None:
        return []
    numbers = list(_NUMBER.finditer(_DATE.sub(lambda date: "#" * len(date[0]), stem)))
    wholes = [number for number in numbers if not number["score"] and len(number[0]) <= _MAX_EPOCH_DIGITS]
    found = []
    for whole in wholes:
        before, word = stem[: whole.start()], "".join(words(re.split(r"\d", stem[: whole.start()])[-1])[-1:])
        if named.epoch is not None:
            fits = int(whole[0]) == named.epoch and any(start == whole.start() for start, _ in named.spans)
        else:
            is_apart = not before[-1:].isalpha() or word in _MAY_TOUCH_THE_EPOCH
            fits = is_apart and not stem[whole.end() :][:1].isalpha() and word not in _COUNTS_SOMETHING_ELSE
        if fits:
            series = name
            for number in reversed(numbers):
                if number is whole or number["score"]:
                    series = series[: number.start()] + ("N" if number is whole else "X") + series[number.end() :]
            found.append(Numbering(int(whole[0]), series))
    return found


def numberings(names: list[str]) -> dict[str, Numbering]:
    """Of several whole numbers in a name, the epoch is the only one that changes from file to file."""
    candidates = {name: _candidates(name) for name in names}
    epochs: dict[str, set[int]] = {}
    for each in (each for own in candidates.values() for each in own):
        epochs.setdefault(each.series, set()).add(each.epoch)
    chosen = {n: [e for e in own if len(own) == 1 or len(epochs[e.series]) > 1] for n, own in candidates.items()}
    return {name: own[0] for name, own in chosen.items() if len(own) == 1}


def epoch_of(file: Probe) -> int | None:
    own = _candidates(file.name)
    if not own or (SHARD.fullmatch(file.name) and is_shard(file.name, file.parent)):
        return None
    if len(own) == 1:
        return own[0].epoch
    numbering = numberings(list(file.parent.listing.files)).get(file.name)
    return numbering.epoch if numbering else None


def read_history(folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
    """CSVLogger's file has any name, so it is told by its header. It counts epochs from 0, and file names from 1."""
    reader = LogReader()
    for place in _log_places(folder):
        with reader.noting_failure():
            for name in place.listing.files:
                with reader.noting_failure():
                    if name.lower().endswith((".csv", ".tsv", ".log", ".txt")) and _is_log(place / name):
                        reader.logs += table_logs(place.path / name, "epoch", offset=1)
        if reader.logs:
            break
    if disagree(reader.logs):
        names = ", ".join(log.path.name for log in reader.logs)
        reader.notes.append(f"{names} give different scores for one epoch, so none is used; keep only this run's here")
        reader.logs.clear()
    reader.logs = [_without_other_trainings(log, checkpoints) for log in reader.logs]
    return reader.finish()


def _without_other_trainings(log: Log, checkpoints: Sequence[Checkpoint]) -> Log:
    """A second `fit` logs the same epochs again. A row that lacks the score in a file's name is not that file's."""
    named = [(each.epoch, _scores_in(each.path.name)) for each in checkpoints if each.epoch in log.rows]
    uses = Counter(text for _, scores in named for text in scores)
    foreign = set()
    for epoch, scores in named if len(named) > 1 else ():
        values = log.rows[epoch or 0].values()
        may_be_settings = all(uses[text] > 1 for text in scores)
        if not may_be_settings and not any(_rounds_to(value, text) for text in scores for value in values):
            foreign.add(epoch)
    return replace(log, rows={epoch: row for epoch, row in log.rows.items() if epoch not in foreign})


def _scores_in(name: str) -> set[str]:
    """The decimals in a name, but for those right after a word such as `lr`."""
    labelled = ((re.split(r"\d", name[: n.start()])[-1], n[0]) for n in _NUMBER.finditer(name) if n["score"])
    return {text for label, text in labelled if not is_setting_name(label)}


def _rounds_to(value: float, text: str) -> bool:
    named = float(text)
    if not (math.isfinite(named) and math.isfinite(value)):
        return str(abs(named)) == str(abs(value))
    digits, _, exponent = text.partition("e")
    last_place = 10.0 ** min(int(exponent or 0) - len(digits.partition(".")[2]), 300)
    return math.isclose(abs(value), abs(named), rel_tol=1e-6, abs_tol=last_place * 0.51)


def _log_places(folder: Probe) -> Iterator[Probe]:
    yield folder
    if "logs" in folder.listing.folders:
        yield folder / "logs"
    if {*CHECKPOINT_FOLDERS, "models"} & set(words(folder.name)):
        yield folder.parent
        if "logs" in folder.parent.listing.folders:
            yield folder.parent / "logs"


def _is_log(file: Probe) -> bool:
    head = decode_text(file.head)
    has_epoch = _LOG_HEADER.search(head) or (file.name.lower().endswith(".csv") and "epoch" in words(head))
    return bool(has_epoch) and is_score_name(head)
