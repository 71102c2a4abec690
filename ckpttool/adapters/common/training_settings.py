"""The settings that define a training. What a resume changes, such as paths, dates and the first epoch, is not here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckpttool.adapters.common.vocabulary import words
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.tree import mapping_of, resolve

# Compared without case or punctuation.
_IDENTITY = {"seed", "randomseed", "manualseed", "dataseed", "fold", "foldid", "foldidx", "foldindex", "cvfold"}
_LEARNING_RATE = {"lr", "learningrate", "baselr", "blr", "initlr", "initiallr", "maxlr", "peaklr"}
_LENGTH = {
    "epochs", "numepochs", "nepochs", "maxepochs", "maxepoch", "totalepochs", "numtrainepochs", "maxsteps", "maxiter",
    "maxiters", "totalsteps", "trainsteps", "trainiters", "maxtrainsteps", "numtrainingsteps",
}  # fmt: skip
_DEFINING = _IDENTITY | _LEARNING_RATE | _LENGTH
# A trainer's own state has the planned length, beside a rate and a count of epochs that are where it has got to.
_SECTIONS = {"args": _DEFINING, "arguments": _DEFINING, "trainer": _IDENTITY | _LENGTH - {"epochs"}}
_MAX_DEPTH = 2  # Deeper down, as in a serialized optimizer, a learning rate is the current one and not a setting.
_MAX_KEYS = 1000


def defining_settings(checkpoint: Checkpoint) -> dict[str, object]:
    found = dict(_find(checkpoint.config, _DEFINING, _MAX_DEPTH))
    top = mapping_of(checkpoint.state) or {}
    for key, section in top.items() if len(top) <= _MAX_KEYS else ():
        for word in words(key) if isinstance(key, str) and "." not in key else ():
            found |= _find(section, _SECTIONS[word], 1, f"{key}.") if word in _SECTIONS else ()
    # Beside the weights, `lr` and `epochs` are as likely to be where the training has got to.
    return found | dict(_find(top, _IDENTITY, 1))


def is_learning_rate(key: str) -> bool:
    return "".join(words(key.rpartition(".")[2])) in _LEARNING_RATE


def _find(node: Any, wanted: set[str], depth: int, prefix: str = "") -> Iterator[tuple[str, object]]:
    mapping = mapping_of(node) or {}
    for key, value in mapping.items() if len(mapping) <= _MAX_KEYS else ():
        if not isinstance(key, str):
            continue
        plain = resolve(value)
        if isinstance(plain, (int, float, str)) and plain == plain and "".join(words(key)) in wanted:
            yield prefix + key, plain
        elif depth > 1:
            yield from _find(plain, wanted, depth - 1, f"{prefix}{key}.")
