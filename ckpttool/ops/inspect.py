"""`inspect`: what is in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

from ckpttool.compute.renaming import wrappers_in
from ckpttool.compute.selection import DEFAULT_SELECTION, Selection, is_packed, select_tensors, with_packed_weights
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.folding import fold
from ckpttool.model.lazy import Mapped, made_whole
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import to_plain
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.tensor import ROLES, Role, Tensor, stored_bytes
from ckpttool.model.ties import tied_groups, untied
from ckpttool.ops.opening import load_checkpoint
from ckpttool.ops.quantized_summary import QuantizedSummary, summarise
from ckpttool.storage.files import PathLike, file_size
from ckpttool.storage.outages import stops_at_outage

if TYPE_CHECKING:
    from ckpttool.compute.statistics import Statistics


@dataclass(frozen=True, slots=True)
class TensorGroup:
    """One tensor, or those of a repeated layer under a folded name."""

    name: str
    tensors: tuple[Tensor, ...]
    statistics: Statistics | None = None
    sha256: str | None = None  # Only of a group of one.


@dataclass(frozen=True)
class Inspection:
    checkpoint: Checkpoint
    groups: tuple[TensorGroup, ...]
    bytes: int  # Of its files.
    parameters: int  # In the selected model tensors, tied ones counted once.
    bytes_by_role: Mapping[Role, int]
    tied: tuple[tuple[str, ...], ...] = ()
    wrappers: Mapping[str, int] = field(default_factory=dict)  # Each wrapper prefix, and how many names have it.
    fingerprint: str | None = None
    state: Any = None  # The tree as plain data, if it was asked for.
    has_statistics: bool = False
    has_hashes: bool = False
    weights: tuple[Tensor, ...] = ()  # The selected model's, with one tensor for each quantized weight.
    quantization: QuantizedSummary | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for group in self.groups for tensor in group.tensors]

    def to_json(self) -> dict[str, Any]:
        return made_whole(self.lazy_json())

    def lazy_json(self) -> dict[str, Any]:
        checkpoint, owners = self.checkpoint, [group for group in self.groups for _ in group.tensors]
        tensors = self.tensors
        fields = {
            "path": checkpoint.path,
            "format": checkpoint.format,
            "files": checkpoint.files,
            "bytes": self.bytes,
            "step": checkpoint.step,
            "epoch": checkpoint.epoch,
            "metrics": checkpoint.metrics,
            "config": checkpoint.config,
            "parameters": self.parameters,
            "quantization": self.quantization and self.quantization.to_json(),
            "parts": checkpoint.parts,
            "bytes_by_role": self.bytes_by_role,
            "optimizers": [asdict(optimizer) for optimizer in checkpoint.optimizers],
            "resumable": checkpoint.resume_obstacle is None,
            "tied": self.tied,
            "wrappers": list(self.wrappers),
            "metadata": checkpoint.metadata,
            "pickles": [
                {"path": use.path, "names": use.names, "refused": use.refused, "weights_only": use.loads_weights_only}
                | {"runs_code": use.dangerous}
                for use in checkpoint.pickles
            ],
            "notes": checkpoint.notes,
            "unfinished": checkpoint.unfinished,
            "problems": [
                {"cause": each.error.cause, "path": each.error.path, "message": str(each.error)}
                for each in checkpoint.problems
            ],
            "tensors": Mapped(lambda index: self._tensor_json(owners[index], tensors[index]), range(len(tensors))),
        }
        if self.has_hashes:
            fields["fingerprint"] = self.fingerprint
        return fields if self.state is None else {**fields, "state": self.state}

    def _tensor_json(self, group: TensorGroup, tensor: Tensor) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "role": tensor.role, "name": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape,
            "layout": tensor.layout,
        }  # fmt: skip
        if self.has_hashes:
            fields["sha256"] = group.sha256
        if self.has_statistics:
            fields["stats"] = group.statistics and asdict(group.statistics)
        return fields


@stops_at_outage
def inspect(
    path: PathLike | Checkpoint = ".",
    *,
    stats: bool = False,
    hash: bool = False,
    state: bool = False,
    folded: bool = False,
    base: PathLike | Checkpoint | None = None,
    merge_lora: bool = False,
    selection: Selection = DEFAULT_SELECTION,
    resources: Resources = DEFAULT_RESOURCES,
) -> Inspection:
    """Describe a checkpoint. Tensor values are read only for `stats` and `hash`.

    `state` adds the whole tree as plain data. `folded` groups the tensors of repeated layers, and then gives
    statistics for each group instead of each tensor. The statistics of a quantized weight are of its values, and are
    given with its codes. A LoRA adapter is merged into `base`, or with `merge_lora` into the base that it names.
    """
    checkpoint = selection.view_of(_opened(path, base, merge_lora, resources))
    tensors, logical = _select(checkpoint, selection)
    listed = logical if folded and not hash else tensors
    named: Sequence[tuple[str, list[Tensor]]]
    named = fold(listed, attrgetter("name"), _kind) if folded else Mapped(lambda t: (t.name, [t]), listed)

    digests, fingerprint = _hashes(checkpoint, tensors, selection, resources) if hash else ({}, None)
    # Last, as the allocator keeps its threads' temporaries, and a hash may need the room.
    statistics: Sequence[Statistics | None] = [None] * len(named)
    if stats:
        named, statistics = _measured(checkpoint, named, resources)

    packed = _packed_weights(checkpoint, selection)
    model = [tensor for tensor in logical if tensor.role == "model"] + packed
    tied = tied_groups(model)
    distinct = untied(model) if tied else model
    is_only_model = logical is tensors and not packed and len(model) == len(tensors)
    return Inspection(
        checkpoint,
        tuple(
            TensorGroup(name, tuple(members), measured, digests.get(members[0]) if len(members) == 1 else None)
            for (name, members), measured in zip(named, statistics, strict=True)
        ),
        sum(file_size(file) for file in checkpoint.files if file.exists()),
        sum(map(attrgetter("form.numel"), distinct)),
        _bytes_by_role(distinct if is_only_model else untied(tensors)),
        tuple(tuple(tensor.name for tensor in group) for group in tied),
        wrappers_in(tensor.name for tensor in model),
        fingerprint,
        to_plain(checkpoint.state) if state else None,
        stats,
        hash,
        tuple(model),
        summarise(model, checkpoint.quantization),
    )


def _opened(
    path: PathLike | Checkpoint, base: PathLike | Checkpoint | None, merge_lora: bool, resources: Resources
) -> Checkpoint:
    checkpoint = path if isinstance(path, Checkpoint) else load_checkpoint(path, resources)
    if base is not None or merge_lora:
        from ckpttool.ops.logical import merged_or_itself

        return merged_or_itself(checkpoint, base, merge_lora, resources)
    if errors := checkpoint.quantization.errors:
        text = f"{errors[0].detail}, so its codes and scales are counted as they are stored"
        return replace(checkpoint, notes=(*checkpoint.notes, Note(errors[0].cause, text)))
    if packed := sum(t.numel for t in checkpoint.tensors if t.role == "other" and is_packed(t)):
        text = f"quantized layers keep {packed:,} parameters packed, in tensors that are listed with the role other"
        return replace(checkpoint, notes=(*checkpoint.notes, Note("packed_weights", text)))
    return checkpoint


def _packed_weights(checkpoint: Checkpoint, selection: Selection) -> list[Tensor]:
    """The selected ones that torch's quantized layers keep under the role `other`, as the model's."""
    whole = with_packed_weights(checkpoint)
    if whole is checkpoint:
        return []
    others = {tensor.where for tensor in checkpoint.tensors if tensor.role == "other"}
    return [t for t in select_tensors(whole, selection, ROLES).tensors if t.role == "model" and t.where in others]


def _select(checkpoint: Checkpoint, selection: Selection) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The stored tensors, and the logical ones. A glob may name a quantized weight, or any of its parts."""
    selected, quantization = select_tensors(checkpoint, selection, ROLES), checkpoint.quantization
    for problem in checkpoint.problems:
        if problem.unreadable and set(problem.roles) & set(selected.roles):
            raise problem.error
    if not quantization.weights:
        selected.require_matches(checkpoint)
        return selected.tensors, selected.tensors
    logical = select_tensors(replace(checkpoint, tensors=quantization.grouped(checkpoint.tensors)), selection, ROLES)
    if set(selected.unmatched) & set(logical.unmatched):
        selected.require_matches(checkpoint)
    if selected.unmatched:  # It is the name of a weight that no stored tensor has.
        chosen = {tensor.source for tensor in logical.tensors}
        parts = {part.source for each in quantization.weights if each.values.source in chosen for part in each.parts}
        parts.update(tensor.source for tensor in selected.tensors)
        everything = select_tensors(checkpoint, replace(selection, select=()), ROLES)
        return tuple(tensor for tensor in everything.tensors if tensor.source in parts), logical.tensors
    return selected.tensors, selected.tensors if logical.unmatched else logical.tensors


def _measured(
    checkpoint: Checkpoint, named: Sequence[tuple[str, list[Tensor]]], resources: Resources
) -> tuple[Sequence[tuple[str, list[Tensor]]], Sequence[Statistics | None]]:
    """The groups and their statistics. Members with NaN or Inf are folded apart, so that no other is blamed."""
    first = _statistics(checkpoint, Mapped(itemgetter(1), named), resources)
    mixed = [m for (_, m), each in zip(named, first, strict=True) if m[1:] and each and (each.nan or each.inf)]
    if not mixed:
        return named, first
    from ckpttool.compute.scan import scan_values

    suspects = [tensor for members in mixed for tensor in members]
    meant = {values: tensor for tensor, values in zip(suspects, _meant(checkpoint, suspects), strict=True)}
    bad = {meant[each.tensor] for each in scan_values(list(meant), resources).nonfinite}
    split = {members[0]: fold(members, lambda t: t.name, bad.__contains__) for members in mixed}
    parts = [part for each in split.values() for part in each]
    again = _statistics(checkpoint, [members for _, members in parts], resources)
    found = {members[0]: each for (_, members), each in zip((*named, *parts), (*first, *again), strict=True)}
    groups = [part for group in named for part in split.get(group[1][0], [group])]
    return groups, [found[members[0]] for _, members in groups]


def _statistics(
    checkpoint: Checkpoint, groups: Sequence[Sequence[Tensor]], resources: Resources
) -> Sequence[Statistics | None]:
    from ckpttool.compute.statistics import describe

    if not checkpoint.quantization.parts:
        return describe(groups, resources)
    meant = iter(_meant(checkpoint, [tensor for group in groups for tensor in group]))
    return describe([[next(meant) for _ in group] for group in groups], resources)


def _meant(checkpoint: Checkpoint, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A quantized weight's codes stand for its values, and its other parts for none."""
    quantization = checkpoint.quantization
    meant = {part.memory: replace(part, source=None) for part in quantization.parts}
    meant |= {weight.parts[0].memory: weight.values for weight in quantization.weights}
    return [meant.get(tensor.memory, tensor) if meant else tensor for tensor in tensors]


def _hashes(
    checkpoint: Checkpoint, tensors: tuple[Tensor, ...], selection: Selection, resources: Resources
) -> tuple[dict[Tensor, str | None], str | None]:
    """Each tensor's SHA-256 and the fingerprint, from one read."""
    from ckpttool.compute import hashing

    weights: tuple[Tensor, ...] = ()
    if not any("model" in problem.roles for problem in checkpoint.problems):
        whole = with_packed_weights(checkpoint)
        weights = tensors if whole is checkpoint else select_tensors(whole, selection).tensors
    hashed = list(dict.fromkeys((*tensors, *weights)))
    digests = dict(zip(hashed, hashing.hash_tensors(hashed, resources), strict=True))
    return digests, hashing.fingerprint(weights, [digests[tensor] for tensor in weights], resources)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    form = tensor.form
    return tensor.role, form.kind, None if form.table or form.dtype.category == "quantized" else tensor.scheme


def _bytes_by_role(tensors: list[Tensor]) -> dict[Role, int]:
    totals: dict[Role, int] = {}
    for tensor in tensors:
        if tensor.origin is not None:
            totals[tensor.role] = totals.get(tensor.role, 0) + stored_bytes(tensor)
    return totals
