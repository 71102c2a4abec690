"""Comparing what was saved for a part with the live part: names, shapes and an optimizer's groups."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpttool.compute.renaming import unwrapped
from ckpttool.model.errors import RefusedError
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor
from ckpttool.ops.validate.reference import key_mismatch
from ckpttool.ops.validate.results import Outcomes
from ckpttool.training import parts
from ckpttool.training.snapshot import require_supported_sharding
from ckpttool.training.tiles import Spread, is_sharded, spread_like

NAMED_AT_MOST = 12


class WeightsFit:
    """Saved weights beside those of a live network. The saved ones may be `Tensor`s that have not been read."""

    def __init__(self, path: Path, name: str, part: Any, saved: Any, left_out: Collection[str]) -> None:
        """`left_out` are the frozen weights, which the network has already."""
        self._path, self._name, self._part, self._left_out = path, name, part, left_out
        self._given, self._versions = part.state_dict(), getattr(saved, "_metadata", None)
        self._bare = {key: parts.bare_name(part, key)[0] for key in self._given}
        self._live = {self._bare[key]: value for key, value in self._given.items()}
        tensors = _tensors_with_values(path, name, self._live)
        self._saved = _respelt(dict(saved), self._live)
        _fill_in_tied(self._saved, tensors)
        self._have = {key: tuple(each.shape) for key, each in self._saved.items() if _is_tensor(each)}
        self._want = {key: tuple(each.shape) for key, each in tensors.items()}
        self._reshaped = {
            bare: f"{bare} was saved as {list(self._have[bare])} and is now {list(self._want[bare])}"
            for key, bare in self._bare.items()
            if bare in self._have and self._want.get(bare, self._have[bare]) != self._have[bare]
            if not _resizes_itself(part, key, self._given[key])
        }

    def misfit(self) -> RefusedError | None:
        faults = {
            "missing": [key for key in self._live if key not in self._saved and key not in self._left_out],
            "unexpected": [key for key in (*self._saved, *self._left_out) if key not in self._live],
            "wrong shape": list(self._reshaped.values()),
        }
        if not any(faults.values()):
            return None
        lead = f"the saved {self._name} does not fit"
        check = key_mismatch(Outcomes(self._path, "model"), lead, faults, self._have, self._want)
        detail = check.message.rstrip(".")
        detail += f". In all: {some(check.details, NAMED_AT_MOST)}" if len(check.details) > 1 else ""
        remedy = "Build it as it was saved, leave it out with only=, or load what fits with strict=False"
        return RefusedError(self._path, "key_mismatch", detail, remedy)

    def fitting(self) -> dict[str, Any]:
        """The saved values that fit, under the names that the network asks for with the wrappers that it has now."""
        found = ((key, bare) for key, bare in self._bare.items() if bare in self._saved and bare not in self._reshaped)
        return {key: self._saved[bare] for key, bare in found}

    def spreads(self) -> dict[Tensor, Spread]:
        return dict(spreads_in(self.fitting(), self._given))

    def state_dict(self, values: Mapping[str, Any]) -> Any:
        """Where there is no value, the network keeps its own."""
        whole: Any = OrderedDict((key, values.get(key, live)) for key, live in self._given.items())
        if hasattr(self._given, "_metadata"):  # Where no versions were saved, the names have shown them to be today's.
            now, versions = self._given._metadata, self._versions or {}
            whole._metadata = {key: versions.get(parts.bare_name(self._part, key)[0], now[key]) for key in now}
        return whole


def _is_tensor(value: Any) -> bool:
    import torch

    return isinstance(value, (Tensor, torch.Tensor))


def _tensors_with_values(path: Path, name: str, live: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    for key, value in live.items():
        require_supported_sharding(value, f"{name}/{key}")
    tensors = {key: each for key, each in live.items() if _is_tensor(each) and not torch.nn.parameter.is_lazy(each)}
    if hollow := [key for key, each in tensors.items() if each.is_meta]:
        detail = f"{name} is on the meta device ({some(hollow)}), where loading does nothing"
        raise RefusedError(path, "no_data", detail, "Move it first with to_empty()")
    return tensors


def _respelt(saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """Other frameworks store their wrappers."""
    if saved.keys() <= live.keys():
        return saved
    spelt = {unwrapped(key): key for key in live}
    renamed = {spelt.get(unwrapped(key), key): value for key, value in saved.items()}
    return renamed if len(renamed) == len(saved) and len(spelt) == len(live) else saved


def _fill_in_tied(saved: dict[str, Any], live: Mapping[str, Any]) -> None:
    """`save_pretrained` stores a tied tensor under only one of its names."""
    if live.keys() - saved.keys():
        memory = {key: _memory_of(each) for key, each in live.items() if not each.is_sparse and each.numel()}
        stored = {place: saved[key] for key, place in memory.items() if key in saved}
        saved |= {key: stored[place] for key, place in memory.items() if key not in saved and place in stored}


def _memory_of(tensor: Any) -> tuple[Any, ...]:
    """By its storage and not its address, which a rank's empty tile lacks."""
    local = tensor._local_tensor if is_sharded(tensor) else tensor
    place = local.data_ptr() or local.untyped_storage()._cdata
    return local.device, place, tensor.shape, local.stride()


def _resizes_itself(part: Any, key: str, value: Any) -> bool:
    """The observers of quantization-aware training take their sizes from what is loaded."""
    import torch

    owner = parts.bare_name(part, key)[1]
    is_buffer = key.rpartition(".")[2] in getattr(owner, "_buffers", ())
    has_own_loader = getattr(type(owner), "_load_from_state_dict", None) is not torch.nn.Module._load_from_state_dict
    return is_buffer and has_own_loader and (not value.numel() or type(owner).__module__.startswith("torch.ao.quant"))


def _tensor_pairs(saved: Any, live: Any, where: str) -> Iterator[tuple[str, Any, Any]]:
    """For a state of no known form: the tensors that both have in the same place."""
    if _is_tensor(saved) and _is_tensor(live):
        yield where, saved, live
    elif isinstance(saved, Mapping) and isinstance(live, Mapping):
        for key in filter(live.__contains__, saved):
            yield from _tensor_pairs(saved[key], live[key], f"{where}/{key}")
    elif isinstance(saved, (list, tuple)) and isinstance(live, (list, tuple)):
        yield from _tensor_pairs(dict(enumerate(saved)), dict(enumerate(live)), where)


def shape_misfits(saved: Any, live: Any, where: str) -> list[str]:
    return [
        f"{place} was saved as {list(old.shape)} and is now {list(new.shape)}"
        for place, old, new in _tensor_pairs(saved, live, where)
        if tuple(old.shape) != tuple(new.shape)
    ]


def spreads_in(tree: Any, live: Any) -> Iterator[tuple[Tensor, Spread]]:
    """A saved tensor is sharded as the live one in its place is."""
    for _, old, new in _tensor_pairs(tree, live, ""):
        if is_sharded(new) and isinstance(old, Tensor) and old.shape == tuple(new.shape):
            yield old, Spread(new.device_mesh, new.placements)


def _is_optimizer_state(saved: Any) -> bool:
    return isinstance(saved, Mapping) and "state" in saved and isinstance(saved.get("param_groups"), (list, tuple))


def has_slots(part: Any, saved: Any) -> bool:
    """Whether it is an optimizer that keeps its state by parameter. A wrapper of one may have any form."""
    return loads_as_torch_does(part) or (hasattr(part, "param_groups") and _is_optimizer_state(saved))


def _group_sizes(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    return [len(group.get("params", ())) for group in groups]


def _slots(part: Any, saved: Any) -> Iterator[tuple[Any, str, Any, Any]]:
    """Each tensor that an optimizer saved for a parameter: its key, the slot's name, itself and the live parameter."""
    if _is_optimizer_state(saved) and _group_sizes(saved["param_groups"]) == _group_sizes(part.param_groups):
        for old, new in zip(saved["param_groups"], part.param_groups, strict=True):
            for key, parameter in zip(old["params"], new["params"], strict=True):
                require_supported_sharding(parameter, "a parameter of the optimizer")
                slots = saved["state"].get(key) if isinstance(saved["state"], Mapping) else None
                for slot, value in slots.items() if isinstance(slots, Mapping) else ():
                    yield from [(key, slot, value, parameter)] * _is_tensor(value)


def optimizer_spreads(part: Any, tree: Any) -> Iterator[tuple[Tensor, Spread]]:
    """A new optimizer has no state yet, so each slot is sharded as its parameter is. Its step count is not."""
    for _, slot, value, parameter in _slots(part, tree):
        if slot != "step" and (spread := spread_like(parameter, value.shape)):
            yield value, spread


def loads_as_torch_does(part: Any) -> bool:
    import torch

    is_inherited = getattr(type(part), "load_state_dict", None) is torch.optim.Optimizer.load_state_dict
    return is_inherited or parts.torch_optimizer_kind(part) is not None


def group_misfits(part: Any, saved: Any, saved_kind: str | None) -> list[str]:
    """What keeps any of an optimizer's saved state from being used."""
    if not _is_optimizer_state(saved):
        return ["it is not the state of a torch optimizer"]
    kind, misfits = parts.torch_optimizer_kind(part), []
    if kind and saved_kind not in (None, kind):
        misfits.append(f"it was {saved_kind} and is now {kind}")
    before, now = _group_sizes(saved["param_groups"]), _group_sizes(part.param_groups)
    if before != now:
        misfits.append(f"its param_groups had {before} parameters and now have {now}")
    return misfits


def slot_misfits(part: Any, saved: Any) -> list[tuple[Any, str]]:
    """Each with its parameter's key. `load_state_dict` checks no shapes: the next step would fail, if anything did."""
    import torch

    if parts.torch_optimizer_kind(part) in (None, "LBFGS"):
        return []
    return [
        (key, f"state/{key}/{slot} is {list(value.shape)} and its parameter is {list(parameter.shape)}")
        for key, slot, value, parameter in _slots(part, saved)
        if slot != "step" and value.dim() and not torch.nn.parameter.is_lazy(parameter)
        if not _fits(value.shape, parameter.shape, slot)
    ]


def _fits(slot: Sequence[int], parameter: Sequence[int], name: str) -> bool:
    if name in ("row_var", "col_var"):  # Adafactor keeps a mean along one dimension.
        return len(slot) == len(parameter) and all(a in (1, b) for a, b in zip(slot, parameter, strict=True))
    return slot == parameter
