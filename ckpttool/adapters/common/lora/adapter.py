"""What an adapter's config and the names of its tensors ask for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Tensor
from ckpttool.storage.files import exists

CONFIG_FILE = "adapter_config.json"
PREFIX = "base_model.model."
_UNMERGEABLE = (
    "ensure_weight_tying", "target_parameters", "trainable_token_indices", "layer_replication",
    "alora_invocation_tokens", "use_qalora", "use_bdlora", "megatron_config", "arrow_config", "kasa_config",
    "velora_config", "monteclora_config",
)  # fmt: skip
# Any other option of these two forms that is set is a variant that came after this list.
_KNOWN_VARIANTS = ("use_dora", "use_rslora", "eva_config", "runtime_config", "loftq_config")
_CHANGES_BASE = re.compile(r"(pissa|corda|astra).*|olora|loftq|lora_ga")
_LEAVES_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica")
# In a live model's state dict, the adapter's name follows the kind.
_LORA_KEY = re.compile(
    r"(?P<module>.+)\.lora_(?P<kind>A|B|embedding_A|embedding_B|magnitude_vector)(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_ANY_LORA_KEY = re.compile(r"\.lora_(embedding_)?[AB](\.|$)")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")


@dataclass
class Update:
    """The tensors that change one module, by their kinds, such as "A"."""

    module: str
    parts: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_embedding(self) -> bool:
        return "embedding_A" in self.parts


@dataclass(frozen=True)
class LoraAdapter:
    path: Path
    config: Mapping[str, Any]
    updates: tuple[Update, ...]
    saved: Mapping[str, Tensor]  # Whole tensors, by their names in the merged model.

    def refusal(self, detail: str, remedy: str = "Merge it with peft's merge_and_unload") -> RefusedError:
        return RefusedError(self.path, "cannot_merge", detail, remedy)

    def scale(self, module: str, rank: int) -> float:
        stated = self._for_module(module, "rank_pattern", "r")
        if stated != rank:
            detail = f"its config gives {module} the rank {stated!r}, and its weights have {rank}"
            raise RefusedError(self.path, "config_mismatch", detail, f"Use the {CONFIG_FILE} that was saved with them")
        alpha = self._for_module(module, "alpha_pattern", "lora_alpha")
        if not isinstance(alpha, (int, float)) or not math.isfinite(alpha):
            raise self.refusal(f"its config gives {module} the lora_alpha {alpha!r}", f"Correct {CONFIG_FILE}")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _for_module(self, module: str, patterns: str, default: str) -> Any:
        listed = self.config.get(patterns)
        for pattern, value in listed.items() if isinstance(listed, Mapping) else ():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            except re.error as error:
                raise self.refusal(
                    f"{pattern} in {patterns} is not a valid pattern", f"Correct {CONFIG_FILE}"
                ) from error
        return self.config.get(default, 8)  # peft's default for both.

    def trains_whole(self, tensor_name: str) -> bool:
        """Whether `modules_to_save` gave the tensor's module a copy of its own, which ends any tie."""
        module = tensor_name.rpartition(".")[0]
        return any(module.endswith(str(name)) for name in self.config.get("modules_to_save") or ())


def adapter_config(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """None unless it is an adapter. A weights file that is given by itself has its config beside it."""
    if "peft_type" in (checkpoint.config or {}):
        return checkpoint.config
    folder = checkpoint.path.parent if checkpoint.path in checkpoint.files else checkpoint.path
    if has_lora_layers(checkpoint.by_role("model")) and exists(folder / CONFIG_FILE):
        return read_json_object(folder / CONFIG_FILE)
    return None


def has_lora_layers(names: Iterable[str]) -> bool:
    """Whether these are an adapter's weights, or a model's that peft still wraps. Some models have LoRA built in."""
    names = list(names)
    layers = [name for name in names if _ANY_LORA_KEY.search(name)]
    return 2 * len(layers) > len(names) or any(PREFIX in name for name in layers)


def read_adapter(checkpoint: Checkpoint) -> LoraAdapter:
    config = adapter_config(checkpoint)
    if config is None:
        detail = f"it is not an adapter that can be merged: it has no {CONFIG_FILE}"
        raise RefusedError(checkpoint.path, "not_an_adapter", detail, "Give a folder that peft's save_pretrained wrote")
    if checkpoint.parts:
        detail = f"it holds several adapters ({', '.join(checkpoint.parts)})"
        raise RefusedError(checkpoint.path, "ambiguous", detail, "Give the subfolder of one")
    updates: dict[str, Update] = {}
    saved: dict[str, Tensor] = {}
    for stored_name, tensor in checkpoint.by_role("model").items():
        name = stored_name.replace("_orig_mod.", "").removeprefix("module.").removeprefix(PREFIX)
        if match := _LORA_KEY.fullmatch(name):
            kind = match["kind"] + (match["bias"] or "")
            updates.setdefault(match["module"], Update(match["module"])).parts[kind] = tensor
        elif ".original_module." not in name:  # The base's own copy of a module that was trained whole.
            saved[_WRAPPER.sub("", name)] = tensor
    adapter = LoraAdapter(checkpoint.path, config, tuple(updates.values()), saved)
    _require_plain_lora(adapter)
    return adapter


def _require_plain_lora(adapter: LoraAdapter) -> None:
    config = adapter.config
    if config.get("peft_type") != "LORA":
        raise adapter.refusal(f"its peft_type is {config.get('peft_type')!r}, and only 'LORA' can be merged")
    start = str(config.get("init_lora_weights", True)).lower()
    if _CHANGES_BASE.fullmatch(start):
        detail = f"its init_lora_weights is {start}, which changed the base before training"
        raise adapter.refusal(detail, "Merge it with peft, or save it with path_initial_model_for_weight_conversion")
    if start not in _LEAVES_BASE:
        raise adapter.refusal(f"its init_lora_weights is {start}, which may have changed the base before training")
    for key, value in config.items():
        is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in _KNOWN_VARIANTS
        if value and (key in _UNMERGEABLE or is_variant):
            raise adapter.refusal(f"its config sets {key}, which cannot be merged here")
    for name in adapter.saved:
        if re.search(r"(^|\.)(lora_|token_adapter\.|trainable_tokens)", name):
            raise adapter.refusal(f"{name} is not part of a plain LoRA adapter")
    if not adapter.updates:
        raise adapter.refusal("it holds no LoRA matrices", "Check that the save was gathered from all processes")
