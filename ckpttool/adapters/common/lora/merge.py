"""Fitting an adapter's tensors onto those of a base model. Nothing is read: each merged weight is a lazy source."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.conv1d import is_conv1d
from ckpttool.adapters.common.lora.adapter import LoraAdapter, Update
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor
from ckpttool.sources.low_rank import Shifted, Updated

_EMBEDDING = re.compile(
    r"(?!.*\.\d+\.)(.*\.)?(shared|wte|embed_tokens|embed_in|word_embeddings|tok_embeddings)\.weight"
)
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|proj_out|vocab_projector|(lm_head|predictions)\.decoder)\.weight")
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_FLOATS = (DType.FLOAT64, DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)


@dataclass
class Merged:
    """`tensors` are the merged model's. Each must still be rounded to its dtype in `dtypes`."""

    tensors: dict[str, Tensor]
    dtypes: dict[str, DType]
    updated: int = 0
    vocabulary: int | None = None  # If it grew.
    untied: bool = False
    notes: list[Note] = field(default_factory=list)


class Merger:
    """`dtypes` has the dtype of each weight in the base model, which a dequantized one does not have yet."""

    def __init__(
        self,
        adapter: LoraAdapter,
        base: Mapping[str, Tensor],
        dtypes: Mapping[str, DType],
        config: Mapping[str, Any],
        path: Path,
    ) -> None:
        self.adapter, self.config, self.path = adapter, config, path
        gained, self.prefix = _prefixes([f"{update.module}.weight" for update in adapter.updates], base)
        names = {name: _modern(name if _HEAD.fullmatch(name) else gained + name) for name in base}
        self.base = {names[name]: tensor for name, tensor in base.items()}
        self.result = Merged(dict(self.base), {names[name]: dtype for name, dtype in dtypes.items()})
        floats = Counter(dtype for dtype in dtypes.values() if dtype in _FLOATS)
        self.usual_dtype = floats.most_common(1)[0][0] if floats else DType.FLOAT32
        self.twins: dict[Hashable, list[str]] = {}
        for name, tensor in self.base.items():
            self.twins.setdefault(tensor.memory or name, []).append(name)
        bare = Counter(map(_unnested, self.base))
        self.moved = {_unnested(name): name for name in self.base if bare[_unnested(name)] == 1}
        self.embedding = next(filter(_EMBEDDING.fullmatch, self.base), None)
        stated = (config.get("text_config") or {}).get("tie_word_embeddings", True)
        self.ties_head = self.embedding is not None and bool(config.get("tie_word_embeddings", stated))

    def run(self) -> Merged:
        saved = {self._in_base(name): tensor for name, tensor in self.adapter.saved.items()}
        self._untie(saved)
        # The embedding last, so that it is the one which counts where a tied head was saved with it.
        for name in sorted(saved, key=lambda name: name == self.embedding):
            self._replace(name, saved[name])
        self._require_one_vocabulary()
        for update in sorted(self.adapter.updates, key=lambda update: not update.is_embedding):
            self._apply(update)
        return self.result

    def _in_base(self, name: str) -> str:
        """What the base's files call a tensor of the live model. One that they lack keeps its name."""
        if self.prefix + name in self.base:
            return self.prefix + name
        return self.moved.get(_unnested(name), name)

    def _misfit(self, cause: str, detail: str) -> RefusedError:
        named = self.adapter.config.get("base_model_name_or_path")
        remedy = "Give the model that it was trained on" + (f", which it calls {named}" if named else "")
        return RefusedError(self.adapter.path, cause, f"it does not fit the base {self.path}: {detail}", remedy)

    def _is_tied_head(self, name: str) -> bool:
        if not (self.ties_head and self.embedding and _HEAD.fullmatch(name)) or self.result.untied:
            return False
        return name not in self.base or self.base[name].memory == self.base[self.embedding].memory

    def _names_of(self, name: str) -> list[str]:
        """All the names of the one tensor that this name reaches. A tied head may have none of its own."""
        tensors = self.result.tensors
        name = self.embedding if self.embedding and self._is_tied_head(name) else name
        if name not in tensors:
            return []
        twins = self.twins[self.base[name].memory or name] if name in self.base else [name]
        return [each for each in twins if not self.result.untied or _is_head(each) == _is_head(name)]

    def _untie(self, saved: Mapping[str, Tensor]) -> None:
        """A head or an embedding that was trained whole is no longer the other."""
        head = next(filter(self._is_tied_head, saved), None)
        if self.embedding is None or not self.ties_head:
            return
        own_embedding = self.embedding in saved and self.adapter.trains_whole(self.embedding)
        if head is None and own_embedding:
            head = next(filter(self._is_tied_head, self.base), None)
            head = head or ("lm_head.weight" if str(self.adapter.config.get("task_type")).endswith("_LM") else None)
        elif head is None or not (own_embedding or self.adapter.trains_whole(head) or self._is_alone(head, saved)):
            return
        if head is not None:
            self.result.tensors.setdefault(head, self.base[self.embedding])
            self.result.dtypes[head] = self.result.dtypes[self.embedding]
            self.result.untied = True
            text = f"the adapter trained {head} apart from the embedding, so tie_word_embeddings is now false"
            self.result.notes.append(Note("untied_head", text))

    def _is_alone(self, head: str, saved: Mapping[str, Tensor]) -> bool:
        """peft also saves a tied pair that it did not train, and the layer beneath a LoRA."""
        is_target = any(self._in_base(f"{update.module}.weight") == head for update in self.adapter.updates)
        return self.embedding not in saved and not is_target

    def _set(self, names: Sequence[str], tensor: Tensor) -> None:
        for name in names:
            self.result.tensors[name] = tensor
            self.result.dtypes.setdefault(name, self.usual_dtype)

    def _replace(self, name: str, tensor: Tensor) -> None:
        names = self._names_of(name) or [name]
        old = self.result.tensors.get(names[0])
        if old is None and re.search(r"\.\d+\.", name) and not self._has_layer(name):
            raise self._misfit("key_mismatch", f"it has {name}, and the base has no such layer")
        if old is not None and old.shape != tensor.shape and not _may_be_resized(name, old, tensor):
            raise self._misfit("shape_mismatch", f"{name} is {list(tensor.shape)}, and {list(old.shape)} there")
        self._set(names, tensor)

    def _has_layer(self, name: str) -> bool:
        """A layer of a list that the base has must be there. A new head may have numbered layers of its own."""
        stack, number = re.split(r"\.(\d+)\.", name, maxsplit=1)[:2]
        own = [each for each in self.base if each.startswith(f"{stack}.")]
        return not own or any(each.startswith(f"{stack}.{number}.") for each in own)

    def _require_one_vocabulary(self) -> None:
        if self.embedding is None:
            return
        tensors = self.result.tensors
        old, sizes = self.base[self.embedding].shape[:1], {tensors[self.embedding].shape[:1]}
        heads = [
            name
            for name in tensors
            if _is_head(name) and self.base.get(name, self.base[self.embedding]).shape[:1] == old
        ]
        if len(sizes | {tensors[name].shape[:1] for name in heads}) > 1:
            rows = some([f"{name} has {tensors[name].shape[0]:,} rows" for name in (self.embedding, *heads)])
            detail = f"tokens were added before training, and the new rows were not all saved: {rows}"
            raise self.adapter.refusal(detail, "Save the adapter with save_embedding_layers=True")
        if sizes != {old}:
            self.result.vocabulary = size = tensors[self.embedding].shape[0]
            text = (
                f"the vocabulary now has {size:,} tokens, so it needs the tokenizer that the adapter was trained with"
            )
            self.result.notes.append(Note("vocabulary_changed", text))

    def _apply(self, update: Update) -> None:
        name = self._in_base(f"{update.module}.weight")
        names = self._names_of(name)
        if not names:
            raise self._misfit("key_mismatch", f"it changes {name}, which is not there")
        weight, (down, up) = self.result.tensors[names[0]], self._factors(update)
        if weight.dtype not in _FLOATS or not weight.has_data:
            raise self.adapter.refusal(f"{name} in the base is {weight.dtype}, and LoRA cannot be added to that")
        transposed = self._is_transposed(update, weight, down, up)
        scale, magnitudes = self.adapter.scale(update.module, down.shape[0]), update.parts.get("magnitude_vector")
        if magnitudes is not None and magnitudes.numel != up.shape[0]:
            raise self._misfit(
                "shape_mismatch", f"{magnitudes.name} has {magnitudes.numel:,} values, not {up.shape[0]:,}"
            )
        self._set(names, Updated(weight.shape, weight, down, up, scale, transposed, magnitudes).as_tensor())
        self.result.updated += 1
        if "B.bias" in update.parts:
            self._shift_bias(self._in_base(f"{update.module}.bias"), update.parts["B.bias"], scale)
        if self.ties_head and not self.result.untied and self.embedding in names and self._has_head():
            text = (
                f"{self.embedding} is tied to the head, so an update to either is merged into both, as peft does:"
                " the merged model does not compute exactly what the base and the adapter did"
            )
            self.result.notes += [Note("tied_update", text)] * (text not in self.result.notes)

    def _has_head(self) -> bool:
        return self.adapter.config.get("task_type") in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")

    def _factors(self, update: Update) -> tuple[Tensor, Tensor]:
        kinds = ("embedding_A", "embedding_B") if update.is_embedding else ("A", "B")
        wanted = {*kinds, *["magnitude_vector"] * bool(self.adapter.config.get("use_dora"))}
        if missing := sorted(wanted - update.parts.keys()):
            raise self.adapter.refusal(f"{update.module} has no lora_{missing[0]}", "Copy the adapter again")
        if unused := sorted(update.parts.keys() - wanted - {"B.bias"}):
            raise self.adapter.refusal(f"its config does not account for {update.parts[unused[0]].name}")
        down, up = (update.parts[kind] for kind in kinds)
        is_matrices = all(len(each.shape) > 1 and each.numel and each.dtype in _FLOATS for each in (down, up))
        if not is_matrices or up.numel != up.shape[0] * down.shape[0]:
            shapes = f"{down.dtype} {list(down.shape)} and {up.dtype} {list(up.shape)}"
            if is_matrices and len(down.shape) > 2:
                raise self.adapter.refusal(f"{update.module} is a grouped convolution ({shapes})")
            raise self.adapter.refusal(f"the matrices of {update.module} are {shapes}", "Copy the adapter again")
        return down, up

    def _is_transposed(self, update: Update, weight: Tensor, down: Tensor, up: Tensor) -> bool:
        product = up.shape[0], *down.shape[1:]
        fits_plain = weight.shape == product and not update.is_embedding
        fits_transposed = len(product) == 2 and weight.shape == product[::-1]
        if fits_plain and fits_transposed:
            # peft goes by each layer's class, and saves one flag for all: that of the last layer which it wrapped.
            known = is_conv1d(update.module, self.config)
            return bool(self.adapter.config.get("fan_in_fan_out")) if known is None else known
        if fits_plain or fits_transposed:
            return fits_transposed
        if len(product) > 2 and weight.shape[0] == product[0] and math.prod(product) % weight.numel == 0:
            raise self.adapter.refusal(f"{update.module} is a grouped convolution")
        shape = list(product[::-1] if update.is_embedding else product)
        raise self._misfit(
            "shape_mismatch", f"its update to {update.module} is {shape}, and the weight {list(weight.shape)}"
        )

    def _shift_bias(self, name: str, shift: Tensor, scale: float) -> None:
        bias = self.result.tensors.get(name)
        if bias is None or bias.shape != shift.shape:
            raise self._misfit("key_mismatch", f"its lora_bias changes {name} {list(shift.shape)}, which is not there")
        self._set(self._names_of(name), Shifted(bias.shape, bias, shift, scale).as_tensor())


def _may_be_resized(name: str, old: Tensor, new: Tensor) -> bool:
    """A vocabulary or a set of labels may have another number of rows."""
    return bool(old.shape and new.shape) and old.shape[1:] == new.shape[1:] and not re.search(r"\.\d+\.", name)


def _is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name))


def _unnested(name: str) -> str:
    """A multimodal model is loaded as `model.language_model.layers`, and saved as `language_model.model.layers`."""
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model"))


def _modern(name: str) -> str:
    """transformers renames these as it loads them."""
    return next((name.removesuffix(old) + new for old, new in _OLD_NORM_NAMES.items() if name.endswith(old)), name)


def _prefixes(targets: Sequence[str], base: Mapping[str, Tensor]) -> tuple[str, str]:
    """What the base's names gain, and what the adapter's do: one of the two may be of the model without its head."""
    targets = [name for name in targets if not _is_head(name)]
    if all(name in base for name in targets):
        return "", ""
    outer = targets[0].partition(".")[0] + "."
    is_bare = not any(f".{outer}" in f".{name}" for name in base)
    if is_bare and all(name.startswith(outer) and name.removeprefix(outer) in base for name in targets):
        return outer, ""
    starts = {name.partition(".")[0] + "." for name in base}
    fitting = [start for start in starts if all(start + name in base for name in targets)]
    return "", fitting[0] if len(fitting) == 1 else ""
