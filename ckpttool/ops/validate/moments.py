"""Moments that an optimizer's state has lost, or has in the wrong place. `load_state_dict` accepts both."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckpttool.model.numbers import decode
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import children, key_text, lookup, mapping_of

_ADAM = frozenset({"exp_avg", "exp_avg_sq"})
_MOMENTS = _ADAM | {"max_exp_avg_sq", "square_avg", "exp_inf", "acc_delta", "state1", "state2"}
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square_avg")
_SAMPLED = 1024
_FEWEST_IN_ORDER = 4


def missing_moments(optimizer: Any) -> Iterator[str]:
    """A parameter with no state at all may be frozen. One with some must have what its group's algorithm keeps."""
    state = mapping_of(lookup(optimizer, "state")) or {}
    for _, group in children(lookup(optimizer, "param_groups")):
        keys = (key for _, key in children(lookup(group, "params")) if isinstance(key, (int, str)))
        held = {key: _slots(state[key]) for key in keys if mapping_of(state.get(key))}
        moments = {frozenset(slots & _MOMENTS) for slots in held.values()}
        usual = max(moments, key=len, default=frozenset())
        for key, slots in held.items():
            # Only Adam has the setting amsgrad. Variants keep other slots in place of a moment, such as its factors.
            wanted = usual | _ADAM if lookup(group, "amsgrad") is not None and usual <= _ADAM else usual
            if slots <= wanted | {"step", "qmap1", "qmap2", "absmax1", "absmax2"} and wanted - slots:
                yield f"the state of parameter {key} has no {' or '.join(sorted(wanted - slots))}"


def _slots(state: Any) -> set[str]:
    """With those one level down, where bitsandbytes keeps its own."""
    inner = (mapping_of(value) or {key: value} for key, value in children(state))
    return {key_text(key) for mapping in inner for key, value in mapping.items() if value is not None}


def negative_squares(states: Sequence[Tensor]) -> Iterator[str]:
    """A mean of squares is never negative, and a first moment nearly always is somewhere. A few values tell."""
    for tensor in states:
        if tensor.name.endswith(_SQUARES) and tensor.has_data and tensor.dtype.category == "float":
            starts = {0, max(tensor.numel // 2 - _SAMPLED, 0)}
            samples = (tensor.read(start, min(start + _SAMPLED, tensor.numel)) for start in sorted(starts))
            if any((decode(memoryview(sample), tensor.dtype) < 0).any() for sample in samples):
                yield (
                    f"{tensor.name} has negative values, which a mean of squares cannot have: "
                    "the optimizer's moments are swapped"
                )


def swapped_places(shapes: Mapping[Any, tuple[int, ...]], weights: Sequence[Tensor]) -> Iterator[str]:
    """Two parameters whose states would fit the model's order if they changed places.

    A script may give its parameters in any order, so nothing is said unless all the others are in the model's.
    """
    if len(weights) < _FEWEST_IN_ORDER or shapes.keys() != set(range(len(weights))):
        return
    wrong = [number for number, weight in enumerate(weights) if shapes[number] != weight.shape]
    if len(wrong) == 2 and [shapes[n] for n in wrong] == [weights[n].shape for n in reversed(wrong)]:
        yield f"the states of {weights[wrong[0]].name} and {weights[wrong[1]].name} are swapped"
