"""The whole model from the pieces of its tensor-parallel and pipeline ranks. Only a name says how it was split."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.plain_values import number_in
from ckpttool.model.tensor import ROLES, Tensor
from ckpttool.model.tree import OrderedState, key_text, lookup
from ckpttool.sources.sharded import Joined, Stretch, Tile, Tiled

_Split = Literal["rows", "columns", "whole"]
_Weights = dict[str, Tensor]

_FIRST_OF_MLP = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_BY_ROWS = {
    "word_embeddings", "word_embeddings_for_head", "output_layer", "linear_qkv", "linear_q", "linear_kv",
    "query_key_value", "query", "key_value", *_FIRST_OF_MLP,
}  # fmt: skip
_BY_COLUMNS = {"linear_proj", *_FIRST_OF_MLP.values()}
_WHOLE = re.compile(r"norm|position_embeddings|tokentype_embeddings|\.router\.|inv_freq")
_CHUNK = re.compile(r"model(\d*)")  # With virtual pipeline stages, a rank has `model0`, `model1` and so on.
_LAYER = re.compile(r"(?P<stack>(?:.*\.)?layers\.)(?P<number>\d+)(?P<rest>\..*)")
_REMEDY = "Leave out --join-ranks, or convert it with Megatron's own tools"


def joined(checkpoint: Checkpoint) -> Checkpoint:
    """The model under its own names. The optimizer's state stays as each rank has it."""
    checkpoint.require_whole(["model"])
    path, settings = checkpoint.path, checkpoint.config or {}
    _require_known_layout(checkpoint)
    pieces = [tensor for tensor in checkpoint.tensors if _is_a_piece(tensor)]
    stages = [_Stage(path, ranks).weights() for ranks in _stages(pieces)]
    model = _in_sequence(path, stages)
    if len(stages) > 1:
        _drop_second_embedding(model, settings)
    _require_sizes(path, model, settings)
    tensors = [tensor.placed("model", name, ("model", name)) for name, tensor in model.items()]
    others = (tensor for tensor in checkpoint.tensors if not _is_a_piece(tensor))
    tensors += (_as_other(tensor) if tensor.role == "model" else tensor for tensor in others)
    rest = {rank: {k: v for k, v in tree.items() if not _is_chunk(k)} for rank, tree in checkpoint.state.items()}
    state = {"model": OrderedState(model), **rest}
    return replace(checkpoint, tensors=tuple(sorted(tensors, key=lambda t: ROLES.index(t.role))), state=state, parts=())


def _refusal(path: Path, why: str) -> RefusedError:
    return RefusedError(path, "cannot_join", f"its ranks cannot be joined: {why}", _REMEDY)


def _is_chunk(key: Any) -> bool:
    return isinstance(key, str) and _CHUNK.fullmatch(key) is not None


def _is_a_piece(tensor: Tensor) -> bool:
    is_extra = any(key_text(key).endswith("_extra_state") for key in tensor.where)
    return len(tensor.where) > 2 and _is_chunk(tensor.where[1]) and not is_extra


def _as_other(tensor: Tensor) -> Tensor:
    return tensor.placed("other", "/".join(map(key_text, tensor.where)), tensor.where)


def _require_known_layout(checkpoint: Checkpoint) -> None:
    settings = checkpoint.config or {}
    if (number_in(settings.get("expert_model_parallel_size")) or 1) > 1:
        raise _refusal(checkpoint.path, "it was saved with expert parallelism")
    among_experts = settings.get("expert_tensor_parallel_size") if settings.get("num_experts") else None
    if among_experts not in (None, settings.get("tensor_model_parallel_size")):
        raise _refusal(checkpoint.path, "its experts are split differently from its other layers")
    version = number_in(lookup(next(iter(checkpoint.state.values())), "checkpoint_version"))
    if version is not None and version < 2:
        raise _refusal(checkpoint.path, f"version {version} orders the attention heads in another way")


def _stages(pieces: Sequence[Tensor]) -> Iterator[list[_Weights]]:
    """The pipeline's stages in the order of their layers, each with the weights of its tensor ranks in order."""
    places: dict[tuple[int, tuple[int, ...], int], _Weights] = {}
    for tensor in pieces:
        folder, chunk, *keys = tensor.where
        tensor_rank, *stage = map(int, re.findall(r"\d+", folder))
        place = int(chunk.removeprefix("model") or 0), tuple(stage), tensor_rank
        places.setdefault(place, {})[".".join(map(key_text, keys))] = tensor
    for _, group in itertools.groupby(sorted(places), key=lambda place: place[:2]):
        yield [places[place] for place in group]


@dataclass(frozen=True)
class _Stage:
    path: Path
    ranks: list[_Weights]

    def weights(self) -> _Weights:
        first = self.ranks[0]
        kinds = [{name: (t.dtype, t.shape, t.layout) for name, t in rank.items()} for rank in self.ranks]
        if any(each != kinds[0] for each in kinds):
            raise _refusal(self.path, "its tensor-parallel ranks do not have the same names and shapes")
        return {name: self._whole(name) for name in first} if len(self.ranks) > 1 else first

    def _whole(self, name: str) -> Tensor:
        pieces = [rank[name] for rank in self.ranks]
        first, sources = pieces[0], [piece.source for piece in pieces if piece.source is not None]
        split = _split_of(name)
        if split == "whole" or (split is None and _are_copies(pieces)):
            return first
        if split is None:
            raise _refusal(self.path, f"it is not known how {name} was split")
        if first.layout != "dense" or len(first.shape) < (2 if split == "columns" else 1) or not first.numel:
            raise _refusal(self.path, f"{name} is not a plain matrix or vector")
        size, (rows, *rest) = first.dtype.itemsize, first.shape
        if split == "columns":
            shape = (rows, rest[0] * len(pieces), *rest[1:])
            corners = ((0, rest[0] * rank, *[0] * len(rest[1:])) for rank in range(len(pieces)))
            tiles = [Tile(corner, first.shape, source) for corner, source in zip(corners, sources, strict=True)]
            return Tensor(first.dtype, shape, Tiled.of(shape, size, tiles))
        # Each piece of a gated layer is half gate and half up projection, and the whole has all the gates first.
        length = first.numel // (2 if self._is_gated(name) else 1)
        stretches = [Stretch(source, start, length) for start in range(0, first.numel, length) for source in sources]
        return Tensor(first.dtype, (rows * len(pieces), *rest), Joined.of(stretches, size))

    def _is_gated(self, name: str) -> bool:
        """A gated layer puts out twice what the layer after it takes in."""
        *above, layer, leaf = name.split(".")
        if layer not in _FIRST_OF_MLP:
            return False
        following = self.ranks[0].get(".".join([*above, _FIRST_OF_MLP[layer], leaf.replace("bias", "weight")]))
        width, rows = following.shape[-1] if following and following.shape else 0, self.ranks[0][name].shape[0]
        if rows not in (width, 2 * width):
            raise _refusal(self.path, f"the layer after {name} does not show whether it is gated")
        return rows == 2 * width


def _split_of(name: str) -> _Split | None:
    if _WHOLE.search(name):
        return "whole"
    *_, owner, layer, leaf = "", "", *name.split(".")
    kind = leaf.rstrip("0123456789")  # Grouped experts number their weights.
    if kind not in ("weight", "bias"):
        return None
    if layer in _BY_ROWS:
        return "rows"
    if layer in _BY_COLUMNS or (layer == "dense" and owner.endswith("attention")):
        return "columns" if kind == "weight" else "whole"
    return None


def _are_copies(pieces: Sequence[Tensor]) -> bool:
    """Equal values show a copy, unless they are all the same, as the pieces of a bias that starts at zero are."""
    first = pieces[0]
    if len(first.shape) > 1 or not all(piece.has_data for piece in pieces):
        return False
    values, size = first.read(), first.dtype.itemsize
    is_constant = first.numel > 1 and values == values[:size] * first.numel
    return not is_constant and all(piece.read() == values for piece in pieces[1:])


def _in_sequence(path: Path, stages: Sequence[_Weights]) -> _Weights:
    """Each stage numbers its layers from 0."""
    model: _Weights = {}
    before: dict[str, int] = {}  # For each stack of layers, how many the earlier stages have.
    for stage in stages:
        counts: dict[str, int] = {}
        for name, tensor in stage.items():
            if match := _LAYER.fullmatch(name):
                stack, number = match["stack"], before.get(match["stack"], 0) + int(match["number"])
                name, counts[stack] = f"{stack}{number}{match['rest']}", max(counts.get(stack, 0), number + 1)
            if model.setdefault(name, tensor) is not tensor:
                raise _refusal(path, f"two pipeline stages both have {name}")
        before |= counts
    return model


def _drop_second_embedding(model: _Weights, settings: Mapping[str, Any]) -> None:
    """Where the output layer is tied to the embedding, the last stage keeps a copy that the whole model lacks."""
    is_tied = settings.get("untie_embeddings_and_output_weights") is False
    for name in list(model):
        if name.startswith("word_embeddings_for_head.") or (is_tied and name == "output_layer.weight"):
            del model[name]


def _require_sizes(path: Path, model: _Weights, settings: Mapping[str, Any]) -> None:
    """The saved arguments give the whole model's sizes, which a wrong join would not have."""
    if not model:
        raise _refusal(path, "no rank has a `model`")
    layers = {(match["stack"], int(match["number"])) for name in model if (match := _LAYER.fullmatch(name))}
    wanted, numbers = number_in(settings.get("num_layers")), sorted(number for _, number in layers)
    if wanted and len({stack for stack, _ in layers}) == 1 and not len(numbers) == numbers[-1] + 1 == wanted:
        detail = (
            f"its stages have {len(numbers):,} layers, numbered up to {numbers[-1]:,}, and its arguments say {wanted:,}"
        )
        raise _refusal(path, detail)
    vocabulary = number_in(settings.get("padded_vocab_size"))
    for name, tensor in model.items():
        if vocabulary and name.endswith("word_embeddings.weight") and tensor.shape[:1] != (vocabulary,):
            raise _refusal(path, f"{name} comes to {list(tensor.shape)}, and its arguments say {vocabulary:,} rows")
