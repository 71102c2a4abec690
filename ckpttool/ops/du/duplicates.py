"""Checkpoints with the same weights. Groups are narrowed by shapes, then by samples, and confirmed in full.

A model is taken as the set of its distinct tensors, so neither the format, nor a prefix on the names, nor whether tied
names are stored makes a difference.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.compute.hashing import hash_tensors
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry
from ckpttool.model.tensor import Tensor
from ckpttool.ops.du.records import Duplicates
from ckpttool.ops.listing import bytes_of
from ckpttool.storage.files import is_link
from ckpttool.storage.sampling import sampling

_SAMPLE_ELEMENTS = 256

Value = TypeVar("Value")
Form = tuple[str, tuple[int, ...]]


def _form(tensor: Tensor) -> Form:
    return str(tensor.dtype), tensor.shape


def _shapes(weights: Sequence[Tensor]) -> Hashable:
    return frozenset(map(_form, weights))


def _first_look(weights: Sequence[Tensor]) -> Hashable:
    """The tensors of the largest shape. They set nearly all saves apart, unless they are frozen."""
    _, largest = max((tensor.numel, _form(tensor)) for tensor in weights)
    return _samples([tensor for tensor in weights if _form(tensor) == largest])


def _samples(weights: Sequence[Tensor]) -> Hashable:
    with sampling():
        return frozenset((_form(tensor), hashlib.sha256(_sample(tensor)).digest()) for tensor in weights)


def _sample(tensor: Tensor) -> bytes:
    """From the middle, as an embedding's first rows are padding."""
    start = tensor.numel // 2 // _SAMPLE_ELEMENTS * _SAMPLE_ELEMENTS
    return tensor.read(start, min(start + _SAMPLE_ELEMENTS, tensor.numel))


@dataclass
class _Search:
    resources: Resources
    notes: list[Note]

    def narrowed(self, groups: Sequence[list[Entry]], key: Callable[[Sequence[Tensor]], Hashable]) -> list[list[Entry]]:
        """Only a hash of each key is kept, so a thousand checkpoints take little memory."""
        found: dict[tuple[int, int], list[Entry]] = {}
        for number, group in enumerate(groups):
            for save, value in self._each(group, key):
                found.setdefault((number, hash(value)), []).append(save)
        return [group for group in found.values() if group[1:]]

    def confirmed(self, group: Sequence[Entry]) -> Iterator[list[Entry]]:
        found: list[tuple[dict[str, Hashable], list[Entry]]] = []
        for save, ours in self._each(group, self._digests):
            same = next((saves for theirs, saves in found if _are_one_model(ours, theirs)), None)
            if same is None:
                found.append((ours, [save]))
            else:
                same.append(save)
        return (saves for _, saves in found if saves[1:])

    def _digests(self, weights: Sequence[Tensor]) -> dict[str, Hashable]:
        """Of the values that quantized ones stand for, since their scales may lie in no tensor."""
        digests = hash_tensors([tensor.dequantized() for tensor in weights], self.resources)
        return {tensor.name: (_form(tensor), digest) for tensor, digest in zip(weights, digests, strict=True)}

    def _each(self, saves: Sequence[Entry], read: Callable[[Sequence[Tensor]], Value]) -> Iterator[tuple[Entry, Value]]:
        for save in saves:
            try:
                weights = list(read_checkpoint(Probe(save.path, self.resources.max_memory)).by_role("model").values())
                if weights and all(tensor.has_data for tensor in weights):
                    yield save, read(weights)
            except CheckpointError as error:
                self.notes.append(Note.of(error))


def _are_one_model(ours: dict[str, Hashable], theirs: dict[str, Hashable]) -> bool:
    return {*ours.values()} == {*theirs.values()} and all(ours[name] == theirs[name] for name in ours.keys() & theirs)


def duplicates_among(saves: Sequence[Entry], resources: Resources, notes: list[Note]) -> list[Duplicates]:
    search = _Search(resources, notes)
    groups = [[save for save in saves if save.status == "complete" and not is_link(save.path)]]
    for key in (_shapes, _first_look, _samples):
        groups = search.narrowed(groups, key)
    found = (
        Duplicates(tuple(save.path for save in same), bytes_of(same) - max(bytes_of([save]) for save in same))
        for group in groups
        for same in search.confirmed(group)
    )
    return sorted(found, key=lambda each: -each.bytes)
