"""Writing nnabla's parameter file, or its JSON index with the parameter and solver files."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.numbers import decode_one
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import children, key_text, lookup
from ckpttool.writers.bundle import Bundle, Omission, Packaging, cannot_hold, require_plain
from ckpttool.writers.hdf5_layout import hdf5_file
from ckpttool.writers.plan import FilePlan, Plan, copied_file

_DTYPES = frozenset(dtype for dtype in DType if dtype.numpy and dtype.category in ("float", "int", "bool"))
_Solvers = dict[str, Mapping[str, Tensor]]


def plan(bundle: Bundle, destination: Path, packaging: Packaging) -> Plan:
    solvers = _solvers(bundle)
    omitted = _left_behind(bundle)
    if destination.suffix == ".h5" and not solvers:
        files = [_parameter_file(destination.name, bundle.weights, bundle.path)]
        return Plan(path=destination, folder=destination.parent, files=files, omitted=omitted)
    if not bundle.whole:
        detail = "nnabla loads parameters only from a name that ends in .h5"
        raise usage(detail, f"Call it {destination.stem}.h5, or write a checkpoint with --include all", destination)
    if destination.suffix == ".h5":
        detail = "solver states make a checkpoint of several files"
        raise usage(detail, "Give a folder for them, or the index's name, such as checkpoint_100.json", destination)
    step = lookup(bundle.state, "index", "current_iter")
    step = int(step if isinstance(step, int) else bundle.facts.get("step") or 0)
    path = destination if destination.suffix == ".json" else destination / f"checkpoint_{step}.json"
    files, index = _members(bundle, solvers, step)
    files.append(copied_file(path.name, json.dumps(index).encode()))
    return Plan(path=path, folder=path.parent, files=files, omitted=omitted)


def _solvers(bundle: Bundle) -> _Solvers:
    """The states of nnabla's own solvers. Another framework's mean nothing to them."""
    solvers: _Solvers = {}
    for name, states in children(lookup(bundle.state, "solvers") if bundle.whole else None):
        is_flat = isinstance(states, dict) and all(isinstance(each, Tensor) for each in states.values())
        if is_flat and all(f"{key_text(key).rpartition('/')[0]}/t" in states for key in states):
            solvers[key_text(name)] = states
    held = {tensor for states in solvers.values() for tensor in states.values()}
    if unfit := [tensor for tensor in bundle.tensors if tensor.role != "model" and tensor not in held]:
        problem = "nnabla holds only parameters and the states of its own solvers, not"
        raise cannot_hold(bundle.path, unfit, problem, "Use --include model, or --to torch or safetensors")
    return solvers


def _left_behind(bundle: Bundle) -> list[Omission]:
    if not bundle.whole:
        return []
    carried = {"index", "solvers", "parameters", *(key for tensor in bundle.tensors for key in tensor.where[:1])}
    rest = [key for key, value in children(bundle.state) if key not in carried and not isinstance(value, Tensor)]
    return [Omission("other", key_text(key), "target", kind="value") for key in rest]


def _members(bundle: Bundle, solvers: _Solvers, step: int) -> tuple[list[FilePlan], dict[str, Any]]:
    weights, old = {tensor.name: tensor for tensor in bundle.weights}, lookup(bundle.state, "index")
    index: dict[str, Any] = {}
    files = []
    for solver, states in solvers.items():
        _require_matching(bundle.path, states, weights)
        prefix = solver.replace("/", "_").replace("\\", "_").replace("\0", "_")
        files.append(_states_file(f"{prefix}{'_' if solver else ''}states_{step}.h5", states, bundle.path))
        index[solver] = {"states_path": files[-1].name, **_solver_entry(lookup(old, solver), states, weights)}
    was_split = isinstance(old, dict) and "params_path" not in old
    if was_split and weights.keys() == {name for entry in index.values() for name in entry["params_names"]}:
        for entry in index.values():
            prefix = entry["states_path"].removesuffix(f"states_{step}.h5") or "_"
            own = set(entry["params_names"])
            entry["params_path"] = f"{prefix}params_{step}.h5"
            files.append(
                _parameter_file(entry["params_path"], [t for t in bundle.weights if t.name in own], bundle.path)
            )
    else:
        index["params_path"] = f"params_{step}.h5"
        files.append(_parameter_file(index["params_path"], bundle.weights, bundle.path))
    if len({file.name for file in files}) < len(files):
        raise RefusedError(bundle.path, "name_collision", "two solvers' files would have one name", "Rename a solver")
    return files, {**index, "current_iter": step}


def _solver_entry(old: Any, states: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the source's index said of a solver where that still holds, or else what its states show."""
    owned = list(dict.fromkeys(key.rpartition("/")[0] for key in states))
    names, updates = lookup(old, "params_names"), lookup(old, "num_update")
    if not isinstance(names, list) or not all(isinstance(name, str) and name in weights for name in names):
        names = owned
    if not isinstance(updates, int):
        counters = [states[f"{name}/t"] for name in owned]
        updates = max((decode_one(each.read(0, 1), each.dtype) for each in counters), default=0)
    return {"params_names": names, "num_update": updates}


def _needs_grad(tensor: Tensor) -> bool:
    """As the source has it, else true of floats other than torch's batch-norm statistics."""
    stated = (tensor.attributes or {}).get("need_grad")
    if stated is not None:
        return bool(stated)
    return tensor.dtype.category == "float" and not tensor.name.endswith(("running_mean", "running_var"))


def _require_matching(source: Path, states: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    def fits(key: str, state: Tensor) -> bool:
        parameter, _, leaf = key.rpartition("/")
        return parameter in weights and (leaf == "t" or state.shape == weights[parameter].shape)

    if unfit := [state for key, state in states.items() if not fits(key, state)]:
        problem = "these solver states would have no parameter of their name and shape"
        raise cannot_hold(source, unfit, problem, "Use --include model when renaming, transposing or leaving out")


def _parameter_file(name: str, weights: Sequence[Tensor], source: Path) -> FilePlan:
    tensors = {tensor.name: tensor for tensor in weights}
    _require_storable(source, tensors)
    attributes = {t.name: {"need_grad": _needs_grad(t), "index": number} for number, t in enumerate(weights)}
    return hdf5_file(name, tensors, attributes)


def _states_file(name: str, states: Mapping[str, Tensor], source: Path) -> FilePlan:
    _require_storable(source, states)
    stated = getattr(states, "attributes", {})
    attributes: dict[str, dict[str, int]] = {}
    for number, (key, tensor) in enumerate(states.items()):
        parameter, _, leaf = key.rpartition("/")
        for path, own in ((parameter, stated.get(parameter)), (key, tensor.attributes))[: 1 if leaf == "t" else 2]:
            order = lookup(own, "index")
            attributes.setdefault(path, {"index": order if isinstance(order, int) else number})
    return hdf5_file(name, states, attributes)


def _require_storable(source: Path, tensors: Mapping[str, Tensor]) -> None:
    require_plain(source, tensors.values(), "nnabla", _DTYPES)
    if unfit := [tensor for tensor in tensors.values() if len(tensor.shape) > 32]:
        raise cannot_hold(source, unfit, "HDF5 cannot hold over 32 dimensions", "Leave them out with --exclude")

    def is_path(key: str) -> bool:
        """Each slash starts a group, and a group cannot also be a dataset."""
        parts = key.split("/")
        is_inside = any("/".join(parts[:count]) in tensors for count in range(1, len(parts)))
        return key.isprintable() and not is_inside and not {"", "."}.intersection(parts)

    if unfit := [tensor for key, tensor in tensors.items() if not is_path(key)]:
        raise cannot_hold(source, unfit, "HDF5 cannot hold the name", "Change it with --rename")
