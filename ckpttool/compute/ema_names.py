"""A checkpoint's EMA weights as its model would load them, whatever form the average was saved in."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ckpttool.model.averages import Weights, average_prefix, twins, without_wrapper
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied

_LISTED = re.compile(r"(?:(?:.*\.)?shadow_params\.)?\d+")
_WRAPPER = re.compile(r"(?P<owner>(?:.*?\.)??)ema_model\.(?P<name>.+)")
_BUFFERS = ("running_mean", "running_var")
_AS_STORED = "`--include ema` gives them under their stored names"


def averaged_model(checkpoint: Checkpoint, part: str = "") -> list[Tensor]:
    """The tensors for `--ema`, each under the model's name for it and with the role that it is stored under.

    An average of only the parameters is made whole with the model's own buffers and frozen weights.
    `part` is the prefix of the one model that is wanted.
    """
    average, model = checkpoint.by_role("ema"), checkpoint.by_role("model")
    is_only_a_wrapper = all(name.startswith("online_model.") or tensor.numel == 1 for name, tensor in model.items())
    if not is_only_a_wrapper and (inside := _inside_the_state_dict(checkpoint)):
        return _completed(checkpoint, _by_twins(checkpoint, inside, model, part))
    if listed := _listed(average, model):
        candidates = {name: tensor for name, tensor in model.items() if name.startswith(part)} or model
        return _completed(checkpoint, _by_order(checkpoint, listed, candidates))
    if wrapped := _unwrapped(average, model):
        return [tensor.placed("ema", name, tensor.where) for name, tensor in wrapped.items()]
    return list(average.values())


def with_inner_averages(checkpoint: Checkpoint) -> Checkpoint:
    """With an average that lies inside the model's state dict counted as the model's, as `load_state_dict` wants."""
    inner = set(_inside_the_state_dict(checkpoint).values())
    if not inner:
        return checkpoint
    return replace(checkpoint, tensors=tuple(replace(t, role="model") if t in inner else t for t in checkpoint.tensors))


def _refusal(checkpoint: Checkpoint, why: str, remedy: str = "") -> RefusedError:
    detail = f"its EMA weights cannot be given the model's names: {why}"
    return RefusedError(checkpoint.path, "ema_names", detail, remedy or f"Leave out --ema; {_AS_STORED}")


def _inside_the_state_dict(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The EMA tensors that lie among the model's, in its dict or its module."""
    average = {name: tensor for name, tensor in checkpoint.by_role("ema").items() if average_prefix(name)}
    holders = {_holder(tensor) for tensor in checkpoint.tensors if tensor.role == "model"} if average else set()
    return {name: tensor for name, tensor in average.items() if _holder(tensor) in holders}


def _holder(tensor: Tensor) -> tuple[object, ...]:
    module = (depth for depth, key in enumerate(tensor.where) if key in ("_modules", "_parameters", "_buffers"))
    return tensor.where[: next(module, -1)]


def _by_twins(checkpoint: Checkpoint, inside: Weights, model: Weights, part: str) -> dict[str, Tensor]:
    groups: dict[str, dict[str, Tensor]] = {}
    for name, tensor in inside.items():
        prefix = average_prefix(name) or ""
        groups.setdefault(prefix, {})[name.removeprefix(prefix)] = tensor
    named: dict[str, Tensor] = {}
    for prefix, group in groups.items():
        network = without_wrapper(group)
        ways = twins(network, model, prefix)
        ways = [way for way in ways if all(name.startswith(part) for name in way.values())] or ways
        if len(ways) != 1:
            raise _refusal(checkpoint, f"{prefix}* fits {len(ways)} of its networks", "Name the one with --part")
        if not named.keys().isdisjoint(ways[0].values()):
            raise _refusal(checkpoint, f"it has several averages of one network ({', '.join(groups)})")
        named |= {twin: network[name] for name, twin in ways[0].items()}
    return named


def _listed(average: Weights, model: Weights) -> list[Tensor]:
    """torch-ema and diffusers keep a plain list of the parameters, and perhaps a list of the trained ones."""
    names = [name for name in average if _LISTED.fullmatch(name) and name not in model]
    rest = (name for name in average.keys() - names if "collected_params" not in name and average[name].numel != 1)
    return [] if any(rest) else [average[name] for name in names]


def _by_order(checkpoint: Checkpoint, listed: Sequence[Tensor], model: Weights) -> dict[str, Tensor]:
    """The list has the parameters in the model's order, without its buffers, and perhaps without frozen ones."""
    checkpoint.require_whole(["model"])
    floats = (t for t in model.values() if t.dtype.category in ("float", "complex") and not t.name.endswith(_BUFFERS))
    candidates = untied(floats)
    if not _keeps_its_order(checkpoint, candidates):
        by_shape = {tensor.shape: tensor for tensor in candidates}
        if len(by_shape) < len(candidates) or len({t.shape for t in listed} & by_shape.keys()) < len(listed):
            raise _refusal(checkpoint, "they are a list, and the model's file does not keep the order of its weights")
        return {by_shape[tensor.shape].name: tensor for tensor in listed}
    earliest, latest = _first_fit(listed, candidates), _first_fit(listed[::-1], candidates[::-1])[::-1]
    if len(earliest) < len(listed):
        raise _refusal(checkpoint, "they are a list whose shapes are not those of the model's weights, in order")
    if earliest != latest:
        raise _refusal(checkpoint, "they are a list of some of the weights, and the shapes do not tell which")
    return dict(zip(earliest, listed, strict=True))


def _keeps_its_order(checkpoint: Checkpoint, weights: Sequence[Tensor]) -> bool:
    """A pickle does. safetensors sorts the names."""
    pickled = {use.path for use in checkpoint.pickles}
    return all(blob.path in pickled for t in weights[:1] if t.source for blob in t.source.blobs())


def _first_fit(listed: Sequence[Tensor], candidates: Sequence[Tensor]) -> list[str]:
    remaining = iter(candidates)
    fits = (next((each.name for each in remaining if each.shape == tensor.shape), None) for tensor in listed)
    return [name for name in fits if name is not None]


def _completed(checkpoint: Checkpoint, named: Weights) -> list[Tensor]:
    model = checkpoint.by_role("model")
    tied = {model[name].memory: tensor for name, tensor in named.items() if model[name].memory is not None}
    chosen = ((name, named.get(name) or tied.get(own.memory) or own) for name, own in model.items())
    return [tensor.placed(tensor.role, name, tensor.where) for name, tensor in chosen]


def _unwrapped(average: Weights, model: Weights) -> dict[str, Tensor]:
    """ema-pytorch's wrapper holds the averaged network as `ema_model`, beside the trained one and its counters."""
    matches = [match for name in average if (match := _WRAPPER.fullmatch(name)) and name not in model]
    owners = {match["owner"] for match in matches}
    beside = tuple(owner + key for owner in owners for key in ("ema_model.", "online_model."))
    if any(not name.startswith(beside) and tensor.numel != 1 for name, tensor in average.items()):
        return {}
    return {match["owner"] * (len(owners) > 1) + match["name"]: average[match[0]] for match in matches}
