"""The files that lie directly in one save's folder, whoever wrote it: which belong to the save, and what they hold."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ckpttool.adapters.common.filenames import has_checkpoint_ending, parse_name, stem_of
from ckpttool.adapters.common.rank_files import rank_sets, read_ranks
from ckpttool.adapters.common.role_hints import is_scheduler, role_named
from ckpttool.adapters.common.roles import Where, place_tensors
from ckpttool.adapters.common.vocabulary import without_digits, words
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.errors import CheckpointError, DamagedError, MalformedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import ROLES, Role

_LEADING = re.compile(r"(model|weights|checkpoint|ckpt|state|state_dict|net)\.(pt|pth|ckpt|pth\.tar|safetensors)")
_STATE = re.compile(
    r"(?i)optim|sched|rng|random|scaler|state|sampler|loader|replay|(?<![a-z])(ema|opt)(?![a-z])|ema[._]"
)
_NO_PROGRESS = re.compile(r"(?i)scaler|rng|random|sampler|loader|replay")  # Their counters are not the training's.
_PROGRESS = re.compile(r"(meta|metadata|info|progress|metrics|scores|(\w+_)?state)\.json")
_COUNTER = re.compile(r"(^|[-_.=])\d+$")
_NETWORKS = frozenset({
    "actor", "critic", "policy", "value", "reward", "ref", "reference", "generator", "gen", "g", "discriminator",
    "disc", "d", "encoder", "decoder", "backbone", "head", "projector", "teacher", "student", "target", "unet", "vae",
    "transformer", "controlnet", "q", "qf", "rank",
})  # fmt: skip
_KEEPSAKES = frozenset({
    "export", "exported", "merged", "converted", "backup", "bak", "copy", "old", "orig", "quantized", "pruned",
    "release",
})  # fmt: skip
_OUT_OF_REACH = ("permission_denied", "archived", "io_error")
_NEIGHBOURS = 3
_BESIDE_THE_MODEL: tuple[Role, ...] = ("ema", "optimizer", "scheduler", "rng", "other")


@dataclass
class FolderFiles:
    """A folder's files of tensors, by name. Each name stands for one file, or for one from each rank."""

    sets: dict[str, list[str]] = field(default_factory=dict)
    leading: list[str] = field(default_factory=list)  # Named as only a model's weights are.
    state: list[str] = field(default_factory=list)  # Named as training state is.
    others: list[str] = field(default_factory=list)  # Only their contents can tell.
    has_series: bool = False  # Some files count saves of their own, as those of a run do.

    @classmethod
    def of(cls, folder: Probe) -> FolderFiles:
        found = cls(rank_sets(n for n in folder.listing.files if n[0] != "." and has_checkpoint_ending(n)))
        bare = {name: stem_of(_without_count_of(folder, name)) for name in found.sets}
        blanked = [without_digits(stem) for stem in bare.values()]
        for name, stem in bare.items():
            if _LEADING.fullmatch(name):
                found.leading.append(name)
            elif _names_state(stem):
                found.state.append(name)
            elif _is_numbered(stem, blanked):
                found.has_series = True
            else:
                found.others.append(name)
        if found.has_series:
            found.others.clear()
        return found


def _without_count_of(folder: Probe, name: str) -> str:
    """`epoch_7/model_epoch_7.pt` only repeats its folder's count."""
    count = re.search(r"\d{1,18}$", folder.name)
    return re.sub(rf"[-_=]?(?<!\d)0*{int(count[0])}(?!\d)", "", name) if count else name


def _names_state(stem: str) -> bool:
    """The number in `rng_state_3` is a rank and that in `ema_0.999` a decay, but `train_state_3` counts saves."""
    if not _STATE.search(f"{stem}.") or parse_name(stem).spans:
        return False
    if not any(map(str.isdigit, stem)):
        return True
    role = role_named(stem)
    if role == "ema":
        return re.search(r"0\.9\d*$", stem) is not None
    return bool(role or _NO_PROGRESS.search(stem)) and not re.search(r"\d{5}", stem)


def _is_numbered(stem: str, blanked: list[str]) -> bool:
    """`model_5` is, and so is `model5` beside `model6`; `resnet50` by itself is not, nor `critic_2`."""
    if not any(map(str.isdigit, stem)) or (names_a_network(stem) and not re.search(r"\d\d", stem)):
        return bool(parse_name(stem).spans)
    return bool(parse_name(stem).spans or _COUNTER.search(stem)) or blanked.count(without_digits(stem)) > 1


def names_a_network(name: str) -> bool:
    return not _NETWORKS.isdisjoint(words(name)) and not names_a_keepsake(name)


def names_a_keepsake(name: str) -> bool:
    """What a person put there afterwards is no part of the save."""
    return not _KEEPSAKES.isdisjoint(words(name))


def is_usual(folder: Probe, name: str) -> bool:
    """Whether the nearest saves all have a file or subfolder of this name, so that their trainer wrote it."""
    pattern = without_digits(folder.name)
    with suppress(CheckpointError):
        kin = (n for n in folder.parent.listing.folders if n != folder.name and without_digits(n) == pattern)
        listings = [(folder.parent / other).listing for other in islice(kin, _NEIGHBOURS)]
        held = sum(name in (*listing.files, *listing.folders) for listing in listings)
        return held * 2 > len(listings) and not names_a_keepsake(name)
    return False


def read_folder_files(draft: Draft, files: FolderFiles, *, model_is_elsewhere: bool = False) -> None:
    """Read the save's files into the draft's state, each under its stem, and place their tensors."""
    leading = [_add(draft, name, _read(draft, files, name)) for name in files.leading]
    networks = _read_others(draft, files, model_is_elsewhere)
    for name in files.state:
        role = role_named(stem_of(name))
        with draft.part(*((role,) if role else _BESIDE_THE_MODEL if leading or networks else ROLES)):
            _add(draft, name, _read(draft, files, name))
    draft.place(_models(draft, leading, networks, model_is_elsewhere))
    if leading and networks:
        text = f"the model is {files.leading[0]}; the weights of {some(networks)} have the role other"
        draft.notes.append(Note("other_weights", f"{text}, and are read as a model by their file's own path"))
    if any(part.startswith("rank_") or ".rank_" in part for part in draft.parts):
        text = "the ranks' weights do not say how they were split, so each rank's are listed under its name"
        draft.notes.append(Note("ranks_not_joined", text))


def _read(draft: Draft, files: FolderFiles, name: str) -> Any:
    return read_ranks(draft, [draft.probe / each for each in files.sets[name]])


def _add(draft: Draft, name: str, tree: Any) -> str:
    key = name if stem_of(name) in draft.state else stem_of(name)
    draft.state[key] = tree
    return key


def _read_others(draft: Draft, files: FolderFiles, model_is_elsewhere: bool) -> list[str]:
    """Add the files whose contents or neighbours show that they belong. Returns the keys of those with weights."""
    has_model = bool(files.leading) or model_is_elsewhere
    found = {name: _Contents.of(draft.probe, files, name) for name in files.others}
    if not has_model and not any(contents.has_weights for contents in found.values()):
        wanted = [name for name, contents in found.items() if not contents.is_text]  # Nothing better is there.
    else:
        wanted = [name for name, contents in found.items() if contents.belongs(draft.probe, name, has_model)]
    networks = []
    for name in wanted:
        contents = found[name]
        draft.files += contents.draft.files
        draft.documents += contents.draft.documents
        draft.notes += contents.draft.notes
        with draft.part(*(("other",) if has_model else ROLES)):
            if contents.error is not None:
                raise contents.error
            key = _add(draft, name, contents.draft.state)
            networks += [key] * contents.has_weights
    return networks


@dataclass
class _Contents:
    """What a file with an unknown name turned out to hold."""

    draft: Draft
    error: CheckpointError | None = None
    is_text: bool = False
    has_weights: bool = False
    has_training_state: bool = False
    has_data: bool = False  # Arrays with no sign of a model, such as predictions.

    @classmethod
    def of(cls, folder: Probe, files: FolderFiles, name: str) -> _Contents:
        found = cls(Draft(folder, ""))
        try:
            tree = found.draft.state = _read(found.draft, files, name)
            placement = place_tensors(folder.path / name, tree)
        except CheckpointError as error:
            found.error = error
            found.is_text = error.cause == "not_a_checkpoint" and b"\0" not in (folder / files.sets[name][0]).head
            return found
        found.has_training_state = bool(placement.optimizers) or is_scheduler(tree)
        found.has_weights = not placement.loose and any(tensor.role == "model" for tensor in placement.tensors)
        found.has_data = placement.loose and any(tensor.numel > 1 for tensor in placement.tensors)
        return found

    def belongs(self, folder: Probe, name: str, has_model: bool) -> bool:
        if self.is_text or self.has_data or names_a_keepsake(name):
            return False
        is_lost = isinstance(self.error, DamagedError) and not isinstance(self.error, MalformedError)
        is_lost = is_lost or (self.error is not None and self.error.cause in _OUT_OF_REACH)
        if not has_model and (self.has_weights or is_lost):
            return True
        if names_a_network(name) or (self.has_training_state and not self.has_weights):
            return True
        # A pickle that merely cannot be read, as joblib's cannot, says nothing against the save.
        return (self.error is None or is_lost) and is_usual(folder, name)


def _models(draft: Draft, leading: list[str], networks: list[str], is_elsewhere: bool) -> dict[Where, str] | None:
    """Where the model is. None leaves that to the contents."""
    if leading and networks:
        return {(key,): f"{key}." * (len(leading) > 1) for key in leading}
    return {} if is_elsewhere and not leading and not networks else None


def learn_progress(draft: Draft) -> None:
    """Take the step, epoch, scores and config from the files that were read, then from small JSON files."""
    for key, tree in draft.state.items():
        if not _NO_PROGRESS.search(key):
            draft.learn(tree)
    read_progress_files(draft, filter(_PROGRESS.fullmatch, draft.probe.listing.files))


def read_progress_files(draft: Draft, names: Iterable[str]) -> None:
    for name in names:
        path = draft.probe.path / name
        # One with another name may be a log or a list, which is no damage.
        with draft.part("other") if name.endswith("state.json") else suppress(CheckpointError):
            draft.learn(draft.state[_add(draft, name, read_json_object(path))])
            draft.files.append(path)
