"""A few thousand of a save's weights: enough to tell how far apart two saves are, in a dozen small reads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttool.adapters.common.filenames import numbers_in
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.numbers import read_numbers
from ckpttool.model.run import Entry, Stamp
from ckpttool.model.tensor import Tensor
from ckpttool.storage.sampling import sampling
from ckpttool.storage.store import store_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_READS = 12
_VALUES = 2400
_MOST_READS = 2000  # Where the first look finds that nothing changed.
_LEAST_A_READ = 16
_MOST_TAKEN_EARLY = 5000  # About 60 MB.
_LEAST_TO_CORRELATE = 8


@dataclass(frozen=True)
class Sample:
    """The same places are read in every save of one model. A piece with NaN or Inf in it is left out."""

    pieces: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @cached_property
    def is_blank(self) -> bool:
        """Whether it says nothing of where the save belongs, as when the save is ruined."""
        return not any(piece.any() for piece in self.pieces.values())

    def distance(self, other: Sample) -> float:
        """The root mean square of the differences."""
        pairs = self._beside(other)
        count = sum(len(ours) for ours, _ in pairs)
        return math.sqrt(sum(float(((ours - theirs) ** 2).sum()) for ours, theirs in pairs) / (count or 1))

    def correlation(self, other: Sample) -> tuple[float, int] | None:
        """With the number of values behind it. Weights that are the same in both, being frozen, say nothing."""
        total, count = 0.0, 0
        for ours, theirs in self._beside(other):
            a, b = ours - ours.mean(), theirs - theirs.mean()
            if (ours != theirs).any() and len(a) > 2 and (scale := math.sqrt(a @ a) * math.sqrt(b @ b)):
                total, count = total + len(a) * float(a @ b) / scale, count + len(a)
        return (total / count, count) if count >= _LEAST_TO_CORRELATE else None

    def _beside(self, other: Sample) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        shared = ((ours, other.pieces[name]) for name, ours in self.pieces.items() if name in other.pieces)
        return [(ours.astype(float), theirs.astype(float)) for ours, theirs in shared if len(ours) == len(theirs)]


@dataclass
class Sampler:
    """Reads each save once, for as long as its files are unchanged."""

    max_memory: int
    taken: dict[tuple[Stamp, ...], Sample] = field(default_factory=dict)
    seen: dict[Path, Sample] = field(default_factory=dict)  # Taken early, and not yet asked for.

    def see(self, entry: Entry, checkpoint: Checkpoint) -> None:
        """Sample what is likely to be a save of a series while it is open, where small reads are cheap."""
        is_likely = entry.status == "complete" and entry.contents.is_model and numbers_in(entry.path.name)
        if is_likely and len(self.seen) < _MOST_TAKEN_EARLY and not store_of(entry.path).reads_ahead:
            self.seen[entry.path] = _sample_of(checkpoint, thorough=False)

    def of_series(self, saves: Sequence[Entry]) -> list[Sample]:
        for save in saves:
            if save.stamps not in self.taken:
                self.taken[save.stamps] = self._take(save, thorough=False)
        samples = [self.taken[save.stamps] for save in saves]
        if samples[1:] and not any(each.distance(samples[0]) for each in samples):  # Most of it may be frozen.
            return [self._take(save, thorough=True) for save in saves]
        return samples

    def _take(self, save: Entry, thorough: bool) -> Sample:
        if not thorough and save.path in self.seen:
            return self.seen.pop(save.path)
        try:
            return _sample_of(read_checkpoint(Probe(save.path, self.max_memory)), thorough)
        except CheckpointError:  # Rotated away.
            return Sample()


def _sample_of(checkpoint: Checkpoint, thorough: bool) -> Sample:
    import numpy as np

    try:
        chosen = _spread(checkpoint, thorough)
        with sampling(), np.errstate(all="ignore"):
            pieces = {each.name: _piece(each, max(_VALUES // len(chosen), _LEAST_A_READ)) for each in chosen}
    except CheckpointError:  # Nothing is deleted on the word of values that cannot be read.
        return Sample()
    return Sample({name: piece for name, piece in pieces.items() if np.isfinite(piece).all()})


def _spread(checkpoint: Checkpoint, thorough: bool) -> list[Tensor]:
    """Matrices from the last to the first: the last layers are the likeliest to be trained."""
    weights = [t for t in checkpoint.logical_tensors if t.role == "model" and t.has_data and t.numel]
    floats = [tensor for tensor in reversed(weights) if tensor.dtype.category == "float"]
    pool = floats if thorough else [tensor for tensor in floats if len(tensor.shape) > 1] or floats
    count = min(len(pool), _MOST_READS if thorough else _READS)
    return [pool[index * len(pool) // count] for index in range(count)]


def _piece(tensor: Tensor, count: int) -> NDArray[Any]:
    """From the middle, as an embedding's first rows are padding. Compressed data can only be read from its start."""
    count = min(count, tensor.numel)
    is_sequential = tensor.source is not None and any(blob.sequential for blob in tensor.source.blobs())
    start = 0 if is_sequential else (tensor.numel - count) // 2
    return read_numbers(tensor, start, start + count).astype("float32")
