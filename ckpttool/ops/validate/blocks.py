"""The sizes that a model's weights show, told from the names and shapes of its repeated blocks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from operator import attrgetter
from sys import intern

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
_ANY_NORM = re.compile(r"(\w*norm\w*|ln\w*)\.(weight|gamma)", re.IGNORECASE)
_WEIGHT = r"(?:\.linear)?\.weight"
_SELF_ATTENTION = r"(?:self_attn|self_attention|attention|attn|mixer)\.(?:self\.|attention\.|qkv_proj\.)?"
_QUERY = re.compile(rf"{_SELF_ATTENTION}(q_proj|query|wq(_du)?|q_lin|to_q){_WEIGHT}")
_KEY = re.compile(rf"{_SELF_ATTENTION}(k_proj|key|wk(_dv)?|k_lin|to_k){_WEIGHT}")
_FUSED = re.compile(rf"{_SELF_ATTENTION}(qkv_proj|query_key_value|[wW]qkv|att_proj){_WEIGHT}")
_ATTENTION_OUTPUT = re.compile(rf"{_SELF_ATTENTION}(o_proj|wo){_WEIGHT}")
# The way back down, because the way up is often fused with a gate and twice as wide.
_DOWN = (
    r"(down_proj|[wW]o|w2|c_proj|(linear_)?fc2|lin(ear_?)?2|layer_2|dense_4h_to_h|fc_out|output_(dense|linear)"
    r"|ff_out|value)"
)
_MLP = r"(mlp|ffn\d?|ff|feed_forward\d?|feedforward|block_sparse_moe|layer\.[12]\.(DenseReluDense|mlp))"
_DENSE_DOWN = re.compile(rf"({_MLP}\.{_DOWN}|fc2|linear2|output\.dense|mixer\.down_proj){_WEIGHT}")
_EXPERT_DOWN = re.compile(rf"{_MLP}\.(experts\.((expert_)?\d+\.)?{_DOWN}([._]weight)?|output_linear\.weight)")
_EMBEDDING = re.compile(
    r"(^|\.)(word_embeddings?|embed_tokens|wte|shared|tok_embeddings|token_embeddings?|embed_in|tok_emb|tokens_embed"
    r"|embeddings)\.weight$"
)
_PLAIN_TABLE = re.compile(r"^(\w+\.)?(embedding|embed|w)\.weight$")
_DRAFT_PARTS = ("eh_proj.", "enorm.", "hnorm.", "shared_head.")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|unembed|ctc_head)\.weight$")
_PROJECTION = (
    r"([qkvo]|qkv|gate|up|down|gate_up|out|c)_proj|query|key|value|query_key_value|c_attn|c_fc|fc[12]|dense"
    r"|dense_h_to_4h|dense_4h_to_h|w[qkvoi123]|wi_[01]"
)
_MATRIX = re.compile(rf"(^|\.)({_PROJECTION}|embed_tokens|word_embeddings|wte|lm_head)\.weight$")
_CORE = re.compile(
    rf"({_SELF_ATTENTION}|attention\.output\.|layer\.0\.SelfAttention\.|{_MLP}\.(experts\.\d+\.)?|intermediate\.|output\.)?"
    rf"({_PROJECTION}|[qkvo]){_WEIGHT}|(input|post_attention)_layernorm\.weight"
)

Sizes = dict[int, str]  # Each size that was seen, and the first tensor that shows it.


def _is_matrix(tensor: Tensor, stacked: bool = False) -> bool:
    """Quantizers pack several weights into each integer, so such a shape says nothing."""
    return len(tensor.shape) in (2, 2 + stacked) and tensor.dtype.category == "float" and 0 not in tensor.shape


def _ending_in(pattern: re.Pattern[str], tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Those whose module and leaf, the last two parts of the name, are as the pattern says."""
    fits = cache(pattern.search)
    return (t for t in tensors if fits(t.name[t.name.rfind(".", 0, -len(".weight")) + 1 :]))


def is_matrix_name(name: str) -> bool:
    return _MATRIX.search(name) is not None


def is_core_part(name: str) -> bool:
    """Whether a name within a layer is of its self-attention or its MLP, and not of an extra that only some have."""
    return _CORE.fullmatch(name) is not None


def _sizes(seen: Iterable[tuple[int, Tensor]]) -> Sizes:
    sizes: Sizes = {}
    for size, tensor in seen:
        sizes.setdefault(size, tensor.name)
    return sizes


@dataclass(eq=False)
class Stack:
    """The tensors of one numbered list of blocks, such as `model.layers`."""

    prefix: str
    tensors: list[Tensor] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # Each tensor's number.
    names: list[str] = field(default_factory=list)  # Each tensor's name within its block.

    @cached_property
    def distinct_names(self) -> frozenset[str]:
        return frozenset(self.names)

    def members(self, is_wanted: Callable[[str], object]) -> Iterator[tuple[int, str, Tensor]]:
        """Those with a wanted name. Blocks repeat their names, and each is asked about once."""
        wanted = set(filter(is_wanted, self.distinct_names))
        members = zip(self.blocks, self.names, self.tensors, strict=True)
        return compress(members, map(wanted.__contains__, self.names if wanted else ()))

    @cached_property
    def numbers(self) -> frozenset[int]:
        return frozenset(self.blocks)

    @cached_property
    def draft_numbers(self) -> frozenset[int]:
        """The multi-token prediction blocks, which are stored after the last layer and not counted as layers."""
        return frozenset(number for number, _, _ in self.members(lambda name: name.startswith(_DRAFT_PARTS)))

    @cached_property
    def numel(self) -> int:
        return sum(map(attrgetter("form.numel"), self.tensors))

    @cached_property
    def stage_depths(self) -> list[int]:
        """The number of blocks in each stage, where each block is itself a list of them. Otherwise empty."""
        stages: dict[int, set[str]] = {}
        for number, name, _ in self.members(_STAGED.match):
            if (match := _STAGED.match(name)) and not self.prefix.endswith("block"):  # T5's blocks list sublayers.
                stages.setdefault(number, set()).add(match[2])
        return [len(stages[number]) for number in sorted(stages)]

    @cached_property
    def is_layers(self) -> bool:
        """Whether the blocks are a sequence model's layers, each of which mixes positions."""
        if not _LIST_NAMES.search(self.prefix) or self.stage_depths:
            return False
        return self.prefix.endswith("attentions") or any(map(_MIXING.search, self.distinct_names))

    def _named(self, pattern: re.Pattern[str]) -> Iterator[Tensor]:
        return (tensor for _, _, tensor in self.members(pattern.fullmatch))

    @cached_property
    def widths(self) -> Sizes:
        norms = _sizes((tensor.shape[0], tensor) for tensor in self._named(_BLOCK_NORM) if len(tensor.shape) == 1)
        queries = _sizes((tensor.shape[1], tensor) for tensor in self._named(_QUERY) if _is_matrix(tensor))
        others = [tensor for tensor in self._named(_ANY_NORM) if len(tensor.shape) == 1]
        usual = [size for size, _ in Counter(tensor.shape[0] for tensor in others).most_common(1)]
        return norms or queries or _sizes((t.shape[0], t) for t in others if t.shape[0] in usual)

    def has(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).search, self.distinct_names))

    @property
    def has_only_experts(self) -> bool:
        """Whether every layer routes to experts, so that none has a plain MLP."""
        routed = {number for number, _, _ in self.members(lambda name: "experts." in name)}
        return routed == self.numbers and not self.has(rf"^(?!.*expert).*(mlp|ffn|feed_forward).*\.{_DOWN}\.weight")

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

    def attended_widths(self) -> Sizes:
        """The heads times the size of one, as the way out of attention takes them in."""
        return _sizes((tensor.shape[1], tensor) for tensor in self._named(_ATTENTION_OUTPUT) if _is_matrix(tensor))

    def query_widths(self) -> Sizes:
        return _sizes((tensor.shape[0], tensor) for tensor in self._named(_QUERY) if _is_matrix(tensor))


def stacks_in(tensors: Iterable[Tensor]) -> list[Stack]:
    """Every numbered list, the largest first."""
    stacks: dict[str, Stack] = {}
    for tensor in tensors:
        if match := _NUMBERED.fullmatch(tensor.name):
            prefix, number, name = match.groups()
            stack = stacks.get(prefix) or stacks.setdefault(prefix, Stack(prefix))
            stack.tensors.append(tensor)
            stack.blocks.append(int(number))
            stack.names.append(intern(name))
    return sorted(stacks.values(), key=lambda stack: -stack.numel)


def embedding_rows(tensors: Sequence[Tensor]) -> Sizes:
    return _sizes((t.shape[0], t) for t in _ending_in(_EMBEDDING, tensors) if _is_matrix(t))


def plainly_named_rows(tensors: Sequence[Tensor]) -> Sizes:
    """Tables whose names would say too little in a model that is not known to be of transformers."""
    return _sizes((t.shape[0], t) for t in tensors if _PLAIN_TABLE.match(t.name) and _is_matrix(t))


def head_rows(tensors: Sequence[Tensor]) -> Sizes:
    return _sizes((t.shape[0], t) for t in _ending_in(_HEAD, tensors) if _is_matrix(t, stacked=t.shape[2:] == (1,)))
