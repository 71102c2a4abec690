"""Which tensors of one side look like which of the other, in time that grows with their number and not its square."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from ckpttool.compute.matching.summaries import SKETCH_SIZE, Array, Summary
from ckpttool.model.tensor import Tensor

_LEAST_COSINE = 0.8
_SHORTEST_AXIS = 8  # Along a shorter one, such as a kernel's height, unrelated tensors agree by chance.
_MOST_NEIGHBOURS = 3
_TABLES = 24
_BUCKET = 16  # The most that a sketch is set beside in one table.
_Sketches = list[tuple[Tensor, Array]]


def neighbours(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], summaries: Mapping[Tensor, Summary]
) -> list[tuple[Tensor, Tensor]]:
    """For each of ours, the few of theirs whose sketches point most nearly the same way."""
    others = _grouped(theirs, summaries)
    found: dict[tuple[Tensor, Tensor], None] = {}
    for key, own in _grouped(ours, summaries).items():
        if key in others:
            stacks = (np.stack([sketch for _, sketch in side]) for side in (own, others[key]))
            found |= dict.fromkeys((own[row][0], others[key][other][0]) for row, other in _nearest(*stacks))
    return list(found)


def _grouped(tensors: Sequence[Tensor], summaries: Mapping[Tensor, Summary]) -> dict[Hashable, _Sketches]:
    groups: dict[Hashable, _Sketches] = {}
    for tensor in tensors:
        for size, sketch in summaries[tensor].sketches:
            if size >= min(_SHORTEST_AXIS, max(tensor.shape)):
                groups.setdefault((tensor.role, tensor.numel, size), []).append((tensor, sketch))
    return groups


def _nearest(ours: Array, theirs: Array) -> Iterator[tuple[int, int]]:
    """Hashing by random planes: like directions fall on the same side of most, and so share a bucket in some table."""
    bits = 0 if len(theirs) <= _BUCKET else (len(theirs) // 4).bit_length()
    generator, powers = np.random.default_rng(0), 1 << np.arange(bits)
    alike: list[dict[int, float]] = [{} for _ in ours]
    for _ in range(_TABLES if bits else 1):
        planes = generator.standard_normal((SKETCH_SIZE, bits), np.float32)
        our_codes, their_codes = ((side @ planes > 0) @ powers for side in (ours, theirs))
        order = np.argsort(their_codes, kind="stable")
        firsts = np.searchsorted(their_codes[order], our_codes)
        for step in range(min(_BUCKET, len(theirs))):
            others = order[np.minimum(firsts + step, len(order) - 1)]
            cosines = np.einsum("ij,ij->i", ours, theirs[others])
            for row in np.flatnonzero(cosines >= _LEAST_COSINE).tolist():
                alike[row][int(others[row])] = float(cosines[row])
        alike = [dict(sorted(each.items(), key=lambda item: -item[1])[:_MOST_NEIGHBOURS]) for each in alike]
    return ((row, other) for row, each in enumerate(alike) for other in each)
