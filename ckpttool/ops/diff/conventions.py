"""Bringing two checkpoints to terms that compare: logical weights, and one convention of names and row order."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckpttool.adapters.common.translation import Translation
from ckpttool.compute.selection import is_packed, with_packed_weights
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor, forms_of
from ckpttool.ops.logical import translation_of

_PACKED = re.compile(r"(.*\.|)_packed_params\._packed_params\.([01])", re.DOTALL)
_PACKED_LEAVES = {"0": "weight", "1": "bias"}


@dataclass(frozen=True)
class View:
    checkpoint: Checkpoint
    aliases: Mapping[str, str] = field(default_factory=dict)  # What the other side calls each of its tensors.
    notes: tuple[Note, ...] = ()


def comparable_views(a: Checkpoint, b: Checkpoint) -> tuple[View, View]:
    if errors := (*a.quantization.errors, *b.quantization.errors):
        if a.by_role("model").keys() != b.by_role("model").keys():
            raise errors[0]
        text = f"the stored codes and scales are compared, not the weights: {errors[0].detail}"
        return View(a, notes=(Note("compared_as_stored", text),)), View(b)
    keep_extras = bool(a.quantization and b.quantization)
    first, second = _logical(a, keep_extras), _logical(b, keep_extras)
    first, second = _unpacked(first, second), _unpacked(second, first)
    if first.adapter == second.adapter or first.by_role("model").keys() & second.by_role("model").keys():
        return View(first), View(second)
    try:
        if translation := translation_of(first):
            return _translated("A", first, second, translation)
        if translation := translation_of(second):
            return _translated("B", second, first, translation)[::-1]
    except RefusedError as error:
        return View(first, notes=(Note(error.cause, f"{error.path}: {error.detail}"),)), View(second)
    return View(first), View(second)


def _logical(checkpoint: Checkpoint, keep_extras: bool) -> Checkpoint:
    """`keep_extras` is for two quantized models, which may differ only in the scales of their activations."""
    quantization = replace(checkpoint.quantization, extras=()) if keep_extras else checkpoint.quantization
    if not quantization and not any(form.dtype.block > 1 for form in forms_of(checkpoint.tensors)):
        return checkpoint
    tensors = (t.dequantized() if t.dtype.block > 1 else t for t in quantization.grouped(checkpoint.tensors))
    return replace(checkpoint, tensors=tuple(tensors), grouping=None)


def _unpacked(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Beside a plain model, torch's quantized layers take a plain layer's names, and lose their outputs' scales."""
    if not any(map(is_packed, checkpoint.tensors)) or any(map(is_packed, other.tensors)):
        return checkpoint
    tensors = with_packed_weights(checkpoint).tensors
    layers = {match[1] for tensor in tensors if (match := _PACKED.fullmatch(tensor.name))}
    of_outputs = {layer + leaf for layer in layers for leaf in ("scale", "zero_point")}

    def plain(tensor: Tensor) -> Tensor:
        match = _PACKED.fullmatch(tensor.name)
        return tensor.placed(tensor.role, match[1] + _PACKED_LEAVES[match[2]], tensor.where) if match else tensor

    return replace(checkpoint, tensors=tuple(plain(t) for t in tensors if t.name not in of_outputs), grouping=None)


def _translated(label: str, converted: Checkpoint, original: Checkpoint, translation: Translation) -> tuple[View, View]:
    """Its tensors keep their names, and take the original's row order. Each row of the result is one tensor of A."""
    theirs = original.by_role("model")
    ours, aliases, computed = [], {}, []
    for tensor in converted.tensors:
        members = _originals(tensor, translation)
        if not members:
            computed.append(tensor.name)
        elif members[0].shape == tensor.shape:
            ours.append(replace(members[0], name=tensor.name))
            aliases[tensor.name] = members[0].name
        elif label == "A" and (stack := _stacked(theirs, [member.name for member in members])):
            ours.append(tensor)
            aliases[tensor.name] = stack.name
        else:
            ours += [replace(member, name=f"{tensor.name}[{index}]") for index, member in enumerate(members)]
            aliases |= {f"{tensor.name}[{index}]": member.name for index, member in enumerate(members)}
    named = {aliases[tensor.name]: tensor for tensor in ours}
    for head, source in translation.tied.items():
        if head in theirs and head not in named and source in named:
            ours.append(replace(named[source], name=head))
        elif head in named and head not in theirs and source in theirs and _ties_head(original):
            theirs[head] = replace(theirs[source], name=head)
    text = f"{some(computed)} in {label} is left out: the {translation.convention} converter computes it"
    rest = (tensor for tensor in original.tensors if tensor.role != "model")
    return (
        View(replace(converted, tensors=tuple(ours)), aliases, (Note("computed_tensor", text),) * bool(computed)),
        View(replace(original, tensors=(*theirs.values(), *rest), grouping=None)),
    )


def _originals(tensor: Tensor, translation: Translation) -> list[Tensor]:
    labelled = replace(tensor, attributes={"scheme": tensor.scheme}) if tensor.scheme else tensor
    if tensor.dtype.block > 1:  # It has no decoder.
        labelled = replace(labelled, source=None, layout="opaque")
    try:
        return translation.originals(labelled)
    except RefusedError:  # It is then shown as being on one side only.
        return [tensor]


def _stacked(tensors: dict[str, Tensor], names: list[str]) -> Tensor | None:
    """Put these tensors, if all are there and alike, on a new first axis in their place."""
    members = [tensors[name] for name in names if name in tensors]
    from ckpttool.sources.sharded import Joined, Stretch

    stretches = [Stretch(member.source, 0, member.numel) for member in members if member.source]
    if len(stretches) < len(names) or len({(member.dtype, member.shape) for member in members}) > 1:
        return None
    for name in names:
        del tensors[name]
    first = members[0]
    name = ".".join(
        part if part == other else "*" for part, other in zip(names[0].split("."), names[-1].split("."), strict=True)
    )
    source = Joined.of(stretches, first.dtype.itemsize)
    tensors[name] = replace(first, name=name, shape=(len(members), *first.shape), source=source)
    return tensors[name]


def _ties_head(checkpoint: Checkpoint) -> bool:
    return (checkpoint.config or {}).get("tie_word_embeddings") is not False
