"""What goes with the weights in a Hugging Face folder: the config, the tokenizer and other side files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.containers.text.files import read_json_object
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError
from ckpttool.storage.files import as_path, files_under, is_dir, is_folder, is_remote, lexists, list_folder, open_file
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
_CONFIG_DTYPES = (DType.FLOAT64, DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)  # What a model can be built in.


@dataclass
class Sides:
    config: dict[str, Any]
    config_file: Path | None  # Where the config was read from.
    files: dict[str, Path] = field(default_factory=dict)  # By their names in the output.
    skipped: list[Path] = field(default_factory=list)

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
    if is_dir(bundle.path):
        part = bundle.path / bundle.part if bundle.part else None
        return part if part and (bundle.path / PIPELINE_INDEX).exists() and part.is_dir() else bundle.path
    has_config = any((bundle.path.parent / name).exists() for name in _CONFIGS)
    return bundle.path.parent if has_config and _OWN_WEIGHTS.fullmatch(bundle.path.name) else None


def find_sides(bundle: Bundle, packaging: Packaging) -> Sides:
    given = None if packaging.config is None else as_path(packaging.config)
    folder = source_folder(bundle)
    if given is not None and is_folder(given):
        folder, given = given, None
    file = given or (config_in(folder, any("lora_" in each.name for each in bundle.weights)) if folder else None)
    carried = bundle.facts.get("config") or {}
    if file is None and not {"model_type", "peft_type"} & carried.keys():
        detail = "there is no config.json for it, and from_pretrained needs one"
        raise RefusedError(folder or bundle.path, "no_config", detail, "Give the model's with --config FILE")
    sides = Sides(read_json_object(file) if file else dict(carried), file)
    # What lies in a folder of another kind is its framework's bookkeeping.
    if folder is not None and (config_in(folder) or any(map(_OWN_WEIGHTS.fullmatch, list_folder(folder).files))):
        add_side_files(sides, folder)
    return sides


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


def is_same_file(first: Path, second: Path) -> bool:
    if is_remote(first) or is_remote(second):
        return first == second
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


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
