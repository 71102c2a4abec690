"""Undoing what llama.cpp's converter does to a Hugging Face model's names and rows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckpttool.adapters.common.translation import Translation
from ckpttool.adapters.frameworks.gguf.hf_config import Keys, build_config
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, corrupt
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.sharded import Joined, Stretch
from ckpttool.storage.scratch import scratch

# Whether each reorders the rows of its queries and keys. The converter calls Mistral and Mixtral "llama" too.
_ARCHITECTURES = {"llama": True, "mistral": True, "mixtral": True, "qwen2": False, "qwen3": False}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm", "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj", "ffn_gate_inp": "block_sparse_moe.gate",
}  # fmt: skip
_EXPERTS = {"ffn_gate": "w1", "ffn_down": "w2", "ffn_up": "w3"}
_COMPUTED = ("rope_freqs.weight",)
_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)(?:\.(?P<expert>\d+))?\.(?P<kind>weight|bias)")
_KEEP_NAMES = "Convert it --to safetensors, which keeps its own names"


def translation(checkpoint: Checkpoint) -> Translation:
    keys = Keys(checkpoint)
    if keys.architecture not in _ARCHITECTURES:
        detail = f"its architecture is {keys.architecture}, and names are mapped only for {', '.join(_ARCHITECTURES)}"
        raise RefusedError(checkpoint.path, "unknown_architecture", detail, _KEEP_NAMES)
    tied = {"lm_head.weight": "model.embed_tokens.weight"}
    return Translation("GGUF", partial(_originals, keys), partial(build_config, keys), tied)


def _originals(keys: Keys, tensor: Tensor) -> list[Tensor]:
    if tensor.name in _COMPUTED:
        return []
    match = _NAME.fullmatch(tensor.name)
    layer, module, expert, kind = match.groups() if match else (None, "", None, "")
    start = f"model.layers.{layer}."
    if layer is None and module in _OUTER:
        return [replace(tensor, name=f"{_OUTER[module]}.{kind}")]
    if layer and module.removesuffix("_exps") in _EXPERTS and (expert or module.endswith("_exps")):
        members = [(expert, tensor)] if expert else enumerate(_unstacked(keys, tensor))
        ending = f"{_EXPERTS[module.removesuffix('_exps')]}.{kind}"
        return [replace(each, name=f"{start}block_sparse_moe.experts.{number}.{ending}") for number, each in members]
    if layer is None or module not in _IN_LAYER:
        detail = f"{tensor.name} has no known name in a Hugging Face {keys.architecture} model"
        raise RefusedError(keys.path, "unknown_architecture", detail, _KEEP_NAMES)
    if module in ("attn_q", "attn_k") and _ARCHITECTURES[keys.architecture]:
        tensor = _in_original_order(keys, tensor, keys.heads if module == "attn_q" else keys.key_heads)
    return [replace(tensor, name=f"{start}{_IN_LAYER[module]}.{kind}")]


def _unstacked(keys: Keys, tensor: Tensor) -> Iterator[Tensor]:
    if len(tensor.shape) != 3 or not tensor.numel or (tensor.source is None and tensor.shape[0] > 1 << 16):
        raise corrupt(keys.path, f"{tensor.name} has the shape {list(tensor.shape)}, which is no stack of matrices")
    size = tensor.numel // tensor.shape[0]
    for number in range(tensor.shape[0]):
        source = tensor.source and Joined.of([Stretch(tensor.source, number * size, size)], tensor.dtype.itemsize)
        yield replace(tensor, shape=tensor.shape[1:], source=source, where=(*tensor.where, number))


def _in_original_order(keys: Keys, tensor: Tensor, heads: int) -> Tensor:
    if not tensor.shape or not tensor.numel or tensor.shape[0] % (2 * heads):
        raise corrupt(keys.path, f"{tensor.name} has the shape {list(tensor.shape)}, which does not fit {heads} heads")
    rows, row_length = tensor.shape[0] // heads, tensor.numel // tensor.shape[0]
    return replace(
        tensor, source=tensor.source and _EvenRowsFirst(tensor.source, tensor.dtype.itemsize, rows, row_length)
    )


@dataclass(frozen=True, slots=True)
class _EvenRowsFirst(Source):
    """Within each head, the even rows and then the odd ones."""

    stored: Source
    itemsize: int
    head_rows: int
    row_length: int

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def read_into(self, start: int, out: memoryview) -> None:
        import numpy as np

        size, stop = self.head_rows * self.row_length, start + len(out) // self.itemsize
        for begin in range(start // size * size, stop, size):
            raw = scratch("attention head", size * self.itemsize)
            self.stored.read_into(begin, raw)
            head = np.frombuffer(raw, np.uint8).reshape(self.head_rows // 2, 2, -1).swapaxes(0, 1).ravel().data
            low, high = ((each - begin) * self.itemsize for each in (max(begin, start), min(begin + size, stop)))
            at = (begin - start) * self.itemsize
            out[at + low : at + high] = head[low:high]
