"""Which of a model's stored tensors are its weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpttool.adapters.common.array_trees import Leaf, placed
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.onnx.quantized import OPERATORS, Grouping
from ckpttool.adapters.probe import Probe
from ckpttool.containers.onnx.model import Model
from ckpttool.model.checkpoint import Checkpoint, Problem
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Role, Tensor


def read_model(probe: Probe, format: str) -> Checkpoint:
    model = Model.read(probe.blob, probe.max_memory, OPERATORS)
    data_files = [file.path for file in model.reader.data_files.values() if file is not None]
    draft = Draft(probe, format, files=[probe.path, *data_files], config=model.properties or None)
    draft.metadata = {f"onnx.{key}": value for key, value in model.about.items() if value}
    draft.problems += map(Problem, model.errors)
    draft.notes += _notes(model)
    names = _place(draft, model)
    if strings := {each.name: each.value for each in model.values if not isinstance(each.value, Tensor)}:
        draft.state["strings"] = strings
    if model.properties:
        draft.state["config"] = model.properties
    return replace(draft.finish(), grouping=Grouping(tuple(model.uses), names))


def _place(draft: Draft, model: Model) -> tuple[str, ...]:
    """Gives the name of each of the model's values. Names that repeat are numbered across roles."""
    found = (Leaf("model", each.name, (at,), each.value) for at, each in enumerate(model.values))
    codes = {at for use in model.uses if use.operator == "DequantizeLinear" for at in use.inputs[:1]}
    names = [""] * len(model.values)
    for tensor in placed(leaf for leaf in found if isinstance(leaf.tensor, Tensor)):
        (at,) = tensor.where
        is_weight = tensor.numel > 1 and (tensor.dtype.category == "float" or at in codes)
        role: Role = "model" if is_weight or not model.values[at].is_constant else "other"
        names[at] = tensor.name
        draft.tensors.append(tensor.placed(role, tensor.name, (role, tensor.name)))
        draft.state.setdefault(role, {})[tensor.name] = draft.tensors[-1]
    draft.tensors.sort(key=lambda tensor: tensor.role != "model")
    return tuple(names)


def _notes(model: Model) -> Iterator[Note]:
    if types := sorted(model.reader.unknown_types):
        yield Note("unknown_dtype", f"the values of tensors of ONNX data type {some(types)} cannot be read")
    if "ai.onnx.ml" in model.domains:
        yield Note("values_not_read", "the weights that ai.onnx.ml nodes keep in their attributes are not read")
