"""Writing a folder for `from_pretrained`: a transformers or diffusers model, a PEFT adapter or a whole pipeline."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.compute.renaming import wrappers_in
from ckpttool.containers.text.files import read_json_object
from ckpttool.containers.tree_json import tensor_leaves
from ckpttool.model.errors import CheckpointError, RefusedError, usage
from ckpttool.model.notes import Note
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied
from ckpttool.model.tree import PickledObject, children, key_text
from ckpttool.storage.files import as_path, exists, files_under, is_dir, is_same_file, lexists, list_folder
from ckpttool.writers import hf_side_files
from ckpttool.writers.bundle import Bundle, ForeignObject, Omission, Packaging, cannot_hold
from ckpttool.writers.hf_config_changes import replaced_fields
from ckpttool.writers.hf_side_files import PIPELINE_INDEX, Sides
from ckpttool.writers.hf_ties import without_tied_heads
from ckpttool.writers.plan import FilePlan, Plan, copied_file
from ckpttool.writers.safetensors import merged_metadata, safetensors_file
from ckpttool.writers.torch import torch_file

DEFAULT_SHARD_SIZE = 5_000_000_000
_TRAINER_FILES = (
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "rng_state.pth",
    "training_args.bin",
    "trainer_state.json",
)


@dataclass
class _Folder:
    bundle: Bundle
    destination: Path
    packaging: Packaging
    files: list[FilePlan] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    objects: list[ForeignObject] = field(default_factory=list)
    omitted: list[Omission] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def add_model(self, weights: Sequence[Tensor], sides: Sides, prefix: str = "") -> None:
        if self.bundle.dequantized:
            hf_side_files.drop_quantization(sides)
        if self.packaging.config is not None:
            self.notes += replaced_fields(self.bundle, sides, prefix)
        self.files += hf_side_files.side_plans(sides, prefix, self.destination, self.bundle.cast_to)
        self.left_out += [*_unread(sides.skipped, self.bundle, self.destination), *sides.displaced]
        stored = list(weights) if self.packaging.tied == "all" else without_tied_heads(weights, sides.config)
        shards = _shards(stored, self.packaging.max_shard_size or DEFAULT_SHARD_SIZE)
        base = sides.weights_base
        if base == "adapter_model" and len(shards) > 1:
            if self.packaging.max_shard_size:
                raise usage("PEFT cannot load an adapter in shards", "Leave out --max-shard-size")
            shards = [stored]
        numbers = [f"-{number:05d}-of-{len(shards):05d}" for number in range(1, len(shards) + 1)]
        names = [f"{base}{number if len(shards) > 1 else ''}.safetensors" for number in numbers]
        metadata = merged_metadata(self.bundle, self.packaging)
        for name, shard in zip(names, shards, strict=True):
            self.files.append(safetensors_file(prefix + name, {t.name: t for t in shard}, metadata, self.bundle.path))
        if len(shards) > 1:
            places = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
            sizes = {
                "total_parameters": sum(t.numel for t in untied(stored)),
                "total_size": sum(t.nbytes for t in stored),
            }
            index = json.dumps({"metadata": sizes, "weight_map": places}, indent=2, sort_keys=True) + "\n"
            names.append(f"{base}.safetensors.index.json")
            self.files.append(copied_file(prefix + names[-1], index.encode()))
        self.remove += [prefix + name for name in _old_weights(self.destination / prefix, base) if name not in names]

    def add_pipeline(self, folder: Path) -> None:
        if self.packaging.tokenizer is not None:
            raise usage("a pipeline keeps its tokenizers in components", "Leave out --tokenizer", folder)
        weights, components = self.bundle.weights, read_json_object(folder / PIPELINE_INDEX)
        for name in filter(components.__contains__, list_folder(folder).folders):
            own = [replace(t, name=t.name[len(name) + 1 :]) for t in weights if t.name.startswith(f"{name}.")]
            config = hf_side_files.config_in(folder / name)
            if config is None:  # A scheduler or a tokenizer.
                copies = {path.relative_to(folder).as_posix(): path for path in files_under(folder / name)}
                self.files += hf_side_files.copy_plans(copies, self.destination)
            elif own:
                sides = Sides(read_json_object(config), config)
                hf_side_files.add_side_files(sides, folder / name)
                self.add_model(own, sides, f"{name}/")
                weights = [tensor for tensor in weights if not tensor.name.startswith(f"{name}.")]
        if rest := [tensor for tensor in self.bundle.tensors if tensor.role != "model"]:
            raise cannot_hold(self.bundle.path, rest, "a pipeline holds only weights, not", "Use --include model")
        if weights:
            problem = "the pipeline has no component for"
            raise cannot_hold(self.bundle.path, weights, problem, "Keep each component's name as its tensors' prefix")
        top = Sides({}, None)
        hf_side_files.add_side_files(top, folder)
        names = sorted((name for name in top.files if "/" not in name), key=lambda name: name == PIPELINE_INDEX)
        self.files += hf_side_files.copy_plans({name: top.files[name] for name in names}, self.destination)

    def add_training_state(self) -> None:
        """Each part goes back to a file of its old name, and what had none goes into training_state.pt."""
        state, weights = self.bundle.state, set(self.bundle.weights)
        names = {Path(name).stem: name for name in _TRAINER_FILES if "trainer_state" in dict(children(state))}
        if is_dir(self.bundle.path):
            names |= {path.stem: path.name for path in self.bundle.source_files if path.suffix != ".safetensors"}
        trees: dict[str, Any] = {}
        rest: dict[Any, Any] = {}
        for key, part in state.items() if isinstance(state, dict) else children(state):
            leaves = {tensor for _, tensor in tensor_leaves(part)}
            if leaves and leaves <= weights:
                self.omitted += _values_among_weights(part, key_text(key))
                continue
            if key == "config" and part == self.bundle.facts.get("config"):
                continue
            if key == "training_state" or (key in names and key not in ("model", "config")):
                trees[names.get(key_text(key), "training_state.pt")] = part
            else:
                rest[key] = part
        if rest:
            earlier = {"training_state": trees["training_state.pt"]} if "training_state.pt" in trees else {}
            trees["training_state.pt"] = {**earlier, **rest}
        for name, tree in trees.items():
            self._add_state_file(name, tree)

    def _add_state_file(self, name: str, tree: Any) -> None:
        if name.endswith(".json"):
            self.files.append(copied_file(name, (json.dumps(tree, indent=2, sort_keys=True) + "\n").encode()))
        else:
            file, objects = torch_file(name, tree, self.bundle.path, self.packaging.keep_objects)
            self.files.append(file)
            self.objects += [replace(each, where=f"{name}/{each.where}".rstrip("/")) for each in objects]


def plan(bundle: Bundle, destination: Path, packaging: Packaging) -> Plan:
    if lexists(destination) and not is_dir(destination):
        raise RefusedError(destination, "exists", "it is a file, but --to hf writes a folder", "Name a folder")
    if not bundle.weights:
        raise RefusedError(bundle.path, "no_tensors", "there are no model weights to write", "Add model to --include")
    output, notes = _Folder(bundle, destination, packaging), []
    folder = hf_side_files.source_folder(bundle) if packaging.config is None else as_path(packaging.config)
    if folder is not None and exists(folder / PIPELINE_INDEX):
        output.add_pipeline(folder)
    else:
        if bundle.whole:
            output.add_training_state()
        sides = hf_side_files.find_sides(bundle, packaging)
        output.add_model(bundle.weights, sides)
        if packaging.tokenizer is not None and is_dir(destination):  # Or the old tokenizer's files would mix with it.
            stale = filter(hf_side_files.is_tokenizer_file, list_folder(destination).files)
            output.remove += [name for name in stale if name not in sides.files]
        if parts := bundle.facts.get("parts"):
            text = f"the source has several models ({', '.join(parts)}); pick one with --part"
            notes.append(Note("several_models", text))
    if wrappers := wrappers_in(tensor.name for tensor in bundle.weights):
        text = f"from_pretrained will not find the names that have {' and '.join(wrappers)} in them; add --unwrap"
        notes.append(Note("wrapped_names", text))
    own = hf_side_files.source_folder(bundle)
    left_out = [] if own is not None and is_same_file(own, destination) else output.left_out
    return Plan(
        path=destination,
        folder=destination,
        files=output.files,
        remove=output.remove,
        omitted=output.omitted + [Omission("other", path.name, "target", kind="file") for path in left_out],
        objects=output.objects,
        notes=[*output.notes, *notes],
    )


def _unread(skipped: Sequence[Path], bundle: Bundle, destination: Path) -> list[Path]:
    """A file that was converted is not left out, nor is a folder of such files, however its path is spelled."""
    names = {path.name for path in skipped}
    files = bundle.source_files
    used = {
        path for path in (destination, *files, *(up for file in files for up in file.parents)) if path.name in names
    }
    return [path for path in skipped if not any(each.name == path.name and is_same_file(path, each) for each in used)]


def _values_among_weights(node: Any, name: str) -> Iterator[Omission]:
    """What a weights file has no place for: extra state, or the pickled module around the weights."""
    if isinstance(node, Tensor):
        return
    if isinstance(node, PickledObject) or not any(tensor_leaves(node)):
        yield Omission("other", name, "target", kind="value")
    else:
        for key, child in children(node):
            yield from _values_among_weights(child, f"{name}/{key_text(key)}")


def _shards(tensors: Sequence[Tensor], limit: int) -> list[list[Tensor]]:
    """In order. A tensor over the limit has a shard to itself."""
    shards: list[list[Tensor]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.nbytes
    return shards


def _old_weights(folder: Path, base: str) -> list[str]:
    """The files of the model now in a folder: its index first, and only the shards that the index names."""
    index, shard = f"{base}.safetensors.index.json", re.compile(rf"{base}-\d+-of-\d+\.safetensors")
    try:
        listed = read_json_object(folder / index).get("weight_map")
    except CheckpointError:
        listed = None
    shards = sorted({str(name) for name in listed.values()}) if isinstance(listed, dict) else []
    names = [index, f"{base}.safetensors", *filter(shard.fullmatch, shards)]
    return [name for name in names if lexists(folder / name)]
