"""The weights in a `save_pretrained` folder: one file or indexed shards, in any variant."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers import manifest
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Problem
from ckpttool.model.errors import CheckpointError, DamagedError, RefusedError, UnreadableError, corrupt
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import OrderedState, mapping_of, resolve

_BASES = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_BASE = rf"(?P<base>{'|'.join(_BASES)})(?:_(?P<number>\d{{1,3}}))?"
_VARIANT = r"(?:\.(?P<variant>[\w-]+?))?"
_ENCODING = r"\.(?P<encoding>safetensors|bin)"
_SHARD = re.compile(rf"{_BASE}{_VARIANT}-\d+-of-\d+(?:\.[\w-]+)?{_ENCODING}")
_SINGLE = re.compile(_BASE + _VARIANT + _ENCODING)
_INDEXES = (
    re.compile(rf"{_BASE}{_ENCODING}\.index{_VARIANT}\.json"),
    re.compile(rf"{_BASE}{_VARIANT}{_ENCODING}\.index\.json"),
)
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".safetensors.index.json", ".bin.index.json")
_NOT_WEIGHTS = re.compile(r"optim|sched|scaler|sampler|rng_|random_|training_|_state")
_NAMES_A_SAVE = re.compile(r"(?i)(?<![a-z])(last|latest|best)(?![a-z])")
_MODEL_CONFIG_KEYS = frozenset({"model_type", "architectures", "_class_name"})
_SAVE_AGAIN = "Save or download the whole model again"


@dataclass(frozen=True)
class WeightSet:
    name: str  # The file, the index, or a shard whose index is absent.
    base: str
    number: int  # accelerate numbers the models after the first.
    variant: str | None
    encoding: str
    kind: str  # "single", "index" or "shard"

    @property
    def preference(self) -> tuple[bool, bool, int, bool, bool]:
        """Lowest first, in the order in which `from_pretrained` looks."""
        is_adapter, order = self.base == "adapter_model", ("single", "index").count(self.kind)
        return self.variant is not None, is_adapter, -order, self.encoding == "bin", self.kind == "index"


def parse_weight_name(name: str) -> WeightSet | None:
    for kind, pattern in (("shard", _SHARD), ("single", _SINGLE), *(("index", each) for each in _INDEXES)):
        match = pattern.fullmatch(name)
        # `model.step500.safetensors` is a save of a run, and `model.bin` is no name of Hugging Face's.
        if match and name != "model.bin" and not parse_name(match["variant"] or "").spans:
            return WeightSet(name, match["base"], int(match["number"] or 0), match["variant"], match["encoding"], kind)
    return None


def weight_sets(folder: Probe, number: int = 0) -> list[WeightSet]:
    """The sets of weights in a folder, the preferred one first."""
    parsed = (parse_weight_name(name) for name in folder.listing.files)
    sets = [each for each in parsed if each is not None and each.number == number]
    indexed = any(each.kind == "index" for each in sets)
    shards = [] if indexed else [each for each in sets if each.kind == "shard"][:1]
    usual = sorted([*(each for each in sets if each.kind != "shard"), *shards], key=lambda each: each.preference)
    chosen = folder.once(_named_otherwise) if number == 0 and "config.json" in folder.files else None
    return usual if chosen is None else [chosen, *(each for each in usual if each.name != chosen.name)]


def _named_otherwise(folder: Probe) -> WeightSet | None:
    """The weights that the config names, or the only ones that lie beside a model's config."""
    files = [name for name in folder.listing.files if name.endswith(_WEIGHT_ENDINGS) and not name.startswith(".")]
    usual = [each for each in map(parse_weight_name, files) if each is not None]
    unusual = [name for name in files if parse_weight_name(name) is None and not _NOT_WEIGHTS.search(name)]
    if usual and not unusual and not any(each.variant for each in usual):  # Spares nearly every folder a read.
        return None
    try:
        config = read_json_object(folder.path / "config.json")
    except CheckpointError:  # Reading the folder will say why.
        return None
    name = _named_in(config)
    if name is None and not usual and config.keys() & _MODEL_CONFIG_KEYS:
        name = _only_weights(folder, unusual)
    if name is None:
        return None
    return WeightSet(name, "model", 0, None, "safetensors", "index" if name.endswith(".json") else "single")


def _named_in(config: dict[str, Any]) -> str | None:
    name = config.get("transformers_weights")
    return name if isinstance(name, str) and not _leads_outside(name) else None


def _leads_outside(name: str) -> bool:
    """Judged by the name and not by where a link leads, as the Hub's cache is made of links."""
    return Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name


def _only_weights(folder: Probe, names: list[str]) -> str | None:
    """A counter or `last` in a name makes the folder a run, and so does a file with more in it than a state dict."""
    indexes = [name for name in names if name.endswith(".json")]
    names = [name for name in names if not (indexes and re.search(r"-\d+-of-\d+\.", name))]
    if len(names) != 1 or parse_name(names[0]).spans or _NAMES_A_SAVE.search(names[0]):
        return None
    if indexes or names[0].endswith(".safetensors"):
        return names[0]
    document = (folder / names[0]).document_or_none()
    held = mapping_of(document.tree) if document else None
    return names[0] if held and all(isinstance(resolve(value), Tensor) for value in held.values()) else None


def read_weights(draft: Draft, folder: Probe, number: int = 0) -> Any:
    """The state dict that `from_pretrained` would read. What goes wrong is recorded in the draft's problems."""
    chosen, *others = weight_sets(folder, number)
    if chosen.variant is not None and any(other.variant != chosen.variant for other in others):
        detail = f"there are only variants of the weights: {', '.join(each.name for each in (chosen, *others))}"
        raise RefusedError(folder.path, "ambiguous", detail, "Give the path of the one to read")
    if others:
        names = ", ".join(other.name for other in others)
        text = f"read {chosen.name}, not {names}; give a file's own path to read that one"
        draft.notes.append(Note("other_weights", text))
    with draft.part("model"):
        if chosen.kind == "shard":
            detail = "there are shards but no index, which is written last"
            raise DamagedError(
                folder.path, "missing_file", detail, "Wait if it is still being saved; else copy it again"
            )
        if chosen.kind == "index":
            return read_shards(draft, folder / chosen.name)
        document = draft.read(folder / chosen.name)
        restored = manifest.restore(document) if manifest.has_manifest(document) else None
        if restored is not None and any(tensor.role != "model" for tensor in restored.tensors):
            text = f"{chosen.name} holds training state too; give its own path to read that"
            draft.notes.append(Note("state_not_read", text))
            draft.metadata |= restored.metadata
            return {tensor.name: tensor for tensor in restored.tensors if tensor.role == "model"}
        draft.metadata |= document.metadata
        return document.tree
    return {}


def read_shards(draft: Draft, index: Probe) -> OrderedState:
    draft.files.append(index.path)
    listed, merged = _names_by_shard(index), OrderedState()
    weight_map: dict[str, str] = {}
    for shard in sorted(listed):
        with draft.part("model"):
            names = json.loads(listed[shard])
            held = _read_shard(draft, index, shard, len(names))
            merged.attributes.update(getattr(held, "attributes", {}))
            absent = list(filterfalse(held.__contains__, names))
            if not absent and len(held) == len(names):
                merged.update(held)
                continue
            weight_map = weight_map or {name: file for file, text in listed.items() for name in json.loads(text)}
            unlisted = [
                name for name in held if weight_map.get(name) != shard and isinstance(resolve(held[name]), Tensor)
            ]
            if extra := [name for name in unlisted if name not in weight_map and name not in merged]:
                text = f"{shard} holds {some(extra)}, which the index does not list; from_pretrained loads them anyway"
                draft.notes.append(Note("not_in_index", text))
                unlisted = sorted({*unlisted} - {*extra})
            if absent:
                _mismatch(draft, index.path, f"the index places {some(absent, 1)} in {shard}, which does not hold it")
            if unlisted:
                _mismatch(draft, index.path, f"{shard} holds {some(unlisted, 1)}, which the index does not place there")
            merged.update({name: held[name] for name in held if name not in merged or weight_map.get(name) == shard})
    return merged


def _names_by_shard(index: Probe) -> dict[str, str]:
    """Each shard's names as one JSON text. Kept apart, they would pin all the memory that the index took."""
    weight_map = read_json_object(index.path).get("weight_map")
    if not isinstance(weight_map, dict) or not set(map(type, weight_map.values())) <= {str}:
        raise corrupt(index.path, "it has no weight_map from tensor names to files")
    listed: defaultdict[str, list[str]] = defaultdict(list)
    for name, shard in weight_map.items():
        listed[shard].append(name)
    return {shard: json.dumps(names) for shard, names in listed.items()}


def _read_shard(draft: Draft, index: Probe, shard: str, count: int) -> Any:
    if _leads_outside(shard):
        detail = f"the index names {shard}, which is outside its folder"
        raise UnreadableError(index.path, "external_reference", detail, "Put the shards beside the index")
    file = index.parent / shard
    try:
        document = draft.read(file)
    except CheckpointError as error:
        if error.cause != "not_found":
            raise
        draft.files.pop()
        detail = f"this shard is missing; {index.name} places {count:,} tensors in it"
        raise DamagedError(file.path, "missing_shard", detail, "Copy or download it again") from error
    draft.metadata |= document.metadata
    held = mapping_of(document.tree)
    if held is None:
        raise corrupt(file.path, "the shard is not a dict of tensors")
    return held


def _mismatch(draft: Draft, index: Path, detail: str) -> None:
    draft.problems.append(Problem(DamagedError(index, "index_mismatch", detail, _SAVE_AGAIN), ("model",), False))
