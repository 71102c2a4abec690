"""`--match values`: pairing tensors whose names have nothing in common.

Summaries propose a pair, a few values tell how it is arranged, and only a full comparison accepts it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpttool.compute.compare.pairs import compare
from ckpttool.compute.compare.records import Comparison, Tolerance
from ckpttool.compute.matching.neighbours import neighbours
from ckpttool.compute.matching.probes import NEAR, guesses, look_alike
from ckpttool.compute.matching.summaries import Summary, checksum_type, summarize
from ckpttool.compute.rearranging import Arrangement, rearranged
from ckpttool.model.dtypes import DType
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied
from ckpttool.ops.diff.lookalikes import pair_by_names
from ckpttool.ops.diff.records import Match

_MOST_ATTEMPTS = 3  # Full comparisons of one pair.
_CHANCE = 1e-6  # How likely two unrelated tensors may be to lie as near as a changed pair does.
_Partners = dict[Tensor, Tensor]


class _Proposal(NamedTuple):
    ours: Tensor
    theirs: Tensor
    arrangements: Sequence[Arrangement]  # To be tried in turn.
    ambiguous: bool


def can_match(tensor: Tensor) -> bool:
    """Raw bits have no values to go by."""
    return tensor.has_data and tensor.numel > 0 and tensor.dequantized().dtype.category != "bits"


def match_values(
    ours: Sequence[Tensor],
    theirs: Sequence[Tensor],
    named: _Partners,
    tolerance: Tolerance | None,
    resources: Resources,
) -> tuple[_Partners, dict[Tensor, Match]]:
    """All the partners, and how those were found that have no name in common.

    Two tensors that share a name and not their values keep each other only if no better partner is found.
    """
    doubtful = {a: b for a, b in named.items() if can_match(a) and can_match(b) and not look_alike(a, b)}
    settled = {a: b for a, b in named.items() if a not in doubtful}
    taken = set(settled.values())
    ours, theirs = [t for t in ours if t not in settled], [t for t in theirs if t not in taken]
    ours, theirs = _with_counterparts(list(filter(can_match, ours)), list(filter(can_match, theirs)))
    summaries = summarize([*ours, *theirs], _casts(ours, theirs) | _casts(theirs, ours), resources)
    matcher = _Matcher(summaries, settled, tolerance, resources)

    varied = [[t for t in side if not summaries[t].is_constant] for side in (ours, theirs)]
    matcher.pair_equal(*varied)
    matcher.pair_changed(*varied)
    matcher.keep_names(doubtful)
    matcher.pair_equal(ours, theirs)  # Constants last: only the layers that they belong to tell them apart.
    partners, matches = matcher.partners, matcher.matches
    as_named = {
        a for a, match in matches.items() if named.get(a) is partners[a] and not match.arrangement.kind(a.shape)
    }
    return partners, {a: match for a, match in matches.items() if a not in as_named}


def _with_counterparts(ours: list[Tensor], theirs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A tensor is not read unless the other side has one of its size."""
    sizes = {(t.role, t.numel) for t in ours} & {(t.role, t.numel) for t in theirs}
    return [t for t in ours if (t.role, t.numel) in sizes], [t for t in theirs if (t.role, t.numel) in sizes]


def _dtype(tensor: Tensor) -> DType:
    return tensor.dequantized().dtype


def _casts(side: Sequence[Tensor], other: Sequence[Tensor]) -> dict[Tensor, Collection[DType]]:
    """The floats that the other side may have rounded each tensor to."""
    floats: dict[int, set[DType]] = {}
    for tensor in other:
        if (dtype := _dtype(tensor)).category == "float":
            floats.setdefault(tensor.numel, set()).add(dtype)
    return {
        tensor: [each for each in floats.get(tensor.numel, ()) if each is not own and each.itemsize <= own.itemsize]
        if (own := _dtype(tensor)).category == "float"
        else []
        for tensor in side
    }


@dataclass
class _Matcher:
    summaries: Mapping[Tensor, Summary]
    partners: _Partners
    tolerance: Tolerance | None
    resources: Resources
    matches: dict[Tensor, Match] = field(default_factory=dict)

    def _unpaired(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        taken = set(self.partners.values())
        return [t for t in ours if t not in self.partners], [t for t in theirs if t not in taken]

    def keep_names(self, named: _Partners) -> None:
        taken = set(self.partners.values())
        self.partners |= {a: b for a, b in named.items() if a not in self.partners and b not in taken}

    def pair_equal(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        """In one dtype, then with ours rounded to theirs, then the other way. The plain cases guide the crowded."""
        for rounds_ours, rounds_theirs in ((False, False), (True, False), (False, True)):
            a, b = self._unpaired(ours, theirs)
            others = self._by_checksum(b, rounds_theirs)
            groups = [(own, others[key]) for key, own in self._by_checksum(a, rounds_ours).items() if key in others]
            for is_crowded in (False, True):
                chosen = [group for group in groups if (len(group[0]) + len(group[1]) > 2) == is_crowded]
                pairs = pair_by_names(chosen, self.partners)
                self._confirm([self._proposal(*pair) for pair in pairs], may_differ=False)

    def _by_checksum(self, tensors: Sequence[Tensor], rounded: bool) -> dict[Hashable, list[Tensor]]:
        groups: dict[Hashable, list[Tensor]] = {}
        for tensor in tensors:
            own = checksum_type(_dtype(tensor))
            for dtype, checksum in self.summaries[tensor].checksums.items():
                if (dtype is not own) == rounded:
                    groups.setdefault((tensor.role, tensor.numel, dtype, checksum), []).append(tensor)
        return groups

    def _proposal(self, ours: Tensor, theirs: Tensor, has_rivals: bool) -> _Proposal:
        found = guesses(ours, theirs, self.summaries[theirs])
        best = [guess.arrangement for guess in found if guess.residual <= 2 * found[0].residual]
        if found[0].residual > NEAR:  # Only a cast that wipes out the differences between values can explain it.
            best = best[:1]
        return _Proposal(ours, theirs, best[:_MOST_ATTEMPTS], has_rivals or len(best) > 1)

    def pair_changed(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        """The nearest pairs choose first."""
        pairs = neighbours(*self._unpaired(ours, theirs), self.summaries)
        candidates = [(a, b, guesses(a, b, self.summaries[b])[0]) for a, b in pairs]
        # A few dozen values give only a rough distance, so the bound is wide here and exact after the comparison.
        near = [each for each in candidates if each[2].residual <= 1.5 * NEAR]
        near.sort(key=lambda each: each[2].residual)
        rivals: dict[Tensor, list[tuple[Tensor, float]]] = {}
        for a, b, guess in near:
            rivals.setdefault(a, []).append((b, guess.residual))
            rivals.setdefault(b, []).append((a, guess.residual))
        proposals, taken = [], set[Tensor]()
        for a, b, guess in near:
            if a not in taken and b not in taken:
                taken |= {a, b}
                close = [t for t, residual in (*rivals[a], *rivals[b]) if residual <= 2 * guess.residual]
                proposals.append(_Proposal(a, b, [guess.arrangement], len(untied(close)) > 2))
        self._confirm(proposals, may_differ=True)

    def _confirm(self, proposals: Sequence[_Proposal], *, may_differ: bool) -> None:
        while proposals:
            pairs = [self._aligned(each.ours, each.theirs, each.arrangements[0]) for each in proposals]
            results = compare(pairs, self.resources, tolerance=self.tolerance)
            failed = []
            for each, result in zip(proposals, results, strict=True):
                assert result is not None
                if _is_equal(result) or (may_differ and self._is_near(each.ours, result)):
                    self.partners[each.ours] = each.theirs
                    self.matches[each.ours] = Match(each.arrangements[0], result, each.ambiguous)
                elif rest := each.arrangements[1:]:
                    failed.append(each._replace(arrangements=rest))
            proposals = failed

    def _aligned(self, ours: Tensor, theirs: Tensor, arrangement: Arrangement) -> tuple[Tensor, Tensor]:
        """Turning a tensor reads it in many small pieces, so the side that lies plainly in its file is turned."""
        ours, theirs, limit = ours.dequantized(), theirs.dequantized(), self.resources.max_memory
        if _lies_plainly(theirs) and not _lies_plainly(ours):
            return ours, rearranged(theirs, arrangement.inverse(ours.shape), limit)
        return rearranged(ours, arrangement, limit), theirs

    def _is_near(self, ours: Tensor, result: Comparison) -> bool:
        """Nearer than its own values are to each other, and nearer than so few values could be by chance."""
        assert result.distance is not None
        spread = self.summaries[ours].spread
        residual = math.sqrt(float(result.distance.gaps) / spread) if spread else math.inf
        return residual <= NEAR and residual ** (ours.numel - 1) <= _CHANCE


def _is_equal(result: Comparison) -> bool:
    return result.distance is None or not result.distance.changed or result.is_cast


def _lies_plainly(tensor: Tensor) -> bool:
    place = tensor.source and tensor.source.verbatim()
    return bool(place and not place[0].sequential)
