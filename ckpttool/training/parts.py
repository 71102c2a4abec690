"""The objects in a loop's `state`: which are models, and their names without wrappers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ckpttool.adapters.common.role_hints import hint_of, is_optimizer, is_scheduler
from ckpttool.compute.renaming import WRAPPERS
from ckpttool.model.errors import usage
from ckpttool.training.plain_parts import Generator, PlainValue


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


State = Mapping[str, Any]  # As the loop gives it.
Parts = Mapping[str, Stateful]
Key = tuple[str, str]  # A part's name, and a name in its state dict.
_BY_NAME = 'Pass the objects themselves by name, as in {"model": model, "optimizer": optimizer}'


def parts_of(state: State) -> Parts:
    """The state, with `state_dict()` and `load_state_dict()` given to the entries that lack them."""
    if not isinstance(state, Mapping) or not state:
        raise usage("the state is not a dict with something in it", _BY_NAME)
    return {name: _part(state, name) for name in state}


def _part(state: State, name: str) -> Any:
    if not isinstance(name, str) or not name:
        raise usage(f"{name!r} is not a name for a part of the state", _BY_NAME)
    value = state[name]
    if all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
        return value
    if Generator.takes(value):
        return Generator(value)
    if _is_state_dict(name, value) or hasattr(value, "state_dict"):
        raise usage(f"{name} is a {type(value).__name__}, with no state_dict() and load_state_dict()", _BY_NAME)
    return PlainValue(state, name)


def _is_state_dict(name: str, value: Any) -> bool:
    """Taken as a plain value it would come back in the mapping, and the object that it is from would not be loaded."""
    import torch

    if not isinstance(value, Mapping):
        return False
    is_weights = hasattr(value, "_metadata") or (hint_of(name) == "model" and any(map(torch.is_tensor, value.values())))
    return is_weights or is_optimizer(value) or is_scheduler(value)


def _is_plain(part: Any) -> bool:
    return isinstance(part, (PlainValue, Generator))


def is_network(name: str, part: Any) -> bool:
    """Whether its state dict is a fixed set of named weights."""
    import torch

    return isinstance(part, torch.nn.Module) or (name == "model" and not _is_plain(part))


def is_average(name: str, part: Any) -> bool:
    from torch.optim.swa_utils import AveragedModel

    return (hint_of(name) == "ema" and not _is_plain(part)) or isinstance(part, AveragedModel)


def is_replicated(name: str, part: Any) -> bool:
    """Whether data-parallel training keeps it the same on every rank. A data loader's position is not."""
    return is_network(name, part) or is_average(name, part) or hasattr(part, "param_groups")


def model_names(state: Parts, dicts: Mapping[str, Any]) -> list[str]:
    """The parts whose tensors are the checkpoint's weights. An average or a loss is one only for want of another."""
    import torch

    networks = [
        name
        for name, part in state.items()
        if is_network(name, part) and isinstance(dicts[name], Mapping)
        if all(isinstance(key, str) for key in dicts[name]) and any(map(torch.is_tensor, dicts[name].values()))
    ]
    names = [name for name in networks if hint_of(name) != "aside" and not is_average(name, state[name])] or networks
    if len(names) > 1 and (dotted := [name for name in names if "." in name]):
        raise usage(f"{dotted[0]} has a dot, and the names of several models prefix their tensors", "Rename it")
    return names


def stored_name(model: str, key: str, models: Sequence[str]) -> str:
    return f"{model}.{key}" if len(models) > 1 else key


def buffer_names(part: Any) -> set[str]:
    """Without wrappers. A part that is no module has none."""
    import torch

    named = part.named_buffers(remove_duplicate=False) if isinstance(part, torch.nn.Module) else ()
    return {bare_name(part, key)[0] for key, _ in named}


def frozen_names(part: Any) -> set[str]:
    """The parameters that take no gradient, without wrappers."""
    import torch

    named = part.named_parameters(remove_duplicate=False) if isinstance(part, torch.nn.Module) else ()
    return {bare_name(part, key)[0] for key, parameter in named if not parameter.requires_grad}


def bare_name(part: Any, key: str) -> tuple[str, Any]:
    """A state dict's key without wrappers, and the innermost module that it leads to.

    The modules decide, not the spelling, as `module` can be a layer's real name.
    """
    import torch

    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    kept, node, owner = [], part, part
    for word in key.split("."):
        if word not in WRAPPERS or (word == "module" and not isinstance(node, parallel)):
            kept.append(word)
        node = getattr(node, "_modules", {}).get(word)
        owner = owner if node is None else node
    return ".".join(kept), owner


def bare_state_dict(part: Any) -> Any:
    import torch

    given = part.state_dict()
    if not isinstance(part, torch.nn.Module) or not isinstance(given, Mapping):
        return given
    bare: Any = OrderedDict((bare_name(part, key)[0], value) for key, value in given.items())
    if len(bare) != len(given):
        return given
    if hasattr(given, "_metadata"):  # The versions of its layers. An inner module comes after its wrapper.
        bare._metadata = {bare_name(part, key)[0]: value for key, value in given._metadata.items()}
    return bare


def torch_optimizer_kind(part: Any) -> str | None:
    """The class of one of torch's own optimizers, the only ones whose state has a known form."""
    import torch

    is_own = isinstance(part, torch.optim.Optimizer) and type(part).__module__.startswith("torch.optim")
    return type(part).__name__ if is_own else None
