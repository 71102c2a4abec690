"""How often each bit pattern occurs. A type of 8 or 16 bits has few, and their counts can stand for its values."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ckpttool.compute.spans import Span
from ckpttool.sources.decoded import buffer

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_PAIRS = 1 << 16


class Tally(NamedTuple):
    patterns: Array  # Those that occur, as unsigned words in rising order.
    counts: Array

    @classmethod
    def of_counts(cls, counts: Array) -> Tally:
        """From a count for every pattern."""
        patterns = counts.nonzero()[0]
        return cls(patterns.astype("<u2" if len(counts) == _PAIRS else "u1"), counts[patterns])

    def joined(self, other: Tally) -> Tally:
        import numpy as np

        counts = np.zeros(1 << 8 * self.patterns.itemsize, np.int64)
        counts[self.patterns] = self.counts
        counts[other.patterns] += other.counts
        return self.of_counts(counts)


def tally_of(span: Span) -> Tally:
    """Bytes are counted in pairs, which takes half the steps."""
    import numpy as np

    counts, odd = np.zeros(_PAIRS, np.int64), []
    for _, (chunk,) in span.chunks(1 << 19):
        indices = buffer("tally indices", (len(chunk) // 2,), "<i8")
        indices[:] = np.frombuffer(chunk, "<u2", len(indices))
        counts += np.bincount(indices, minlength=_PAIRS)
        odd += chunk[2 * len(indices) :].tolist()
    if span.row.width == 1:
        pairs = counts.reshape(256, 256)
        counts = pairs.sum(axis=0) + pairs.sum(axis=1)
        np.add.at(counts, odd, 1)
    return Tally.of_counts(counts)
