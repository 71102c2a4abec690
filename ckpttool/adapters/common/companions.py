"""Files and folders that share a counter and play different parts, and so are one save.

Their names suggest the parts, as in `G_900.pth` and `D_900.pth`, and their contents must bear that out.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from ckpttool.adapters.common.filenames import NAMES_REMEMBERED, Number, numbers_in, stem_of
from ckpttool.adapters.common.role_hints import hint_of
from ckpttool.adapters.common.vocabulary import COUNTING_WORDS, is_score_name, words
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import all_adapters, read_checkpoint
from ckpttool.model.checkpoint import Checkpoint, Problem
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.lazy import Joined
from ckpttool.model.notes import Note
from ckpttool.model.tensor import ROLES, Role

if TYPE_CHECKING:
    from ckpttool.model.run import Part

_ANY_MODEL = {
    "model", "models", "net", "nets", "network", "weights", "params", "checkpoint", "checkpoints", "ckpt", "ckpts",
    "pytorch", "dict", "train", "training", "lr",
}  # fmt: skip
_FIRST_NETWORK = {"g", "gen", "generator", "netg", "actor", "policy", "encoder", "enc"}
_SECOND_NETWORK = {"d", "do", "dis", "disc", "discriminator", "netd", "critic", "decoder", "dec"}
_STATE = {"state", "states", "trainer", "scaler", "sampler", "dataloader"}
_PIECE = {"rank", "shard", "of"}
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}
_NAMED_PARTS: tuple[Part, ...] = ("state", "ema", "network")
_TRAINING_ROLES: tuple[Role, ...] = ("optimizer", "scheduler", "rng")


@dataclass(frozen=True)
class Label:
    """A name, taken apart."""

    name: str  # With its folder, where that is not the one in which saves are being looked for.
    counter: Number | None
    subject: frozenset[object]  # The words and numbers that say which model it is of.
    part: Part | None  # None for a name that could lead a save.
    is_declared: bool = False  # Its framework says that it is a companion, so it need not be readable.

    @property
    def count(self) -> float | None:
        return None if self.counter is None else self.counter.value

    @property
    def names_a_moment(self) -> bool:
        """By a count, or by a word for files that are written over together. An average has a best of its own."""
        is_best = self.part != "ema" and not self.subject.isdisjoint(("best", "final"))
        return self.counter is not None or is_best or not self.subject.isdisjoint(("last", "latest"))


@lru_cache(maxsize=NAMES_REMEMBERED)
def label_of(name: str) -> Label:
    numbers = numbers_in(name)
    counter = counter_in(numbers)
    text, declared = stem_of(name), [word for each in all_adapters() for word in each.companions if word in name]
    for word in declared:
        text = text.replace(word, " ")
    pieces = [n for n in numbers if n.meaning == "label" and _numbers_a_piece(name, n)]
    part = "state" if declared else _part_of(name, words(text), pieces)
    others = [number for number in numbers if number != counter and number not in pieces]
    return Label(name, counter, _subject(words(text), others, part), part, bool(declared))


def counter_in(numbers: Sequence[Number]) -> Number | None:
    """The one of a name's numbers that the files of a save share."""
    counters = (n for meaning in ("step", "epoch", "count", "integer") for n in numbers[::-1] if n.meaning == meaning)
    return next(counters, None)


def _part_of(name: str, found: Sequence[str], pieces: Sequence[Number]) -> Part | None:
    named = set(map(_part_named, found))
    for part in _NAMED_PARTS:
        if part in named:
            return part
    # The first rank or shard leads. Ranks count from 0 and shards from 1.
    is_later = (n.value > name.startswith("-of-", n.span[1]) for n in pieces if not name[: n.span[0]].endswith("-of-"))
    return "piece" if any(is_later) else None


def _subject(found: Sequence[str], numbers: Sequence[Number], part: Part | None) -> frozenset[object]:
    varying = ("score", "decimal") if part == "ema" else ("score",)  # An average may name its decay.
    telling = (word for word in found if _part_named(word) is None and not _says_nothing(word))
    return frozenset([*telling, *(number.value for number in numbers if number.meaning not in varying)])


def _numbers_a_piece(name: str, number: Number) -> bool:
    return not _PIECE.isdisjoint(words(name[: number.span[0]])[-1:]) or name.startswith("-of-", number.span[1])


def _part_named(word: str) -> Part | None:
    if word in _STATE or (hint_of(word) in _TRAINING_ROLES and word not in ("seed", "adam", "adamw", "sgd")):
        return "state"
    return "ema" if hint_of(word) == "ema" else "network" if word in _SECOND_NETWORK else None


def _says_nothing(word: str) -> bool:
    is_filler = any(word in each for each in (_ANY_MODEL, _FIRST_NETWORK, _PIECE, COUNTING_WORDS))
    return is_filler or (is_score_name(word) and word != "best")


def names_a_part(folder_name: str) -> bool:
    """Whether a folder is called only after what it holds of each save, as `models` and `training_states` are."""
    label = label_of(folder_name)
    return label.counter is None and not label.subject


def leader_among(leaders: Sequence[Label], companion: Label) -> Label | None:
    """The one of these, all of the companion's count, that it goes with. None if that is not plain."""
    leaders = [each for each in leaders if {_unit(each), _unit(companion)} != {"step", "epoch"}]
    matches = [each for each in leaders if each.subject == companion.subject]
    if (
        not matches and companion.part == "state" and companion.names_a_moment
    ):  # `optimizer_9.pt` need not repeat the model's name.
        matches = [each for each in leaders if companion.subject < each.subject]
    if companion.part == "network" and "d" in words(companion.name):  # `resnet50d` is a model's name.
        matches = [each for each in matches if "g" in words(each.name)]
    if len(matches) > 1:
        matches = [each for each in matches if _suffix(each) == _suffix(companion)]
    return matches[0] if len(matches) == 1 else None


def _unit(label: Label) -> str | None:
    return None if label.counter is None else label.counter.meaning


def _suffix(label: Label) -> str:
    return PurePosixPath(label.name).suffix


def plays_its_part(label: Label, checkpoint: Checkpoint, roles: Iterable[Role], leader: Label) -> bool:
    """Whether the contents are what the name suggests. `roles` are those of the checkpoint's tensors."""
    held = set(roles)
    is_model = "model" in held and not checkpoint.loose
    if label.part != "state":
        return is_model or (label.part != "network" and bool(held))
    if label.is_declared:
        return True
    if is_model:  # It is a whole save of its own, unless it is named after the leader, as `lora-2-state/` is.
        return label.name.startswith(stem_of(leader.name)) and bool(checkpoint.optimizers)
    # Tensors of no known role under a name such as `states_9.pt` may be data.
    is_plainly_named = hint_of(label.name) in _TRAINING_ROLES
    return is_plainly_named or not held or bool(checkpoint.optimizers) or not held.isdisjoint(_TRAINING_ROLES)


def recorded(checkpoint: Checkpoint, counter: str) -> int | float | None:
    """The "step" or the "epoch" that the contents give, as opposed to the name."""
    if counter in checkpoint.named_counters:
        return None
    return checkpoint.step if counter == "step" else checkpoint.epoch


def are_of_one_moment(leader: Checkpoint, other: Checkpoint, is_named: bool) -> bool:
    """Unless their names say so, they must record the same step or epoch."""
    pairs = [(recorded(leader, name), recorded(other, name)) for name in ("step", "epoch")]
    known = [(ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None][:1]
    return all(ours == theirs for ours, theirs in known) and (is_named or bool(known))


def with_companions(leader: Checkpoint, probe: Probe) -> Checkpoint:
    """A checkpoint with the training state and the average that lie beside it. Its model keeps its names."""
    own = label_of(probe.name)
    if (
        not own.names_a_moment
        or own.part is not None
        or leader.loose
        or not any(t.role == "model" for t in leader.tensors)
    ):
        return leader
    whole = leader
    for label, file in _named_companions(probe):
        if file.path in whole.files:
            continue
        try:
            other = read_checkpoint(file)
        except CheckpointError as error:
            whole = _with_unread(whole, label, file, error)
            continue
        roles = (tensor.role for tensor in other.tensors)
        if plays_its_part(label, other, roles, own) and are_of_one_moment(leader, other, label.names_a_moment):
            whole = _joined(whole, other, label, file.name)
    return whole


def _places_beside(folder: Probe) -> dict[str, Probe]:
    """The folder, and those in it or beside it that are named after a part, by the prefix that they give to names."""
    places = {"": folder}
    with suppress(CheckpointError):  # The folder may be closed to listing, and the file still readable.
        for above in (folder, folder.parent) if names_a_part(folder.name) else (folder,):
            names = (name for name in above.once(_folders_of_parts) if name != folder.name)
            places |= {f"{name}/": above / name for name in names}
    return places


def _folders_of_parts(folder: Probe) -> list[str]:
    return [name for name in folder.listing.folders if name[0].isalpha() and names_a_part(name) and label_of(name).part]


def _named_companions(leader: Probe) -> Iterator[tuple[Label, Probe]]:
    count = label_of(leader.name).count
    found: dict[Label, Probe] = {}
    for prefix, folder in _places_beside(leader.parent).items():
        with suppress(CheckpointError):
            names = _that_may_have(count, (*folder.listing.files, *folder.listing.folders))
            found |= {label: folder / name for name in names if (label := label_of(prefix + name)).count == count}
    leaders = [label for label in found if label.part is None and _is_weights_name(label, found[label], leader)]
    for label, file in found.items():
        chosen = leader_among(leaders, label) if label.part is not None and file.name[0] != "." else None
        if chosen is not None and chosen.name == leader.name:
            yield label, file


def _that_may_have(count: float | None, names: Sequence[str]) -> Sequence[str]:
    """A quick test, which spares parsing every name in a large folder."""
    if count is None:
        return names
    spellings = "|".join(f"{int(count) // unit}{mark}" for mark, unit in _UNITS.items())
    return list(filter(re.compile(rf"(?i)(?:{spellings})(?!\d)").search, names))


def _is_weights_name(label: Label, file: Probe, leader: Probe) -> bool:
    return label.name == leader.name or stem_of(file.name) != file.name


def _with_unread(leader: Checkpoint, label: Label, file: Probe, error: CheckpointError) -> Checkpoint:
    """What is merely in no known format may be anything, and is left alone."""
    if not isinstance(error, DamagedError) or label.part not in ("state", "ema"):
        return leader
    problem = Problem(error, ("ema",) if label.part == "ema" else (*_TRAINING_ROLES, "other"), unreadable=False)
    return replace(leader, files=(*leader.files, file.path), problems=(*leader.problems, problem))


def _joined(leader: Checkpoint, other: Checkpoint, label: Label, key: str) -> Checkpoint:
    files = (*leader.files, *other.files)
    if label.part not in ("state", "ema") or not isinstance(leader.state, dict):
        note = Note("companion_not_read", f"{other.path} was saved with it; give that path to read it")
        return replace(leader, files=files, notes=(*leader.notes, note))
    if label.part == "ema":
        average = {} if leader.by_role("ema") else other.by_role("ema") or other.by_role("model")
        added = [tensor.placed("ema", name, (key, *tensor.where)) for name, tensor in average.items()]
    else:
        state = (tensor for tensor in other.tensors if tensor.role != "model" or other.loose)
        added = [t.placed(_state_role(t.role, key), f"{key}/{t.name}", (key, *t.where)) for t in state]
    counters = {name: value for name in ("step", "epoch") if (value := recorded(other, name)) is not None}
    counters = {name: value for name, value in counters.items() if recorded(leader, name) is None}
    return replace(
        leader,
        files=files,
        tensors=tuple(sorted([*leader.tensors, *added], key=lambda tensor: ROLES.index(tensor.role))),
        step=counters.get("step", leader.step),
        epoch=counters.get("epoch", leader.epoch),
        named_counters=leader.named_counters - counters.keys(),
        state={**leader.state, key: other.state},
        optimizers=(*leader.optimizers, *(other.optimizers if label.part == "state" else ())),
        pickles=(*leader.pickles, *other.pickles),
        checksummed=Joined(leader.checksummed, other.checksummed),
        problems=(*leader.problems, *(replace(each, roles=ROLES[1:], unreadable=False) for each in other.problems)),
    )


def _state_role(role: Role, file_name: str) -> Role:
    if role not in ("model", "other"):
        return role
    return next((each for each in _TRAINING_ROLES if each == hint_of(file_name)), "other")
