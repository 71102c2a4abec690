"""What goes with the weights in a Hugging Face folder: the config, the tokenizer and other side files."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.lora.adapter import has_lora_layers
from ckpttool.adapters.common.quantized.settings import SETTINGS_FILES, SETTINGS_KEYS, settings_in, without_settings
from ckpttool.adapters.registry import all_adapters
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import files_of
from ckpttool.storage.files import (
    as_path,
    files_under,
    is_dir,
    is_folder,
    is_same_file,
    lexists,
    list_folder,
    open_file,
)
from ckpttool.writers.bundle import Bundle, Packaging
from ckpttool.writers.plan import FilePlan, copied_file

PIPELINE_INDEX = "model_index.json"
_CONFIGS = ("config.json", "adapter_config.json")
_OWN_WEIGHTS = re.compile(r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)[.-].*")
# Weights in any encoding, and training state: a copy would be stale, or is not the model's.
_NOT_A_SIDE_FILE = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|pkl|h5|msgpack|onnx|onnx_data|gguf|ot|tflite|distcp|metadata)|.*\.index(\.[\w-]+)?\.json"
    r"|trainer_state\.json|latest|zero_to_fp32\.py|events\.out\.tfevents.*"
)
_VOCABULARY_FILE = re.compile(r"tokenizer\.json|tekken\.json|.*\.(model|tiktoken)|vocab\.(json|txt)")
_TOKENIZER_FILE = re.compile(
    rf"{_VOCABULARY_FILE.pattern}|(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.*"
)
_USAGE_FILE = re.compile(r"(generation|\w*processor)_config\.json")
_CONFIG_DTYPES = (DType.FLOAT64, DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)  # What a model can be built in.


@dataclass
class Sides:
    config: dict[str, Any]
    config_file: Path | None  # Where the config was read from, unless it has been changed since.
    files: dict[str, Path] = field(default_factory=dict)  # By their names in the output.
    skipped: list[Path] = field(default_factory=list)  # No side files: weights and training state.
    displaced: list[Path] = field(default_factory=list)  # The source's side files that another folder's stand in for.

    def change(self, config: dict[str, Any]) -> None:
        if config != self.config:
            self.config, self.config_file = config, None

    @property
    def config_name(self) -> str:
        return _CONFIGS["peft_type" in self.config]

    @property
    def weights_base(self) -> str:
        if "peft_type" in self.config:
            return "adapter_model"
        return "diffusion_pytorch_model" if "_diffusers_version" in self.config else "model"


def source_folder(bundle: Bundle) -> Path | None:
    """The folder whose side files are the source's: itself, its chosen part's, or that of a weights file."""
    folder = _folder_of(bundle.base or bundle.path, bundle.part)
    if folder is None or config_in(folder) or (folder / PIPELINE_INDEX).exists():
        return folder
    # A training save may keep its model in a subfolder, such as unet/.
    homes = {file.parent for file in files_of(bundle.weights)}
    inner = homes.pop() if len(homes) == 1 else folder
    return inner if folder in inner.parents and config_in(inner) else folder


def _folder_of(path: Path, part_name: str | None = None) -> Path | None:
    if is_dir(path):
        part = path / part_name if part_name else None
        return part if part and (path / PIPELINE_INDEX).exists() and part.is_dir() else path
    has_config = any((path.parent / name).exists() for name in _CONFIGS)
    return path.parent if has_config and _OWN_WEIGHTS.fullmatch(path.name) else None


def chosen_config(bundle: Bundle, packaging: Packaging) -> tuple[Sides, Path | None]:
    """The config to write, as yet without side files, and the folder that has those."""
    given = None if packaging.config is None else as_path(packaging.config)
    folder = source_folder(bundle)
    if given is not None and is_folder(given):
        folder, given = given, None
    file = given or (config_in(folder, any("lora_" in each.name for each in bundle.weights)) if folder else None)
    return Sides(read_json_object(file) if file else dict(bundle.facts.get("config") or {}), file), folder


def find_sides(bundle: Bundle, packaging: Packaging) -> Sides:
    sides, folder = chosen_config(bundle, packaging)
    if sides.config_file is None and not {"model_type", "peft_type"} & sides.config.keys():
        detail = "there is no config.json for it, and from_pretrained needs one"
        raise RefusedError(
            folder or bundle.path, "no_config", detail, "Give the model's config.json with --config FILE"
        )
    _require_same_kind(bundle, sides)
    _add_model_files(sides, folder)
    if folder != (own_folder := source_folder(bundle)):  # Only what the source has can be left out.
        own = Sides(sides.config, None)
        _add_model_files(own, own_folder)
        sides.skipped, sides.displaced = own.skipped, [p for name, p in own.files.items() if name not in sides.files]
    if bundle.base is not None and (adapter := _folder_of(bundle.path)):
        _add_adapter_tokenizer(sides, adapter)
    if packaging.tokenizer is not None:
        _replace_tokenizer(sides, as_path(packaging.tokenizer))
    config = {**sides.config, **_lost_settings(bundle, sides), **bundle.config_changes}
    config.pop("transformers_weights", None)  # It names the old file, and the weights get the usual name.
    sides.change(config)
    return sides


def _drop_foreign_markers(sides: Sides, folder: Path) -> None:
    """Another trainer's completion marker would make the output read as one of its saves."""
    markers = [] if config_in(folder) else [marker for adapter in all_adapters() for marker in adapter.markers]
    for name in [name for name in sides.files if any(fnmatchcase(name, marker) for marker in markers)]:
        sides.skipped.append(sides.files.pop(name))


def _add_model_files(sides: Sides, folder: Path | None) -> None:
    """What lies in a folder of another kind is its framework's bookkeeping."""
    if folder is not None and (config_in(folder) or any(map(_OWN_WEIGHTS.fullmatch, list_folder(folder).files))):
        add_side_files(sides, folder)
        _drop_foreign_markers(sides, folder)


def has_tokenizer(folder: Path) -> bool:
    names = list_folder(folder).files
    return "tokenizer_config.json" in names or any(map(_VOCABULARY_FILE.fullmatch, names))


def _replace_tokenizer(sides: Sides, folder: Path) -> None:
    """Files of two tokenizers are never mixed."""
    if not is_folder(folder) or not has_tokenizer(folder):
        detail = "it is not a folder with a tokenizer in it"
        raise RefusedError(folder, "no_tokenizer", detail, "Give --tokenizer the folder that holds tokenizer.json")
    given = Sides({}, None)
    add_side_files(given, folder)
    wanted = {name: path for name, path in given.files.items() if is_tokenizer_file(name)}
    replaced = {name: sides.files.pop(name) for name in list(sides.files) if is_tokenizer_file(name)}
    sides.displaced = [path for path in sides.displaced if path.name not in wanted]
    sides.displaced += [path for name, path in replaced.items() if name not in wanted]
    sides.files |= wanted


def is_tokenizer_file(name: str) -> bool:
    """Custom tokenizer code goes with the tokenizer that names it."""
    return bool(_TOKENIZER_FILE.fullmatch(name) or re.fullmatch(r"tokenization_\w+\.py", name))


def _lost_settings(bundle: Bundle, sides: Sides) -> dict[str, Any]:
    """Weights that stay quantized keep their settings under another model's config, or they would not load."""
    own = bundle.facts.get("config") or {}
    if bundle.dequantized or not settings_in(own) or settings_in(sides.config):
        return {}
    return {key: own[key] for key in SETTINGS_KEYS if key in own}


def _require_same_kind(bundle: Bundle, sides: Sides) -> None:
    """Under a whole model's config, from_pretrained would find none of an adapter's names, and only warn."""
    is_adapter = "peft_type" in (bundle.facts.get("config") or {}) or has_lora_layers(t.name for t in bundle.weights)
    if is_adapter and "peft_type" not in sides.config:
        detail = "it is an adapter, and under a whole model's config it would load as a random model"
        remedy = "Merge it with --base MODEL or --merge-lora, or give its own adapter_config.json to keep it an adapter"
        raise RefusedError(bundle.path, "adapter_not_merged", detail, remedy)
    if bundle.base is not None and "peft_type" in sides.config:
        detail = "the merged weights are a whole model, and this is an adapter's config"
        raise RefusedError(sides.config_file, "config_mismatch", detail, "Leave out --config")


def _add_adapter_tokenizer(sides: Sides, adapter: Path) -> None:
    """Training may have added tokens or a chat template. Files of two tokenizers are never mixed."""
    own = Sides({}, None)
    add_side_files(own, adapter)
    if any(map(_VOCABULARY_FILE.fullmatch, own.files)):
        sides.files = {name: path for name, path in sides.files.items() if not _TOKENIZER_FILE.fullmatch(name)}
    wanted = (name for name in own.files if _TOKENIZER_FILE.fullmatch(name) or _USAGE_FILE.fullmatch(name))
    sides.files |= {name: own.files[name] for name in wanted}


def drop_quantization(sides: Sides) -> None:
    sides.change(without_settings(sides.config))
    sides.files = {name: path for name, path in sides.files.items() if name not in SETTINGS_FILES}


def config_in(folder: Path, prefer_adapter: bool = False) -> Path | None:
    names = _CONFIGS[::-1] if prefer_adapter else _CONFIGS
    return next((folder / name for name in names if lexists(folder / name)), None)


def add_side_files(sides: Sides, folder: Path) -> None:
    listing = list_folder(folder)
    for name in listing.files:
        if name.startswith(".") or name == sides.config_name:
            continue
        if _NOT_A_SIDE_FILE.fullmatch(name) or name in _CONFIGS:
            sides.skipped.append(folder / name)
        else:
            sides.files[name] = folder / name
    for name in listing.folders:
        is_module = "modules.json" in listing.files and re.fullmatch(r"\d+_\w+", name)  # Of sentence-transformers.
        if is_module or name == "additional_chat_templates":
            sides.files |= {path.relative_to(folder).as_posix(): path for path in files_under(folder / name)}
        elif not name.startswith("."):
            sides.skipped.append(folder / name)


def side_plans(sides: Sides, prefix: str, destination: Path, cast_to: DType | None) -> list[FilePlan]:
    """The side files and then the config. One that is already where it belongs is left alone."""
    config = _with_dtype(sides.config, cast_to, top="model_type" in sides.config)
    files, name = dict(sides.files), sides.config_name
    # transformers reads only UTF-8 without a byte order mark.
    if config == sides.config and sides.config_file is not None and _is_utf8_json(sides.config_file):
        files[name], rewritten = sides.config_file, []
    else:
        rewritten = [copied_file(prefix + name, (json.dumps(config, indent=2) + "\n").encode())]
    return [*copy_plans({prefix + each: path for each, path in files.items()}, destination), *rewritten]


def copy_plans(files: Mapping[str, Path], destination: Path) -> list[FilePlan]:
    absent = {name: path for name, path in files.items() if not is_same_file(destination / name, path)}
    return [copied_file(name, open_file(path)) for name, path in absent.items()]


def _is_utf8_json(path: Path) -> bool:
    try:
        json.loads(open_file(path).read().decode())
    except ValueError:
        return False
    return True


def _with_dtype(config: dict[str, Any], dtype: DType | None, top: bool) -> dict[str, Any]:
    if dtype not in _CONFIG_DTYPES:
        return config
    result = {
        key: _with_dtype(value, dtype, False) if isinstance(value, dict) and "model_type" in value else value
        for key, value in config.items()
    }
    keys = [key for key in ("dtype", "torch_dtype") if key in config and (top or config[key])]
    if top and not keys:
        keys = ["torch_dtype" if str(config.get("transformers_version", "")).startswith("4.") else "dtype"]
    return result | dict.fromkeys(keys, str(dtype))
