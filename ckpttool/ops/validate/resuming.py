"""Whether training can go on from a checkpoint: its optimizer state is there, and is that of its weights."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckpttool.adapters.common.role_hints import is_optimizer
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.phrases import plural
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied
from ckpttool.model.tree import children, key_text, lookup, mapping_of
from ckpttool.ops.soundness import leaves_out_frozen
from ckpttool.ops.validate.moments import missing_moments, negative_squares, swapped_places
from ckpttool.ops.validate.results import Check, Outcomes

Shape = tuple[int, ...]
# The entries of a parameter's state that have the parameter's shape.
_FULL_SLOTS = frozenset({
    "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta", "sum",
    "exp_inf", "ax", "prev", "step_size", "variance", "state1", "state2",
})  # fmt: skip
# Where bitsandbytes keeps its 8-bit state, and the tables and scales that decode it.
_QUANTIZED_STATE = "__bnb_optimizer_quant_state__"
_CODE_TABLE = re.compile(r"[./](qmap|absmax)[12]$")
_STATISTICS = ("running_mean", "running_var")
_MAX_DEPTH = 4


def check_resumable(checkpoint: Checkpoint) -> Check:
    outcomes = Outcomes(checkpoint.path, "resumable")
    if obstacle := checkpoint.resume_obstacle:
        return outcomes.failed("not_resumable", f"training cannot resume from it: {obstacle}")
    model = checkpoint.by_role("model")
    weights = untied(tensor for tensor in model.values() if not tensor.name.endswith(_STATISTICS))
    weights = [tensor for tensor in weights if tensor.dtype.category in ("float", "complex")] or weights
    # A loss can have parameters of its own, which are trained with the model's and saved beside them.
    trainable = [*weights, *checkpoint.by_role("other").values()]
    states = [tensor for tensor in checkpoint.by_role("optimizer").values() if tensor.numel > 1]
    optimizers = _optimizers_in(checkpoint.state, _MAX_DEPTH)
    if missing := [fault for optimizer in optimizers for fault in missing_moments(optimizer)]:
        return _mismatch(outcomes, "the optimizer state is not whole", missing)
    if not states:
        return _check_stateless(outcomes, checkpoint, len(trainable))
    if swapped := list(negative_squares(states)):
        return _mismatch(outcomes, "the optimizer state is damaged", swapped)
    if _is_flattened(states, weights):
        return outcomes.passed("the optimizer state is flattened, and as long as all the weights together")
    if all(len(tensor.shape) == 1 and "bucket" in tensor.name for tensor in states):
        return _check_buckets(outcomes, states, weights)
    return _check_shapes(outcomes, states, model, weights, trainable)


def _mismatch(outcomes: Outcomes, verdict: str, faults: Sequence[str]) -> Check:
    more = f", and {len(faults) - 1:,} more" if len(faults) > 1 else ""
    return outcomes.failed("optimizer_mismatch", f"{verdict}: {faults[0]}{more}", faults)


def _check_shapes(
    outcomes: Outcomes,
    states: Sequence[Tensor],
    model: Mapping[str, Tensor],
    weights: Sequence[Tensor],
    trainable: Sequence[Tensor],
) -> Check:
    optimizers, unnumbered = _by_parameter(states)
    misfits = [each for state in optimizers for each in _misfits_by_position(state, model, trainable)]
    misfits += _misfits_by_name(unnumbered, model, trainable)
    for state in optimizers:
        misfits += swapped_places({key: _parameter_shapes(slots)[0] for key, slots in state.items()}, weights)
    if misfits:
        return _mismatch(outcomes, "the optimizer state does not belong to these weights", misfits)
    if optimizers:
        covered, sized = sum(map(len, optimizers)), sum(tensor.numel > 1 for tensor in weights)
        return outcomes.passed(f"the optimizer state fits, and covers {covered:,} of {plural(sized, 'weight tensor')}")
    return outcomes.passed(f"{plural(len(states), 'tensor')} of optimizer state fit the weights")


def _by_parameter(states: Sequence[Tensor]) -> tuple[list[dict[Any, list[Tensor]]], list[Tensor]]:
    """Each optimizer's tensors as torch lays them out (state, the parameter, the slot), and all the others."""
    optimizers: dict[tuple[Any, ...], dict[Any, list[Tensor]]] = {}
    unnumbered = []
    for tensor in (each for each in states if not _CODE_TABLE.search(each.name)):
        where = tensor.where
        if where[-4:-3] == ("state",) and where[-1] in _FULL_SLOTS and where[-2] == _QUANTIZED_STATE:
            where = (*where[:-2], where[-1])
        if where[-3:-2] == ("state",):
            optimizers.setdefault(where[:-3], {}).setdefault(where[-2], []).append(tensor)
        else:
            unnumbered.append(tensor)
    return list(optimizers.values()), unnumbered


def _check_buckets(outcomes: Outcomes, states: Sequence[Tensor], weights: Sequence[Tensor]) -> Check:
    """Megatron packs the state of what it trains into padded buckets, each with a vector for every slot."""
    buckets: dict[str, dict[str, int]] = {}
    for tensor in states:
        slot = _slot_of(tensor)
        buckets.setdefault(tensor.name.removesuffix(slot), {})[slot] = tensor.numel
    slots = {slot for held in buckets.values() for slot in held}
    slots |= {"exp_avg", "exp_avg_sq"} if slots & {"exp_avg", "exp_avg_sq"} else set()
    faults = [f"{name}{slot} is missing" for name, held in buckets.items() for slot in sorted(slots - held.keys())]
    faults += [
        f"the vectors of {name}* differ in length" for name, held in buckets.items() if len({*held.values()}) > 1
    ]
    if faults:
        return _mismatch(outcomes, "the optimizer state is not whole", faults)
    size, total = sum(max(held.values()) for held in buckets.values()), sum(tensor.numel for tensor in weights)
    return outcomes.passed(
        f"the optimizer state is in {plural(len(buckets), 'whole bucket')}: {size:,} values with their padding, "
        f"for {plural(total, 'weight')}"
    )


def _slot_of(tensor: Tensor) -> str:
    return re.split(r"[./]", tensor.name)[-1]


def _check_stateless(outcomes: Outcomes, checkpoint: Checkpoint, weights: int) -> Check:
    for optimizer in _optimizers_in(checkpoint.state, _MAX_DEPTH):
        groups = [group for _, group in children(lookup(optimizer, "param_groups"))]
        count = sum(1 for group in groups for _ in children(lookup(group, "params")))
        if count > weights and not leaves_out_frozen(checkpoint):
            message = f"the optimizer has {plural(count, 'parameter')}, and there are {plural(weights, 'weight')}"
            return outcomes.failed("optimizer_mismatch", message)
        keeps_state = any(lookup(group, "betas") or lookup(group, "momentum") for group in groups)
        if keeps_state and not mapping_of(lookup(optimizer, "state")) and (checkpoint.step or checkpoint.epoch):
            return outcomes.failed("not_resumable", "training has begun, but the optimizer's state is empty")
    return outcomes.passed("the optimizer is saved, and has no tensors of state")


def _optimizers_in(node: Any, depth: int) -> Iterator[Any]:
    if is_optimizer(node):
        yield node
    elif depth:
        for child in {id(child): child for _, child in children(node)}.values():
            yield from _optimizers_in(child, depth - 1)


def _misfits_by_position(
    state: Mapping[Any, list[Tensor]], model: Mapping[str, Tensor], trainable: Sequence[Tensor]
) -> list[str]:
    """Torch numbers the parameters and keeps no names, so each one's state needs a weight of its own of that shape."""
    free = Counter(tensor.shape for tensor in trainable)
    misfits, unplaced = [], []
    for key, slots in state.items():
        shapes = _parameter_shapes(slots)
        fitting = [s for s in shapes if (model[key].shape == s if key in model else free[s] > 0)]
        if len(set(_full_shapes(slots))) > 1:
            misfits.append(f"the tensors of {slots[0].name.rpartition('/')[0]} differ in shape")
        elif fitting:
            free[fitting[0]] -= 1
        else:
            unplaced.append((slots[0].name.rpartition("/")[0], shapes[0]))
    # transformers trains a layer's experts as one tensor, and stores them one by one.
    experts = sum(tensor.numel for tensor in trainable if ".experts." in tensor.name)
    if sum(math.prod(shape) for _, shape in unplaced if len(shape) == 3) == experts > 0:
        unplaced = [(name, shape) for name, shape in unplaced if len(shape) != 3]
    return misfits + [f"{name} is {list(shape)}, and no weight of that shape is left" for name, shape in unplaced]


def _full_shapes(slots: Sequence[Tensor]) -> list[Shape]:
    shapes = {slot.where[-1]: slot.shape for slot in slots if slot.where[-1] in _FULL_SLOTS}
    if "state2" in shapes and shapes.get("state1") == (2, *shapes["state2"]):  # AdEMAMix stacks two first moments.
        del shapes["state1"]
    return list(shapes.values())


def _parameter_shapes(slots: Sequence[Tensor]) -> list[Shape]:
    """What a parameter's shape can be, given its state."""
    by_slot = {key_text(slot.where[-1]): slot.shape for slot in slots}
    if full := _full_shapes(slots):
        return full[:1]
    # Adafactor keeps the means of rows and of columns. One of a single number has been left out of `slots`.
    if "row_var" in by_slot or "col_var" in by_slot:
        rows, columns = by_slot.get("row_var", (1, 1)), by_slot.get("col_var", (1, 1))
        return [(*rows[:-1], columns[-1])]
    if "exp_avg_sq_row" in by_slot or "exp_avg_sq_col" in by_slot:
        return [(*by_slot.get("exp_avg_sq_row", (1,)), by_slot.get("exp_avg_sq_col", (1,))[-1])]
    return list(by_slot.values())


def _misfits_by_name(states: Sequence[Tensor], model: Mapping[str, Tensor], trainable: Sequence[Tensor]) -> list[str]:
    """State that is filed under its weight's name must have that weight's shape. Other state needs any weight's."""
    shapes = {tensor.shape for tensor in trainable}
    misfits = []
    for tensor in states:
        parts = tensor.name.split("/")[:-1]
        owner = next((model[name] for start in range(len(parts)) if (name := "/".join(parts[start:])) in model), None)
        if owner is not None and owner.shape != tensor.shape:
            misfits.append(f"{tensor.name} is {list(tensor.shape)}, and {owner.name} is {list(owner.shape)}")
        elif owner is None and tensor.shape not in shapes:
            misfits.append(f"{tensor.name} is {list(tensor.shape)}, and no weight has that shape")
    return misfits


def _is_flattened(states: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """ZeRO and L-BFGS keep vectors that run through all the weights, perhaps in padded pieces."""
    if any(len(tensor.shape) != 1 for tensor in states) or all(len(tensor.shape) < 2 for tensor in weights):
        return False
    total = sum(tensor.numel for tensor in weights)
    slots: dict[str, list[int]] = {}
    for tensor in states:
        slots.setdefault(tensor.name.rpartition("/")[2], []).append(tensor.numel)
    return any(total <= sum(sizes) <= total + max(2 * len(sizes), total // 1000) for sizes in slots.values())
