"""`--mapping`: giving a model's tensors the names and the arrangement that another framework has for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ckpttool.compute.compare.pairs import compare
from ckpttool.compute.rearranging import rearranged
from ckpttool.compute.renaming import flags_to_match
from ckpttool.compute.selection import Selection
from ckpttool.compute.transforms import Transform, densified
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.ops.logical import stored_schemes
from ckpttool.ops.mapping import MappedPair, NameMapping
from ckpttool.writers.bundle import Omission


@dataclass
class Mapped:
    mapping: NameMapping
    is_backwards: bool
    tensors: list[Tensor] = field(default_factory=list)
    former_names: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    omitted: list[Omission] = field(default_factory=list)

    def notes(self, *, is_fitted: bool) -> Iterator[Note]:
        if self.is_backwards:
            yield Note(
                "mapping_reversed",
                'the source has the names that the mapping lists under "to", so the mapping is applied backwards',
            )
        if self.guessed:
            text = (
                f"warning: the mapping guesses at {some(self.guessed)}, whose values did not tell the tensors apart;"
                ' check the pairs marked "guessed", or save the mapping from a trained model'
            )
            yield Note("guessed_pairs", text)
        if self.mapping.only_in_target and not is_fitted:
            text = f"the mapping has no source for {some(self.mapping.only_in_target)}; --fit-to fills them in"
            yield Note("unmapped_targets", text)


def apply_mapping(
    checkpoint: Checkpoint,
    tensors: Sequence[Tensor],
    former_names: Sequence[str],
    mapping: NameMapping,
    selection: Selection,
    transform: Transform,
    resources: Resources,
) -> Mapped:
    """The mapping may know the tensors by the names that they have after the renaming flags, or before."""
    if schemes := stored_schemes(checkpoint):
        detail = f"it is quantized ({some(schemes)}), and a mapping applies only to plain weights"
        raise RefusedError(checkpoint.path, "cannot_hold", detail, "Add --dequantize")
    namings = {t.name: t for t in tensors}, dict(zip(former_names, tensors, strict=True))
    choices = [(each, have) for each in (mapping, mapping.reversed()) for have in namings]
    chosen, have = max(choices, key=lambda choice: _agreement(*choice))
    _require_same_model(checkpoint, chosen, have, may_lack=bool(selection.select or selection.exclude))
    result, written = Mapped(chosen, chosen is not mapping), dict[str, Tensor]()
    for pair in (pair for pair in chosen.pairs if pair.source in have):
        tensor = _arranged(checkpoint, have[pair.source], pair, transform, resources)
        if pair.target in written:
            _require_equal(checkpoint, written[pair.target], tensor, pair, resources)
            continue
        written[pair.target] = tensor
        result.tensors.append(tensor)
        result.former_names.append(pair.source)
        result.guessed += [pair.target] * pair.guessed
    paired = {pair.source for pair in chosen.pairs}
    result.omitted = [Omission(t.role, name, "mapping", t.nbytes) for name, t in have.items() if name not in paired]
    return result


def _agreement(mapping: NameMapping, have: dict[str, Tensor]) -> tuple[int, int]:
    found = [pair for pair in mapping.pairs if pair.source in have]
    return len({pair.source for pair in found}), sum(have[pair.source].shape == pair.shape for pair in found)


def _known(mapping: NameMapping) -> set[str]:
    return {*(pair.source for pair in mapping.pairs), *mapping.only_in_source}


def _require_same_model(checkpoint: Checkpoint, mapping: NameMapping, have: dict[str, Tensor], may_lack: bool) -> None:
    known = _known(mapping)
    targets = {pair.target for pair in mapping.pairs if pair.source in have}
    faults = {
        # Of two tied names, a format may store only one.
        "it lacks": [] if may_lack else list(dict.fromkeys(p.source for p in mapping.pairs if p.target not in targets)),
        "the mapping does not know": [name for name in have if name not in known],
    }
    if found := [f"{fault} {some(names, 2)}" for fault, names in faults.items() if names]:
        flags = flags_to_match(have, known) or flags_to_match(have, _known(mapping.reversed()))
        remedy = f"Add {flags}" if flags else "Save a mapping for this model, or leave tensors out with --exclude"
        detail = f"it is not the model of {mapping.path}: {', and '.join(found)}"
        raise RefusedError(checkpoint.path, "key_mismatch", detail, remedy)


def _arranged(
    checkpoint: Checkpoint, tensor: Tensor, pair: MappedPair, transform: Transform, resources: Resources
) -> Tensor:
    if tensor.shape != pair.shape:
        detail = f"{pair.source} is {list(tensor.shape)}, and the mapping is for {list(pair.shape)}"
        raise RefusedError(checkpoint.path, "shape_mismatch", detail, "Save a mapping for a model of this size")
    tensor = densified(tensor) if transform.densify else tensor
    if tensor.has_data and tensor.layout != "dense" and pair.arrangement.kind(pair.shape):
        detail = f"{pair.source} is {tensor.layout}, and cannot be rearranged as it is"
        raise RefusedError(checkpoint.path, "cannot_hold", detail, "Add --densify")
    turned = rearranged(tensor, pair.arrangement, resources.max_memory)
    return turned.placed(tensor.role, pair.target, tensor.where)


def _require_equal(
    checkpoint: Checkpoint, first: Tensor, second: Tensor, pair: MappedPair, resources: Resources
) -> None:
    """Several tensors go to one name only where they were tied."""
    if first.memory == second.memory:
        return
    if (first.dtype, first.shape) == (second.dtype, second.shape):
        (result,) = compare([(first, second)], resources)
        if result is not None and result.distance is None:
            return
    detail = f"the mapping names {pair.source} and another tensor {pair.target}, and here the two differ"
    raise RefusedError(checkpoint.path, "name_collision", detail, "Leave one out with --exclude")
