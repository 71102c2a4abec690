"""Where a quantizer records its settings: in the model's config, or in a file of its own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.storage.files import exists

SETTINGS_KEYS = ("quantization_config", "quantization", "compression_config")
# Each with the method that it implies where it names none.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_MODEL_FILE = re.compile(r"(model|pytorch_model|diffusion_pytorch_model|gptq_model)[.-].*")
_NAMING_KEYS = {"quant_method", "bits", "load_in_4bit", "load_in_8bit"}


def settings_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty if there are none. A script's own `quantization` setting, which names no scheme, is none."""
    for scope in (config, config.get("text_config")):
        for key in SETTINGS_KEYS if isinstance(scope, Mapping) else ():
            found = scope.get(key) if scope else None
            if isinstance(found, Mapping) and _NAMING_KEYS & found.keys():
                return found
    return {}


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in SETTINGS_KEYS}
    if isinstance(inner := kept.get("text_config"), Mapping):
        kept["text_config"] = without_settings(inner)
    return kept


def model_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Its config, or for a model's weights file that was given by itself, the one beside it."""
    if checkpoint.config:
        return checkpoint.config
    folder = _folder_of(checkpoint)
    return read_json_object(folder / "config.json") if folder and exists(folder / "config.json") else {}


def settings_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """A file of settings fills in what the config leaves out, as the format of GPTQ's zero points."""
    settings, folder = settings_in(model_config(checkpoint)), _folder_of(checkpoint)
    for name, method in SETTINGS_FILES.items():
        if folder and method_of(settings) in (None, method) and exists(folder / name):
            return {"quant_method": method, **read_json_object(folder / name), **settings}
    return settings


def method_of(settings: Mapping[str, Any]) -> str | None:
    if method := settings.get("quant_method"):
        return str(method).lower().replace("_", "-")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "desc_act" in settings:
        return "gptq"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else None


def _folder_of(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.path not in checkpoint.files:
        return checkpoint.path
    return checkpoint.path.parent if _MODEL_FILE.fullmatch(checkpoint.path.name) else None
