"""A checkpoint as the weights that it stands for: dequantized, or merged into its base."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpttool.adapters.common.quantized.settings import model_config, without_settings
from ckpttool.adapters.common.translation import Translates, Translation
from ckpttool.adapters.registry import all_adapters
from ckpttool.compute.cast import Overflow, cast_tensor, unrounded
from ckpttool.containers.document import parsing
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import BY_NAME, DType
from ckpttool.model.errors import RefusedError, UnreadableError, usage
from ckpttool.model.installing import install_command
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import MODEL, Tensor
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike

if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

Base = PathLike | Checkpoint | None
_MODEL_DTYPES = ("float64", "float32", "float16", "bfloat16")


def schemes_of(checkpoint: Checkpoint) -> list[str]:
    """The quantizations of its weights, the one that holds the most first."""
    return schemes_in(checkpoint.quantization.grouped(checkpoint.tensors))


def stored_schemes(checkpoint: Checkpoint) -> list[str]:
    """Those of the weights that are still codes. A dequantized weight remembers its scheme, and is not among them."""
    checkpoint.quantization.require_decodable()
    coded = [tensor for tensor in checkpoint.tensors if tensor.layout == "quantized" or tensor.dtype.block > 1]
    return schemes_in([*coded, *(weight.values for weight in checkpoint.quantization.weights)])


def schemes_in(tensors: Iterable[Tensor]) -> list[str]:
    sizes: dict[str, int] = {}
    for tensor in tensors:
        if scheme := tensor.scheme:
            sizes[scheme] = sizes.get(scheme, 0) + tensor.numel
    return sorted(sizes, key=lambda scheme: -sizes[scheme])


def config_dtype(config: Mapping[str, Any] | None) -> DType:
    """The dtype that a model's config gives its weights, or float32."""
    scopes = (each for each in (config, (config or {}).get("text_config")) if isinstance(each, Mapping))
    names = (str(scope.get(key)).removeprefix("torch.") for scope in scopes for key in ("dtype", "torch_dtype"))
    return next((BY_NAME[name] for name in names if name in _MODEL_DTYPES), DType.FLOAT32)


def is_lone_tensor(checkpoint: Checkpoint) -> bool:
    """A file that is one bare array has no model, and nothing else to choose."""
    return isinstance(checkpoint.state, Tensor)


def grouped(checkpoint: Checkpoint) -> Checkpoint:
    """With one tensor for each weight that is stored as several."""
    if not checkpoint.quantization.weights:
        return checkpoint
    return replace(checkpoint, tensors=checkpoint.quantization.grouped(checkpoint.tensors), grouping=None)


def dequantize(checkpoint: Checkpoint, dtype: DType, on_overflow: Overflow = "refuse") -> Checkpoint:
    """With quantized weights as plain ones of `dtype`, and without the settings that described them."""
    quantization = checkpoint.quantization
    quantization.require_decodable()
    stored = quantization.grouped(checkpoint.tensors)
    if not any(tensor.scheme for tensor in stored):
        return checkpoint
    decoded = (tensor.dequantized() for tensor in stored)
    tensors = tuple(
        cast_tensor(new, dtype, on_overflow=on_overflow) if old.scheme and new.dtype is DType.FLOAT32 else new
        for old, new in zip(stored, decoded, strict=True)
    )
    config = checkpoint.config and without_settings(checkpoint.config)
    edits: dict[tuple[Any, ...], Any] = dict.fromkeys((part.where for part in quantization.parts), None)
    edits |= {weight.values.where: weight.values for weight in quantization.weights}
    if isinstance(checkpoint.state, dict) and config != checkpoint.config == checkpoint.state.get("config"):
        edits["config",] = config
    return replace(checkpoint, tensors=tensors, config=config, state=_edited(checkpoint.state, edits), grouping=None)


def _edited(node: Any, edits: Mapping[tuple[Any, ...], Any]) -> Any:
    """A copy of a tree of dicts, with the values at these places set, or removed where they are None."""
    if not edits or not isinstance(node, dict):
        return node
    result = copy.copy(node)
    deeper: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for place, value in edits.items():
        if len(place) > 1:
            deeper.setdefault(place[0], {})[place[1:]] = value
        elif place and value is None:
            result.pop(place[0], None)
        elif place:
            result[place[0]] = value
    for key in deeper.keys() & result.keys():
        result[key] = _edited(result[key], deeper[key])
    return result


def require_decoded(path: Path, tensors: Iterable[Tensor]) -> None:
    """Refuse what is still in blocks after dequantizing."""
    if left := [tensor for tensor in tensors if tensor.scheme and tensor.dtype.category == "bits"]:
        detail = f"{some(schemes_in(left))} cannot be decoded, and is the type of {some([t.name for t in left])}"
        install = f"Add more decoders with {install_command('gguf')}, or leave" if left[0].has_data else "Leave"
        raise UnreadableError(path, "unknown_quantization", detail, f"{install} those out with --exclude")


def translation_of(checkpoint: Checkpoint) -> Translation | None:
    """None unless a converter has changed its names."""
    adapter = next((each for each in all_adapters() if each.name == checkpoint.adapter), None)
    return adapter.translation(checkpoint) if isinstance(adapter, Translates) else None


@dataclass(frozen=True)
class Merge:
    checkpoint: Checkpoint  # The merged model. Its path is the adapter's, and its files are those of both.
    base: Checkpoint
    config_changes: Mapping[str, Any]
    updated: int  # How many weights have a low-rank update.


def is_adapter(checkpoint: Checkpoint) -> bool:
    from ckpttool.adapters.common.lora.adapter import adapter_config

    return adapter_config(checkpoint) is not None


def merge_adapter(
    checkpoint: Checkpoint, base: Base, merge_lora: bool, resources: Resources, *, may_dequantize: bool = True
) -> Merge | None:
    """None if neither `base` nor `merge_lora` asks for it."""
    if base is None and not merge_lora:
        return None
    from ckpttool.adapters.common.lora.adapter import read_adapter
    from ckpttool.adapters.common.lora.config import config_changes
    from ckpttool.adapters.common.lora.merge import Merger
    from ckpttool.adapters.common.lora.named_base import find_named_base

    checkpoint.require_whole(MODEL)
    adapter = read_adapter(checkpoint)
    stored = (
        base
        if isinstance(base, Checkpoint)
        else load_checkpoint(find_named_base(adapter) if base is None else base, resources)
    )
    weights, config = _plain_base(stored, may_dequantize)
    exact, dtypes = {t.name: unrounded(t) for t in weights}, {t.name: t.dtype for t in weights}
    with parsing(checkpoint.path, "its config or that of its base"):
        merged = Merger(adapter, exact, dtypes, config, stored.path).run()
        changes = config_changes(adapter, merged, config)
    tensors = [
        _rounded(t, merged.dtypes[name]).placed("model", name, ("model", name)) for name, t in merged.tensors.items()
    ]
    text = f"{plural(merged.updated, 'weight')} of {stored.path} changed by the adapter's low-rank updates"
    notes = [Note("merged", text), *merged.notes]
    if labels := changes.get("id2label"):
        text = (
            f"an adapter does not record the names of its labels, so they are {some([*labels.values()])}; "
            "set id2label and label2id in the merged model's config"
        )
        notes.append(Note("labels_unnamed", text))
    if schemes := schemes_of(stored):
        text = f"the base is dequantized from {some(schemes)}; merging into the unquantized model gives other values"
        notes.append(Note("quantized_base", text))
    result = replace(
        checkpoint,
        files=(*checkpoint.files, *stored.files),
        tensors=(*tensors, *(tensor for tensor in checkpoint.tensors if tensor.role not in ("model", "ema"))),
        config={**config, **changes} or None,
        state={"model": {tensor.name: tensor for tensor in tensors}},
        metadata=stored.metadata,
        checksummed=(*checkpoint.checksummed, *stored.checksummed),
        notes=(*notes, *checkpoint.notes),
        grouping=None,
    )
    return Merge(result, stored, changes, merged.updated)


def merged_or_itself(checkpoint: Checkpoint, base: Base, merge_lora: bool, resources: Resources) -> Checkpoint:
    merge = merge_adapter(checkpoint, base, merge_lora, resources)
    return checkpoint if merge is None else merge.checkpoint


def _plain_base(base: Checkpoint, may_dequantize: bool) -> tuple[list[Tensor], Mapping[str, Any]]:
    base.require_whole(MODEL)
    if is_adapter(base):
        raise usage("the base is itself an adapter", "Give the whole model that the adapter was trained on", base.path)
    if base.unfinished:
        raise RefusedError(
            base.path, "incomplete", f"the base is an unfinished save: {base.unfinished}", "Give a complete base model"
        )
    base.quantization.require_decodable()
    if not may_dequantize and (schemes := schemes_of(base)):
        detail = f"the base is quantized ({some(schemes)}), and an adapter cannot be merged into quantized weights"
        raise RefusedError(base.path, "quantized_base", detail, "Add --dequantize, or give the unquantized model")
    translation = translation_of(base)
    config = without_settings(translation.config() if translation else model_config(base))
    weights = list(dequantize(base, config_dtype(config)).by_role("model").values())
    require_decoded(base.path, weights)
    return [each for t in weights for each in translation.originals(t)] if translation else weights, config


def _rounded(tensor: Tensor, dtype: DType) -> Tensor:
    both_floats = tensor.dtype.category == dtype.category == "float"
    return cast_tensor(tensor, dtype, on_overflow="refuse") if both_floats else tensor
