"""The names that ModelCheckpoint gives its files, and how its logs count."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.common.logs.reader import renamed
from ckpttool.adapters.common.vocabulary import words
from ckpttool.adapters.frameworks.keras.weights import version_of
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import Axis, History, Log
from ckpttool.model.tree import OrderedState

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
_EPOCH_TAG = re.compile(r"((?P<split>train|validation)/)?epoch_(?P<metric>.+)")
_NAMES_FROM_ONE = (2, 0, 9)  # Before this release, ModelCheckpoint numbered names from 0.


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
    numbering = file.parent.once(_numberings_in).get(file.name)
    return numbering.epoch if numbering else None


def _numberings_in(folder: Probe) -> dict[str, Numbering]:
    return numberings(list(folder.listing.files))


def read_history(folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
    """CSVLogger and TensorBoard count epochs from 0, and ModelCheckpoint's names from 1."""
    history = general_history(folder, checkpoints)
    return replace(history, logs=tuple(map(_as_keras_writes_it, history.logs)), offsets=_offsets(checkpoints))


def _as_keras_writes_it(log: Log) -> Log:
    """`validation/epoch_loss` in an event file is CSVLogger's `val_loss`."""
    if log.numbering != "unlabelled" or not any(map(_EPOCH_TAG.fullmatch, log.metrics)):
        return log
    is_validation = log.path.parent.name == "validation"

    def name_of(tag: str) -> str | None:
        match = _EPOCH_TAG.fullmatch(tag)
        return match and ("val_" if is_validation else "") + match["metric"]

    return replace(renamed(log, name_of), axis="epoch", numbering="unchecked")


def _offsets(checkpoints: Sequence[Checkpoint]) -> dict[Axis, int]:
    """Nothing if the files leave it open. The counts and the scores in the names must then settle it."""
    states = (each.state for each in checkpoints if isinstance(each.state, dict))
    versions = {version_of(state["weights"]) for state in states if isinstance(state.get("weights"), OrderedState)}
    if versions and all(version is not None and version < _NAMES_FROM_ONE for version in versions):
        return {"epoch": 0}
    is_modern = all(version is not None and version >= _NAMES_FROM_ONE for version in versions)
    return {"epoch": 1} if is_modern and all(each.epoch != 0 for each in checkpoints) else {}
