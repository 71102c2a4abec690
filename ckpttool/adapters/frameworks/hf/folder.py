"""What folder checkpoints have in common: weights, a config, and state files that are told by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckpttool.adapters.base import Save
from ckpttool.adapters.common.filenames import parse_name, stem_of
from ckpttool.adapters.common.folder_files import FolderFiles
from ckpttool.adapters.common.role_hints import role_named
from ckpttool.adapters.common.save_folders import name_kind
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.shards import parse_weight_name, read_weights, weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.errors import CheckpointError

ACCELERATE_MARK = "random_states_0.pkl"
CONFIG_FILES = ("config.json", "adapter_config.json")
_STATE_FILE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint|dl_state_dict|training_args"
    r"|training_state|trainer_state|ema|ema_model|model_ema|lr_scheduler)(_\d+)?\.(pt|pth|bin|pkl|safetensors)"
)
_SIDE_FILE = re.compile(
    r"(\w+_config|tokenizer|special_tokens_map|added_tokens|vocab|normalizer|chat_template|modules)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja|README\.md"
)
# What `save_pretrained` of a tokenizer, a processor or a model with code of its own writes beside the weights.
PRETRAINED_FILES = (
    "config.json", "*_config.json", "tokenizer.json", "tokenizer.model*", "tekken.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "*.tiktoken", "*.spm", "spiece.model",
    "spm.model", "sentencepiece*.model", "normalizer.json", "chat_template.j*", "additional_chat_templates/*.jinja",
    "configuration_*.py", "modeling_*.py", "tokenization_*.py", "processing_*.py", "image_processing_*.py",
    "modules.json", "config_sentence_transformers.json", "[0-9]_*/config.json", "[0-9]_Dense/*model.*",
)  # fmt: skip
# DeepSpeed leaves these beside the subfolder that it saves into.
_DEEPSPEED_FILES = ("latest", "zero_to_fp32.py", "zero_to_torch.py")


def read_pretrained(draft: Draft) -> None:
    """Read a folder's models, config and state files into the draft's state, and place their tensors."""
    folder = draft.probe
    keys = ["model"] if weight_sets(folder) else []
    while keys and ACCELERATE_MARK in folder.files and weight_sets(folder, len(keys)):
        keys.append(f"model_{len(keys)}")
    for number, key in enumerate(keys):
        draft.state[key] = read_weights(draft, folder, number)
    is_adapter = bool(keys) and weight_sets(folder)[0].base == "adapter_model"
    for name in [name for name in CONFIG_FILES[:: -1 if is_adapter else 1] if name in folder.files][:1]:
        if read_config(draft, folder, name):
            draft.state["config"] = draft.config
    read_state_files(draft, _state_files(folder))
    draft.files += side_files(folder)
    draft.files += [folder.path / name for name in _DEEPSPEED_FILES if name in folder.files and folder.listing.folders]
    for name in () if keys else named_adapters(folder):
        keys.append(name)
        draft.state[name] = read_weights(draft, folder / name)
        draft.files.append(folder.path / name / "adapter_config.json")
        with draft.part("other"):
            draft.config = draft.config or read_json_object(draft.files[-1])
    draft.loads_every_name = "config.json" in folder.files
    draft.place({(key,): f"{key}." if len(keys) > 1 else "" for key in keys})


def _state_files(folder: Probe) -> list[str]:
    """Those with the usual names. In the folder of one save, any that is named as training state is."""
    names = set(filter(_STATE_FILE.fullmatch, folder.listing.files))
    if name_kind(folder.name) == "save":
        files = FolderFiles.of(folder)
        names.update(name for key in files.state for name in files.sets[key] if parse_weight_name(name) is None)
    return [name for name in folder.listing.files if name in names]


def read_config(draft: Draft, folder: Probe, name: str = CONFIG_FILES[0]) -> bool:
    """Take the folder's config file as the checkpoint's. False if it has none that can be read."""
    if name in folder.files:
        draft.files.append(folder.path / name)
        with draft.part("other"):
            draft.config = read_json_object(folder.path / name)
            return True
    return False


def named_adapters(folder: Probe) -> list[str]:
    """PEFT saves an adapter that is not called "default" in a subfolder of its name."""
    names = [name for name in folder.listing.folders if not parse_name(name).spans]
    return [name for name in names if "adapter_config.json" in (folder / name).files and weight_sets(folder / name)]


def side_files(folder: Probe) -> list[Path]:
    """The tokenizer's files and the like, which go with a model and hold no tensors."""
    return [folder.path / name for name in folder.listing.files if _SIDE_FILE.fullmatch(name)]


def read_state_files(draft: Draft, names: Iterable[str]) -> None:
    """Each file becomes a key of the state, named by its stem."""
    for name in names:
        key = stem_of(name) if stem_of(name) not in draft.state else name
        role = role_named(key)
        with draft.part(*((role,) if role else ("ema", "optimizer", "scheduler", "rng", "other"))):
            draft.state[key] = draft.read(draft.probe / name).tree


def numbered_folders(parent: Probe, pattern: re.Pattern[str], marker: str, series: str) -> Iterator[Save]:
    """The saves of a framework that writes `marker` last into each folder, if any folder here has it.

    The pattern's first group is the step.
    """
    matches = [match for name in parent.listing.folders if (match := pattern.fullmatch(name))]
    marked = {match[0]: _has(parent / match[0], marker) for match in matches}
    if any(marked.values()):
        for match in matches:
            unfinished = f"it has no {marker}, which is written last" if marked[match[0]] is False else None
            yield Save(parent.path / match[0], series, step=int(match[1]), unfinished=unfinished)


def _has(folder: Probe, name: str) -> bool | None:
    try:
        return name in folder.files
    except CheckpointError:  # Unknown. Reading the folder will say why.
        return None
