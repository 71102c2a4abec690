"""The sizes that a model's weights show, told from the names and shapes of its repeated blocks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpttool.model.tensor import Tensor

_NUMBERED = re.compile(r"(.*?)\.(\d{1,6})\.(.+)")
_STAGED = re.compile(r"(layers?|blocks?)\.(\d{1,6})\.")
_MIXING = re.compile(r"attn|attention|mixer|mamba|fourier|q_proj|qkv|mlstm|\b(att|mha|sa|ssm)\.", re.IGNORECASE)
_LIST_NAMES = re.compile(r"(^|\.)(\w*(layers?|blocks?)|h|attentions)$")
_BLOCK_NORM = re.compile(
    r"(input_layernorm|post_attention_layernorm|ln_?[12]|norm_?[12]?|layer_?norm[12]?|layernorm_(before|after)"
    r"|(self_attn|final|sa|output)_layer_norm|(attention|attn|ffn|mlp)_norm|(attention\.)?(output\.)?LayerNorm"
    r"|(layer\.0|ff)\.layer_norm|mlp_ln)\.(weight|gamma)"
)
_SELF_ATTENTION = r"(?:self_attn|self_attention|attention|attn)\.(?:self\.|attention\.)?"
_QUERY = re.compile(rf"{_SELF_ATTENTION}(q_proj|query|wq|q_lin)\.weight")
_KEY = re.compile(rf"{_SELF_ATTENTION}(k_proj|key|wk|k_lin)\.weight")
_FUSED = re.compile(rf"{_SELF_ATTENTION}qkv_proj\.weight")
# The way back down, because the way up is often fused with a gate and twice as wide.
_DOWN = r"(down_proj|[wW]o|w2|c_proj|(linear_)?fc2|lin(ear_?)?2|layer_2|dense_4h_to_h|fc_out|output_(dense|linear))"
_MLP = r"(mlp|ffn|ff|feed_forward|feedforward|block_sparse_moe|layer\.[12]\.(DenseReluDense|mlp))"
_DENSE_DOWN = re.compile(rf"({_MLP}\.{_DOWN}|fc2|linear2|output\.dense)\.weight")
_EXPERT_DOWN = re.compile(rf"{_MLP}\.experts\.((expert_)?\d+\.{_DOWN}\.weight|down_proj)")
_EMBEDDING = re.compile(
    r"(^|\.)(word_embeddings?|embed_tokens|wte|shared|tok_embeddings|token_embeddings?|embed_in|tok_emb|tokens_embed"
    r"|embeddings)\.weight$"
)
_DRAFT_PARTS = ("eh_proj.", "enorm.", "hnorm.", "shared_head.")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")

Sizes = dict[int, str]  # Each size that was seen, and the first tensor that shows it.


def _is_matrix(tensor: Tensor, stacked: bool = False) -> bool:
    """Quantizers pack several weights into each integer, so such a shape says nothing."""
    return len(tensor.shape) in (2, 2 + stacked) and tensor.dtype.category == "float" and 0 not in tensor.shape


def _sizes(seen: Iterable[tuple[int, Tensor]]) -> Sizes:
    sizes: Sizes = {}
    for size, tensor in seen:
        sizes.setdefault(size, tensor.name)
    return sizes


@dataclass(eq=False)
class Stack:
    """The tensors of one numbered list of blocks, such as `model.layers`."""

    prefix: str
    members: list[tuple[int, str, Tensor]] = field(default_factory=list)  # The block, the name within it, the tensor.

    @cached_property
    def numbers(self) -> frozenset[int]:
        return frozenset(number for number, _, _ in self.members)

    @cached_property
    def draft_numbers(self) -> frozenset[int]:
        """The multi-token prediction blocks, which are stored after the last layer and not counted as layers."""
        return frozenset(number for number, name, _ in self.members if name.startswith(_DRAFT_PARTS))

    @cached_property
    def numel(self) -> int:
        return sum(tensor.numel for _, _, tensor in self.members)

    @cached_property
    def stage_depths(self) -> list[int]:
        """The number of blocks in each stage, where each block is itself a list of them. Otherwise empty."""
        stages: dict[int, set[str]] = {}
        for number, name, _ in self.members:
            if (match := _STAGED.match(name)) and not self.prefix.endswith("block"):  # T5's blocks list sublayers.
                stages.setdefault(number, set()).add(match[2])
        return [len(stages[number]) for number in sorted(stages)]

    @property
    def is_layers(self) -> bool:
        """Whether the blocks are a sequence model's layers, each of which mixes positions."""
        if not _LIST_NAMES.search(self.prefix) or self.stage_depths:
            return False
        return self.prefix.endswith("attentions") or any(_MIXING.search(name) for _, name, _ in self.members)

    def _named(self, pattern: re.Pattern[str]) -> Iterator[Tensor]:
        return (tensor for _, name, tensor in self.members if pattern.fullmatch(name))

    @cached_property
    def widths(self) -> Sizes:
        norms = _sizes((tensor.shape[0], tensor) for tensor in self._named(_BLOCK_NORM) if len(tensor.shape) == 1)
        return norms or _sizes((tensor.shape[1], tensor) for tensor in self._named(_QUERY) if _is_matrix(tensor))

    def mlp_widths(self, experts: bool = False) -> Sizes:
        """Of the two sides of each matrix, the one that is not the model's width: GPT-2 stores them transposed."""
        named = self._named(_EXPERT_DOWN if experts else _DENSE_DOWN)
        matrices = ((tensor.shape[-2:], tensor) for tensor in named if _is_matrix(tensor, stacked=experts))
        return _sizes((sides[sides[0] in self.widths], t) for sides, t in matrices if self.widths.keys() & set(sides))

    def key_widths(self, query_width: int) -> Sizes:
        """The key/value heads times the size of one."""
        apart = _sizes((tensor.shape[0], tensor) for tensor in self._named(_KEY) if _is_matrix(tensor))
        fused = (((t.shape[0] - query_width) // 2, t) for t in self._named(_FUSED) if _is_matrix(t))
        return apart or _sizes(fused)

    def query_widths(self) -> Sizes:
        return _sizes((tensor.shape[0], tensor) for tensor in self._named(_QUERY) if _is_matrix(tensor))


def stacks_in(tensors: Iterable[Tensor]) -> list[Stack]:
    """Every numbered list, the largest first."""
    stacks: dict[str, Stack] = {}
    for tensor in tensors:
        if match := _NUMBERED.fullmatch(tensor.name):
            stack = stacks.get(match[1]) or stacks.setdefault(match[1], Stack(match[1]))
            stack.members.append((int(match[2]), match[3], tensor))
    return sorted(stacks.values(), key=lambda stack: -stack.numel)


def embedding_rows(tensors: Sequence[Tensor]) -> Sizes:
    return _sizes((t.shape[0], t) for t in tensors if _EMBEDDING.search(t.name) and _is_matrix(t))


def head_rows(tensors: Sequence[Tensor]) -> Sizes:
    return _sizes((t.shape[0], t) for t in tensors if _HEAD.search(t.name) and _is_matrix(t))
