"""A bundle's entries as a checkpoint's tensors, step and scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.array_trees import Leaf, is_progress, learn_from_scalars, placed
from ckpttool.adapters.common.vocabulary import words
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.tensorflow import names
from ckpttool.adapters.frameworks.tensorflow.names import OBJECT_GRAPH, Place, Route
from ckpttool.adapters.probe import Probe
from ckpttool.containers.cursor import Budget
from ckpttool.containers.document import Document, parsing
from ckpttool.containers.tensorflow.bundle import Bundle
from ckpttool.model.checkpoint import Problem
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.plain_values import number_in
from ckpttool.model.tensor import Role, Tensor

_OPTIMIZER_STEPS = ("iter", "_iterations", "iterations")


def read_variables(draft: Draft, index: Probe, *, root_is_model: bool) -> None:
    """The state gets a dict for each role, from names to tensors."""
    bundle = Bundle(index.blob, index.max_memory)
    has_graph = OBJECT_GRAPH in bundle.keys
    places = _places(bundle, has_graph)
    values = _values(draft, bundle, places)
    draft.files += bundle.data_files()
    arrays = [(_aside_if_counter(places[key], value, has_graph), value) for key, value in values.items()]
    arrays = [(place, value) for place, value in arrays if isinstance(value, Tensor)]
    routes = [place.route for place, _ in arrays if place.role == "model"]
    is_wrapped = has_graph and not root_is_model and all(len(route) > 1 for route in routes)
    tops = list(dict.fromkeys(route[0] for route in routes)) if is_wrapped else []
    leaves = [Leaf(place.role, _name(place, drop_top=len(tops) == 1), (), value) for place, value in arrays]
    # A Keras model that is itself the root has children such as `layer_with_weights-0` and `_layers`.
    if len(tops) > 1 and all(top.isidentifier() and top[0] != "_" for top in tops):
        draft.parts = tuple(tops)
    for tensor in placed(leaves):
        draft.tensors.append(replace(tensor, where=(tensor.role, tensor.name)))
        draft.state.setdefault(tensor.role, {})[tensor.name] = draft.tensors[-1]
    for key, value in values.items():
        if not isinstance(value, Tensor):
            draft.state.setdefault("strings", {})["/".join(places[key].route)] = _as_text(value)
    _learn_progress(draft, arrays)
    notes = (
        (Note("values_not_read", f"these are not numbers, and are not read: {some(bundle.unread)}"),)
        if bundle.unread
        else ()
    )
    draft.documents.append(Document(index.path, "tensorflow", None, checksummed=tuple(bundle.records), notes=notes))


def _places(bundle: Bundle, has_graph: bool) -> dict[str, Place]:
    if not has_graph:
        return dict(zip(bundle.keys, map(names.by_name(bundle.keys), bundle.keys), strict=True))
    path, graph = bundle.index.path, bundle.read_message(OBJECT_GRAPH)
    with parsing(path, "the object graph"):
        reached = names.by_object_graph(graph, Budget(path, bundle.max_memory))
    stored = dict.fromkeys(key for key in bundle.keys if key != OBJECT_GRAPH)
    in_order = {key: place for key, place in reached.items() if key in stored}
    return in_order | {key: names.unreached(key) for key in stored if key not in reached}


def _values(draft: Draft, bundle: Bundle, places: dict[str, Place]) -> dict[str, Any]:
    """One cut or missing data file is one problem, however many entries lay in it."""
    values = {}
    faults: dict[tuple[Path | None, str], Problem] = {}
    for key, place in places.items():
        try:
            values[key] = bundle.read(key)
        except CheckpointError as error:
            known = faults.get((error.path, error.cause), Problem(error, ()))
            faults[error.path, error.cause] = replace(known, roles=tuple(dict.fromkeys((*known.roles, place.role))))
    draft.problems += faults.values()
    return values


def _aside_if_counter(place: Place, value: Any, has_graph: bool) -> Place:
    """Such as `step`, `save_counter` and `val_loss`. Without a graph, only its name tells one from a 0-d weight."""
    if place.role != "model" or not isinstance(value, Tensor) or value.shape or len(place.route) > 1:
        return place
    key = "".join(place.route)
    role: Role = "other" if has_graph or ("/" not in key and is_progress(key, value)) else "model"
    return Place(role, place.route)


def _name(place: Place, drop_top: bool) -> str:
    route: Route = place.route or ("variable",)
    if place.role == "ema" and len(route) > 1:
        below = next((at + 1 for at, name in enumerate(route[:-1]) if "ema" in words(name)), 0)
        return ".".join(route[below:])
    return ".".join(route[drop_top:]) if place.role == "model" else "/".join(route)


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_text(each) for each in value]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def _learn_progress(draft: Draft, arrays: Sequence[tuple[Place, Tensor]]) -> None:
    scalars = [(place, tensor) for place, tensor in arrays if not tensor.shape and place.route]
    at_root = {place.route[0]: tensor for place, tensor in scalars if place.role == "other" and len(place.route) == 1}
    learn_from_scalars(draft, at_root)
    for place, tensor in scalars:
        if draft.step is None and place.role == "optimizer" and place.route[-1].rpartition("/")[2] in _OPTIMIZER_STEPS:
            with draft.part("optimizer"):
                draft.step = number_in(tensor)
