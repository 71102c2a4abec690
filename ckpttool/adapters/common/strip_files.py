"""One file without its optimizer state. A key's name is not enough to remove its value: the form must tell."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ckpttool.adapters.common.role_hints import is_flat_optimizer_name, is_optimizer
from ckpttool.adapters.common.strip_marks import MARK
from ckpttool.adapters.common.vocabulary import words
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for, read_checkpoint
from ckpttool.containers import manifest
from ckpttool.containers.stripping import safetensors, torch
from ckpttool.containers.stripping.trees import Where, without
from ckpttool.containers.tree_json import tensor_leaves
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.numbers import read_numbers
from ckpttool.model.stripped import cannot_strip
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import key_text, mapping_of

_PICKLES = ("torch", "torch-legacy", "pickle")
# Not `opt`, which is a model's name too.
_ONLY_AN_OPTIMIZER = {"optimizer", "optimizers", "optimiser", "optimisers", "optim", "solver", "states"}
# Some optimizers keep a model of their own: an average of the weights, as ASGD's `ax` is.
_AVERAGED_WEIGHTS = {"ema", "swa", "shadow", "averaged", "polyak", "ax"}
_PLAIN_MOMENTS = ("/exp_avg", ".exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")
_SAMPLE, _SHAPES_SAMPLED, _CLOSE = 64, 3, 0.5
_MAX_DEPTH = 6


@dataclass(frozen=True)
class Request:
    mark: str | None = None  # To go inside the file, where its format has a place that no loader looks at.
    checksums: bool = False  # Only a file that is to be written needs new ones, which may cost a whole read.
    weight_sizes: Container[int] = ()  # How many elements each of the save's weights has.


@runtime_checkable
class StripsItsFiles(Protocol):
    """An adapter whose files are not torch's or safetensors."""

    def without_optimizer(self, file: Probe, request: Request) -> Blob:
        """Raises where the file cannot be written again faithfully."""


def without_optimizer(file: Probe, held: Sequence[Tensor], request: Request) -> Blob | None:
    """None if nothing else is in it. `held` are the save's tensors that lie in this file."""
    if isinstance(adapter := adapter_for(file), StripsItsFiles):
        return adapter.without_optimizer(file, request)
    document = file.document_or_none()
    if document is not None and document.encoding in _PICKLES and not manifest.has_manifest(document):
        return _pickle_without(file, request)
    has_manifest = document is not None and manifest.has_manifest(document)
    if holds_only_an_optimizer(file.path, held):
        _require_moments(file.path, () if has_manifest else held, request)
        return None
    if document is None or document.encoding != "safetensors":
        raise cannot_strip(file.path, "cannot_rewrite", f"{file.name} is in a format that cannot be written again")
    if has_manifest:
        return safetensors.without_places(file.blob, _places(file.path, read_checkpoint(file).state))
    keys = list(filter(is_flat_optimizer_name, document.tree))
    require_no_average(file.path, keys)
    _require_moments(file.path, (tensor for tensor in held if tensor.role == "optimizer"), request)
    return safetensors.without_keys(file.blob, set(keys))


def holds_only_an_optimizer(path: Path, held: Sequence[Tensor]) -> bool:
    """For a file or subfolder whose format has no mark of an optimizer: its name and the save's layout both say so."""
    if not held or _ONLY_AN_OPTIMIZER.isdisjoint(words(path.name)) or any(t.role != "optimizer" for t in held):
        return False
    require_no_average(path, (tensor.name for tensor in held))
    return True


def _require_moments(path: Path, state: Iterable[Tensor], request: Request) -> None:
    """Where only names say that tensors are state, each must be a counter, or have a number for each of a weight's."""
    if any(tensor.numel > 1 and tensor.numel not in request.weight_sizes for tensor in state):
        raise unknown_optimizer(path)


def require_no_average(path: Path, names: Iterable[str]) -> None:
    for name in names:
        if not _AVERAGED_WEIGHTS.isdisjoint(words(name)) or "param_exp_avg" in name:
            raise _holds_weights(path, name)


def require_no_weights_in_state(checkpoint: Checkpoint) -> None:
    """Whatever it is called, state that is close to a weight is an average, or the weight at a higher precision."""
    state: dict[tuple[int, ...], list[Tensor]] = {}
    staying = {tensor.memory for tensor in checkpoint.tensors if tensor.role != "optimizer"}
    for tensor in checkpoint.tensors:
        if tensor.memory not in staying and _is_a_matrix(tensor) and not tensor.name.endswith(_PLAIN_MOMENTS):
            state.setdefault(tensor.shape, []).append(tensor)
    weights = {t.shape: t for t in checkpoint.tensors if t.role == "model" and t.shape in state and _is_a_matrix(t)}
    for shape in sorted(weights, key=lambda shape: len(state[shape]))[:_SHAPES_SAMPLED]:  # The fewest reads.
        weight = _sample(weights[shape])
        for tensor in state[shape]:
            if (_sample(tensor) - weight).std() < _CLOSE * weight.std():
                raise _holds_weights(checkpoint.path, tensor.name)


def _is_a_matrix(tensor: Tensor) -> bool:
    return tensor.has_data and tensor.dtype.category == "float" and len(tensor.shape) > 1 and tensor.numel >= _SAMPLE


def _sample(tensor: Tensor) -> Any:
    start = (tensor.numel - _SAMPLE) // 2
    return read_numbers(tensor, start, start + _SAMPLE).astype(float).clip(-1e30, 1e30)


def _holds_weights(path: Path, name: str) -> CheckpointError:
    detail = f"the optimizer in {path.name} also holds weights of its own ({name})"
    return cannot_strip(path, "optimizer_holds_weights", detail)


def _pickle_without(file: Probe, request: Request) -> Blob | None:
    document = file.document()
    places = _places(file.path, document.tree)
    if places == [()]:
        return None
    if document.encoding == "torch-legacy":
        return torch.legacy_without(file.blob, places, file.max_memory)
    if document.encoding == "pickle":
        return torch.plain_without(file.blob, places, file.max_memory)
    added = {} if request.mark is None else {MARK: request.mark.encode()}
    return torch.zip_without(file.blob, places, added, file.max_memory, checksums=request.checksums)


def _places(path: Path, tree: Any) -> list[Where]:
    optimizers: list[Any] = []
    places = list(_optimizers_in(tree, (), optimizers))
    if not places:
        raise unknown_optimizer(path)
    staying = {tensor.memory for _, tensor in tensor_leaves(None if places == [()] else without(tree, places))}
    for optimizer in optimizers:
        _require_only_state(path, optimizer, staying)
    return places


def unknown_optimizer(path: Path) -> CheckpointError:
    detail = f"{path.name} keeps optimizer state in a form that cannot be safely separated from its other values"
    return cannot_strip(path, "unknown_optimizer", detail)


def _optimizers_in(node: Any, where: Where, optimizers: list[Any]) -> Iterator[Where]:
    """A list or dict that holds only optimizers goes as one. No pickled object is entered, so none is changed."""
    if is_optimizer(node):
        optimizers.append(node)
        yield where
    elif isinstance(node, (dict, list, tuple)) and len(where) < _MAX_DEPTH:
        items = node.items() if isinstance(node, dict) else enumerate(node)
        inner = ((key, child) for key, child in items if isinstance(key, (str, int)))
        found = [place for key, child in inner for place in _optimizers_in(child, (*where, key), optimizers)]
        is_all = found and len(found) == len(node) and all(len(place) == len(where) + 1 for place in found)
        yield from [where] if is_all else found


def _require_only_state(path: Path, optimizer: Any, staying: Container[object]) -> None:
    """`staying` is the memory of the tensors that the file has elsewhere."""
    # A script may add its own values to the optimizer, and they are not ours to remove.
    own = {"state", "param_groups"} if isinstance(optimizer, dict) else {"state", "param_groups", "defaults"}
    if not {"state"} <= set(mapping_of(optimizer) or ()) <= own:
        raise unknown_optimizer(path)
    leaves = [([*map(key_text, where)], tensor) for where, tensor in tensor_leaves(optimizer)]
    require_no_average(path, {keys[-1] for keys, _ in leaves})
    for keys, tensor in leaves:  # A pickled optimizer has the parameters themselves, and may be alone in that.
        is_a_setting = tensor.numel <= 1 and "params" not in keys  # A learning rate can be a tensor.
        if keys[0] != "state" and not is_a_setting and (tensor.memory is None or tensor.memory not in staying):
            raise _holds_weights(path, "/".join(keys))
