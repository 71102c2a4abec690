"""A model's weights from the flat pieces that ZeRO's ranks save, named and typed as `zero_to_fp32` gives them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpttool.model.dtypes import DType
from ckpttool.model.errors import DamagedError
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import tied_groups
from ckpttool.model.tree import children, lookup, resolve
from ckpttool.sources.dense import checked_sizes
from ckpttool.sources.sharded import Joined, Stretch, as_float32

Shapes = dict[str, tuple[int, ...]]
_WHOLE_GROUPS = "single_partition_of_fp32_groups"  # Stages 1 and 2 cut each group of parameters as one vector.
_SLICED_GROUPS = "fp32_flat_groups"  # Stage 3 cuts each parameter by itself.


def mismatch(path: Path, detail: str) -> DamagedError:
    remedy = "Restore the files that were saved together; an older save may have been partly overwritten"
    return DamagedError(path, "index_mismatch", detail, remedy)


def stored_weights(state: Any) -> dict[str, Tensor]:
    return {name: value for name, value in children(lookup(state, "module")) if isinstance(value, Tensor)}


def placeholders(path: Path, state: Any, is_sliced: bool) -> list[str]:
    """The names under `module` whose tensors only stand in for parameters that are kept elsewhere."""
    groups = [*_trained_shapes(path, state), _shapes(path, lookup(state, "frozen_param_shapes"))]
    shapes = {name: shape for group in groups for name, shape in group.items()}
    shapes |= {name: shapes[first] for name, first in _shared(state) if first in shapes}
    buffers = set(lookup(state, "buffer_names") or ())

    def stands_in(name: str, tensor: Tensor) -> bool:
        if name in shapes:
            return tensor.shape != shapes[name]
        return is_sliced and tensor.shape == (0,) and name not in buffers

    return [name for name, tensor in stored_weights(state).items() if stands_in(name, tensor)]


def merge_weights(folder: Path, models: Sequence[Any], optimizers: Sequence[Any]) -> dict[str, Tensor]:
    """`models` and `optimizers` are the ranks' model states and `optimizer_state_dict`s, in order of rank."""
    state, stored = models[0], stored_weights(models[0])
    buffers = set(lookup(state, "buffer_names") or ())
    weights = {name: as_float32(tensor) for name, tensor in stored.items() if name in buffers}
    is_sliced = lookup(optimizers[0], _SLICED_GROUPS) is not None
    for name, shape in _shapes(folder, lookup(state, "frozen_param_shapes")).items():
        parts = [lookup(each, "frozen_param_fragments", name) for each in (models if is_sliced else models[:1])]
        flat, size = _joined(folder, parts, parts[0].dtype), math.prod(shape)
        share = -(-size // len(parts))
        if any(part.numel != share for part in parts):
            raise mismatch(folder, f"the pieces of the frozen {name} do not fit its shape {list(shape)}")
        weights[name] = _tensor(parts[0].dtype, shape, list(flat.between(0, size)))
    pieces = [
        [part for _, part in children(lookup(o, _SLICED_GROUPS if is_sliced else _WHOLE_GROUPS))] for o in optimizers
    ]
    groups = _trained_shapes(folder, state)
    if not groups or not pieces[0]:
        raise ValueError("it does not record param_shapes and the float32 groups")
    if is_sliced:
        weights.update(_from_slices(folder, groups, pieces))
    else:
        weights.update(_from_vectors(folder, groups, pieces, lookup(optimizers[0], "param_alignment_paddings")))
    weights.update({name: weights[first] for name, first in _shared(state) if first in weights})
    return {name: weights[name] for name in dict.fromkeys((*stored, *weights)) if name in weights}


def _from_vectors(
    folder: Path, groups: Sequence[Shapes], pieces: Sequence[Sequence[Any]], paddings: Any
) -> Iterator[tuple[str, Tensor]]:
    if any(len(own) != len(groups) for own in pieces):
        raise mismatch(folder, f"not every rank holds the model's {len(groups)} groups of parameters")
    dtype, alignment = pieces[0][0].dtype, 2 * len(pieces)
    for number, shapes in enumerate(groups):
        flat = _joined(folder, [own[number] for own in pieces], dtype)
        gaps = [0] * len(shapes) if paddings is None else paddings[number]
        if not all(type(gap) is int and gap >= 0 for gap in gaps):
            raise ValueError("a padding is not a whole number")
        starts = [0]
        for shape, gap in zip(shapes.values(), gaps, strict=True):
            starts.append(starts[-1] + math.prod(shape) + gap)
        needed = starts[-1] - (gaps[-1] if gaps else 0)
        # The vector was padded to a multiple of twice the ranks, and some versions save that padding.
        if flat.length < needed or -(-flat.length // alignment) != -(-starts[-1] // alignment):
            raise mismatch(folder, f"the ranks hold {flat.length:,} values for a group of {needed:,}")
        for (name, shape), start in zip(shapes.items(), starts, strict=False):
            yield name, _tensor(dtype, shape, list(flat.between(start, start + math.prod(shape))))


def _from_slices(
    folder: Path, groups: Sequence[Shapes], pieces: Sequence[Sequence[Any]]
) -> Iterator[tuple[str, Tensor]]:
    dtype = pieces[0][0].dtype
    flats = [_joined(folder, own, dtype) for own in pieces]
    shapes = {name: shape for group in groups for name, shape in group.items()}
    shares = {name: -(-math.prod(shape) // len(flats)) for name, shape in shapes.items()}
    needed, start = sum(shares.values()), 0
    for rank, flat in enumerate(flats):
        if flat.length != needed:
            raise mismatch(folder, f"rank {rank} holds {flat.length:,} values, and its share is {needed:,}")
    for name, shape in shapes.items():
        size, share = math.prod(shape), shares[name]
        # The last shares end in padding.
        ends = (start + min(share, size - rank * share) for rank in range(len(flats)))
        stretches = [each for flat, end in zip(flats, ends, strict=True) for each in flat.between(start, end)]
        yield name, _tensor(dtype, shape, stretches)
        start += share


def _joined(folder: Path, parts: Sequence[Any], dtype: DType) -> Joined:
    if not all(isinstance(part, Tensor) and part.source is not None and part.dtype is dtype for part in parts):
        raise mismatch(folder, f"a rank's piece of the weights is missing, or is not {dtype} as the first is")
    return Joined.of([Stretch(part.source, 0, part.numel) for part in parts], dtype.itemsize)


def _tensor(dtype: DType, shape: tuple[int, ...], stretches: list[Stretch]) -> Tensor:
    return Tensor(dtype, shape, Joined.of(stretches, dtype.itemsize))


def _shapes(path: Path, node: Any) -> Shapes:
    return {name: checked_sizes(path, shape) for name, shape in children(node)}


def _trained_shapes(path: Path, state: Any) -> list[Shapes]:
    groups = lookup(state, "param_shapes") or ()
    return [_shapes(path, group) for group in ([groups] if isinstance(groups, Mapping) else groups)]


def _shared(state: Any) -> list[tuple[str, str]]:
    """Each further name of a tied parameter, with its first name."""
    recorded = lookup(state, "shared_params")
    if recorded is not None:
        return [
            (name, first) for name, first in (recorded.items() if isinstance(recorded, dict) else resolve(recorded))
        ]
    named = (tensor.placed("model", name, ()) for name, tensor in stored_weights(state).items())
    return [(tensor.name, group[0].name) for group in tied_groups(named) for tensor in group[1:]]
