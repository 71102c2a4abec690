"""The weights against the user's own model. This runs the code that the user names, and never any from a file."""

from __future__ import annotations

import importlib
import os
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from typing import Any

from ckpttool.compute.selection import Selection, matches
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.phrases import plural
from ckpttool.model.plain_values import to_plain
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import OrderedState, lookup
from ckpttool.ops.validate.reference import key_mismatch
from ckpttool.ops.validate.results import Check, Outcomes

Factory = str | Callable[[], Any]
_SIZE_MISMATCH = re.compile(r"size mismatch for (.+?): copying a param")


def build_model(factory: Factory) -> Any:
    """The model on the meta device, where it takes no memory."""
    if isinstance(factory, str) and not all(factory.rpartition(":")):
        raise usage(f"--model {factory} is not of the form MODULE:FACTORY", "Write it as in models.gpt:build")
    try:
        import torch
    except ImportError as error:
        remedy = "Install ckpttool in the environment that has torch and your model's code, and run it from there"
        raise RefusedError(None, "missing_dependency", "--model needs torch", remedy) from error
    remedy = "Name a function or class that takes no arguments and returns a torch.nn.Module"
    with _users_code(f"{factory} could not be built", remedy):
        build = _imported(factory) if isinstance(factory, str) else factory
        with torch.device("meta"):
            model = build()
    if not isinstance(model, torch.nn.Module):
        raise RefusedError(None, "model_failed", f"{factory} returned a {type(model).__name__}", remedy)
    return model


def _imported(factory: str) -> Any:
    """From the current folder too, as `python -m` does. A path to a .py file is imported from that file's folder."""
    module, _, attribute = factory.rpartition(":")
    folder, module = os.path.split(module.removesuffix(".py")) if module.endswith(".py") else ("", module)
    sys.path[:0] = [os.path.abspath(folder), os.getcwd()]
    importlib.invalidate_caches()
    return reduce(getattr, attribute.split("."), importlib.import_module(module))


@contextmanager
def _users_code(what_failed: str, remedy: str) -> Iterator[None]:
    """Keep what it prints out of the results. It may also call `sys.exit(0)`, which must not end as a pass."""
    search_path = list(sys.path)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        detail = f"{what_failed} ({type(error).__name__}: {' '.join(str(error).split())[:500]})"
        raise RefusedError(None, "model_failed", detail, remedy) from error
    finally:
        sys.path[:] = search_path


def check_model(
    outcomes: Outcomes, checkpoint: Checkpoint, tensors: Sequence[Tensor], model: Any, selection: Selection
) -> Check:
    """Calls `load_state_dict` itself, on tensors without values, so that the model's own hooks have their say."""
    weights = [tensor for tensor in tensors if tensor.role == "model"]
    if not weights:
        return outcomes.not_run("there are no weights")
    have = {tensor.name: tensor.shape for tensor in weights}
    extras, versions = _beside_the_tensors(checkpoint, weights[0])
    with _users_code("load_state_dict raised an error", "Try loading it in Python"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        own = model.state_dict(keep_vars=True)
        want = _wanted_shapes(own)
        misshapen, result = _load_what_fits(model, have, versions)
    faults = {
        "missing": _missing([n for n in result.missing_keys if n not in (*misshapen, *extras)], have, own, selection),
        "unexpected": [*result.unexpected_keys, *(n for n in extras if n not in own and _is_selected(n, selection))],
        "wrong shape": [f"{n} is {list(have.get(n, ()))}, not {list(want.get(n) or ())}" for n in misshapen],
        "not a dense tensor": _not_dense(weights, extras, own, want),
    }
    if any(faults.values()):
        return key_mismatch(outcomes, "load_state_dict(strict=True) would fail", faults, have, want)
    return outcomes.passed(f"{type(model).__name__} accepts {plural(len(have), 'tensor')} with strict=True")


def _is_selected(name: str, selection: Selection) -> bool:
    chosen = not selection.select or any(matches(name, glob) for glob in selection.select)
    return chosen and not any(matches(name, glob) for glob in selection.exclude)


def _wanted_shapes(own: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
    import torch

    return {
        name: tuple(value.shape) if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value) else None
        for name, value in own.items()
    }


def _missing(names: Sequence[str], have: Mapping[str, Any], own: Mapping[str, Any], selection: Selection) -> list[str]:
    stored = {id(own[name]) for name in have if name in own}
    return [
        f"{name}, tied to a stored tensor" if name in own and id(own[name]) in stored else name
        for name in names
        if _is_selected(name, selection)
    ]


def _not_dense(
    weights: Sequence[Tensor], extras: Sequence[str], own: Mapping[str, Any], want: Mapping[str, Any]
) -> list[str]:
    import torch

    unfit = [name for name in extras if want.get(name) is not None and not name.endswith("_extra_state")]
    sparse = [tensor.name for tensor in weights if tensor.layout.startswith("sparse")]
    return unfit + [name for name in sparse if want.get(name) is not None and own[name].layout == torch.strided]


def _load_what_fits(model: Any, shapes: Mapping[str, tuple[int, ...]], versions: Any) -> tuple[list[str], Any]:
    """The names whose shapes the model refuses, and the result of loading the others."""
    try:
        return [], _load(model, shapes, versions)
    except RuntimeError as error:
        misshapen = _SIZE_MISMATCH.findall(str(error))
        if not misshapen:
            raise
        fitting = {name: shape for name, shape in shapes.items() if name not in misshapen}
        return misshapen, _load(model, fitting, versions)


def _load(model: Any, shapes: Mapping[str, tuple[int, ...]], versions: Any) -> Any:
    import torch

    state: Any = OrderedDict((name, torch.empty(shape, device="meta")) for name, shape in shapes.items())
    if versions is not None:
        state._metadata = versions
    return model.load_state_dict(state, strict=False)


def _beside_the_tensors(checkpoint: Checkpoint, tensor: Tensor) -> tuple[list[str], Any]:
    """The state dict's keys that hold no tensor, and the versions of its layers, which decide what they insist on."""
    stored = lookup(checkpoint.state, *tensor.where[:-1])
    if not isinstance(stored, dict) or tensor.where[-1:] != (tensor.name,):
        return [], None
    extras = [key for key in stored if isinstance(key, str) and not isinstance(lookup(stored, key), Tensor)]
    return extras, to_plain(stored.attributes.get("_metadata")) if isinstance(stored, OrderedState) else None
