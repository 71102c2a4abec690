"""`--fit-to`: giving a model's tensors the names and shapes that another checkpoint has."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.quantized.settings import model_config
from ckpttool.compute.cast import cast_tensor
from ckpttool.compute.compare.pairs import comparable, compare
from ckpttool.compute.renaming import NO_RENAMING, Renaming
from ckpttool.compute.selection import DEFAULT_SELECTION
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import MODEL, Tensor
from ckpttool.model.ties import tied_groups, untied
from ckpttool.model.tree import OrderedState
from ckpttool.ops.convert.records import FitChange
from ckpttool.ops.convert.state import Shaper
from ckpttool.ops.logical import stored_schemes
from ckpttool.sources.sharded import Joined, Stretch
from ckpttool.writers.bundle import Bundle, Omission, Target
from ckpttool.writers.hf_side_files import PIPELINE_INDEX, config_in, has_tokenizer, source_folder
from ckpttool.writers.hf_ties import has_tied_head, is_filled_on_load, possible_origins, ties_embeddings

_LEAST_SHARE_KEPT = 0.5
_EMBEDDING_OR_HEAD = re.compile(r"emb|wte|wpe|shared|head$|classifier|vocab_projector", re.IGNORECASE)
_INSIDE_A_BLOCK = re.compile(r"(^|[./])\d+[./].+[./]")
_Weights = dict[str, Tensor]


@dataclass
class Fit:
    renaming: Renaming
    tensors: list[Tensor] = field(default_factory=list)  # In the reference's order.
    changes: list[FitChange] = field(default_factory=list)
    omitted: list[Omission] = field(default_factory=list)  # The source's tensors of which nothing is left.


def fit(source: Checkpoint, tensors: Sequence[Tensor], reference: Checkpoint, resources: Resources) -> Fit:
    """`tensors` are those chosen from `source`."""
    from ckpttool.ops.validate.renames import find_renaming

    want = _wanted(source, reference)
    result = Fit(find_renaming({t.name: t.shape for t in tensors}, {name: t.shape for name, t in want.items()}))
    have = _renamed(tensors, want, result)
    want = _with_unstored_heads(want, have, reference)
    origins = _origins(have, want, source)
    inner_widths = _inner_widths(have, want)
    fitted: _Weights = {}
    kept: dict[Any, int] = {}  # The elements that remain of each of the source's tensors.
    for name, wanted in want.items():
        own = have.get(origins[name])
        tensor, count = _fitted(own, wanted, inner_widths, reference)
        fitted[name] = tensor.placed("model", name, wanted.where)
        if own is not None and count:
            kept[own.memory or own] = max(count, kept.get(own.memory or own, 0))
        _record(result, name, have.get(name), own, wanted, count, resources)
    for name in [name for name in have if name not in want]:
        result.changes.append(FitChange("dropped", name, former_shape=have[name].shape))
        result.omitted.append(_omission(have[name]))
    result.tensors = list(fitted.values())
    _require_enough(source, reference, sum(kept.values()), sum(t.numel for t in untied(tensors)), result)
    _require_whole_codes(source, reference, result)
    return result


def _wanted(source: Checkpoint, reference: Checkpoint) -> _Weights:
    reference.require_whole(MODEL)
    if not (want := reference.by_role("model")):
        detail, remedy = "it has no model weights to fit to", "Give --fit-to a checkpoint of the new model"
        raise RefusedError(reference.path, "no_tensors", detail, remedy)
    ours, theirs = stored_schemes(source), stored_schemes(reference)
    if set(ours) != set(theirs):
        detail = f"it is {some(ours) or 'not quantized'}, and {reference.path} is {some(theirs) or 'not'}"
        remedy = "Fit it to the unquantized model" if theirs else "Add --dequantize"
        raise RefusedError(source.path, "cannot_fit", detail, remedy)
    return want


def _renamed(tensors: Sequence[Tensor], want: _Weights, result: Fit) -> _Weights:
    """A tensor that the rules do not lead to a wanted name keeps its own, under which the user knows it."""
    have, names = {}, {tensor.name for tensor in tensors}
    wanted_names = {result.renaming.apply(name) for name in names}
    for tensor in tensors:
        name = result.renaming.apply(tensor.name)
        if name not in want and not is_filled_on_load(name) and tensor.name not in wanted_names:
            name = tensor.name
        have[name] = tensor.placed("model", name, tensor.where)
        if name != tensor.name:
            result.changes.append(FitChange("renamed", name, tensor.name, tensor.shape, tensor.shape))
    return have


def _with_unstored_heads(want: _Weights, have: _Weights, reference: Checkpoint) -> _Weights:
    """A folder leaves out a tied head, which its model has all the same."""
    if not has_tied_head(model_config(reference)):
        return want
    heads = {}
    for name, head in have.items():
        origins = [] if name in want else possible_origins(head, list(have.values()))
        if origin := next((want[each.name] for each in origins if each.name in want), None):
            heads[name] = origin.placed("model", name, ("--fit-to", name))
    return want | heads


def _origins(have: _Weights, want: _Weights, source: Checkpoint) -> dict[str, str]:
    """For each wanted name, the name in the source that its values come from.

    Loading fills tied weights one after another, so a head from the reference would overwrite the source's embedding.
    """
    origins = {name: name for name in want}
    if ties_embeddings(model_config(source)):
        for name in want.keys() - have.keys():
            stored = (each.name for each in possible_origins(want[name], list(want.values())) if each.name in have)
            origins[name] = next(stored, name)
    for group in tied_groups(want.values()):
        names = sorted((tensor.name for tensor in group), key=lambda name: (name not in have, is_filled_on_load(name)))
        origins |= dict.fromkeys((tensor.name for tensor in group), names[0])
    return origins


def _inner_widths(have: _Weights, want: _Weights) -> set[tuple[int, int]]:
    """The changes of size, old and new, that are of no count of rows: those of columns, and of a vector by itself."""
    shapes = [(have[name].shape, want[name].shape) for name in have.keys() & want.keys()]
    columns = {sizes for old, new in shapes for sizes in zip(old[1:], new[1:], strict=False)}
    vectors = {(old[0], new[0]) for old, new in shapes if len(old) == len(new) == 1}
    return columns | vectors - {(old[0], new[0]) for old, new in shapes if len(old) == len(new) > 1}


def _fitted(
    own: Tensor | None, wanted: Tensor, inner_widths: set[tuple[int, int]], reference: Checkpoint
) -> tuple[Tensor, int]:
    """The tensor to write, and how many of its elements are the source's."""
    if own is not None and own.shape == wanted.shape:
        return own, own.numel
    keeps_rows = own is not None and _has_common_rows(own, wanted, inner_widths)
    if not wanted.has_data and not (own and keeps_rows and own.numel > wanted.numel):
        detail = f"{wanted.name} would be taken from here, and has no values"
        raise RefusedError(reference.path, "no_data", detail, "Give --fit-to a checkpoint of an initialised model")
    if own is None or own.source is None or not keeps_rows:
        return wanted, 0
    common = min(own.numel, wanted.numel)
    stretches = [Stretch(own.source, 0, common)]
    rest = wanted if wanted.dtype is own.dtype else cast_tensor(wanted, own.dtype, on_overflow="refuse")
    if rest.source is not None and common < wanted.numel:
        stretches.append(Stretch(rest.source, common, wanted.numel - common))
    return replace(own, shape=wanted.shape, source=Joined.of(stretches, own.dtype.itemsize)), common


def _has_common_rows(own: Tensor, wanted: Tensor, inner_widths: set[tuple[int, int]]) -> bool:
    """A row of an embedding or a head stands for one token or class. Part of a wider inner layer stands for nothing."""
    if not own.shape or not wanted.shape or own.shape[1:] != wanted.shape[1:] or not own.numel or not wanted.numel:
        return False
    if own.layout != "dense" or not own.dtype.category == wanted.dtype.category == "float":
        return False
    is_inner = (own.shape[0], wanted.shape[0]) in inner_widths
    module = re.split(r"[./]", wanted.name)[-2:][0]
    if _EMBEDDING_OR_HEAD.search(module) and "norm" not in module.lower():
        return True
    return not is_inner and not _INSIDE_A_BLOCK.search(wanted.name)


def _record(
    result: Fit, name: str, named: Tensor | None, own: Tensor | None, wanted: Tensor, kept: int, resources: Resources
) -> None:
    """`named` is the source's tensor of this name, and `own` the one that gives the values, of which `kept` remain."""
    shapes = wanted.shape, None if named is None else named.shape
    is_replaced = named is not None and own is not None and not _is_same(named, own, resources)
    if own is None or (own.shape != wanted.shape and not kept):
        result.changes.append(FitChange("taken", name, None, *shapes))
        is_replaced = True
    elif named is None or is_replaced:
        result.changes.append(FitChange("tied", name, own.name, *shapes))
    elif own.shape != wanted.shape:
        result.changes.append(FitChange("resized", name, None, *shapes))
    if named is not None and is_replaced:
        result.omitted.append(_omission(named))


def _is_same(first: Tensor, second: Tensor, resources: Resources) -> bool:
    if first.memory == second.memory:
        return True
    if first.shape != second.shape or not comparable(first, second):
        return False
    (result,) = compare([(first, second)], resources)
    return result is not None and result.distance is None


def _omission(tensor: Tensor) -> Omission:
    return Omission("model", tensor.name, "fit-to", tensor.nbytes)


def _require_enough(source: Checkpoint, reference: Checkpoint, kept: int, total: int, result: Fit) -> None:
    if kept < _LEAST_SHARE_KEPT * total or not kept:
        lost = some([each.name for each in result.omitted], 2)
        detail = (
            f"only {100 * kept // max(total, 1)}% of its weights would remain in the model of {reference.path},"
            f" which has other names or shapes{f' for {lost}' if lost else ''}"
        )
        remedy = "Fix the names with --rename or --mapping, or choose the part to carry over with --select"
        raise RefusedError(source.path, "too_little_fits", detail, remedy)


def _require_whole_codes(source: Checkpoint, reference: Checkpoint, result: Fit) -> None:
    """One model's codes with another's scales would be neither."""
    actions = {change.name: change.action for change in result.changes if change.action in ("taken", "resized")}
    for weight in reference.quantization.weights:
        if {actions.get(part.name) for part in weight.parts} not in ({None}, {"taken"}):
            detail = f"only some parts of the quantized {weight.values.name} fit {reference.path}"
            raise RefusedError(source.path, "cannot_fit", detail, "Add --dequantize, and fit it to the plain model")


def config_of(reference: Checkpoint) -> Path | None:
    """What `--config` is for a fitted folder: the reference's, with its tokenizer if it has one."""
    folder = source_folder(Bundle(path=reference.path, tensors=reference.tensors, state=None))
    if folder is None:
        return None
    file = config_in(folder)
    is_pipeline = (folder / PIPELINE_INDEX).exists()
    return folder if is_pipeline or (file and has_tokenizer(folder)) else file


def with_extra_state(
    tensors: Sequence[Tensor], own: Mapping[str, Any], renaming: Renaming, reference: Checkpoint
) -> tuple[OrderedState, list[FitChange]]:
    """A state dict with the reference's module versions and its keys of extra state, which `own` fills if it can."""
    state = Shaper(reference, list(tensors), DEFAULT_SELECTION, NO_RENAMING).flat(with_companions=True)
    extras = {renaming.apply(key): value for key, value in own.items() if not isinstance(value, Tensor)}
    wanted = [key for key, value in state.items() if not isinstance(value, Tensor)]
    state.update((key, extras[key]) for key in wanted if key in extras)
    changes = [FitChange("taken", key) for key in wanted if key not in extras]
    return state, changes + [FitChange("dropped", key) for key in extras if key not in wanted]


def notes(tensors: Sequence[Tensor], reference: Checkpoint, target: Target, *, needs_config: bool) -> Iterator[Note]:
    want = reference.by_role("model")
    if other := [t for t in tensors if t.name in want and t.dtype is not want[t.name].dtype]:
        first, dtype = other[0], want[other[0].name].dtype
        text = f"the reference has other dtypes for {plural(len(other), 'tensor')} ({dtype}, not {first.dtype})"
        yield Note("other_dtype", f"{text}; loading casts them, and so does --dtype")
    if (
        target != "hf"
        and has_tied_head(model_config(reference))
        and not any(is_filled_on_load(t.name) for t in tensors)
    ):
        text = "neither checkpoint stores the tied head that load_state_dict wants; add it with --tie, or use --to hf"
        yield Note("head_not_stored", text)
    if needs_config:
        yield Note("source_config", "warning: the reference has no config.json, so the source's is kept; see --config")
