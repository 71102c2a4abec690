"""Where a tensor has long stretches of zeros, found by sampling the chunks that a scan reads anyway."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool.model.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

Run = tuple[int, int]  # The first element, and the one after the last.
_BLOCK_BYTES = 512  # Every stretch of twice this length is found.
_MOST_IN_A_CHUNK = 4
_MOST_IN_A_TENSOR = 16


class ZeroRuns(NamedTuple):
    """A tensor's longest stretches of zeros, and those at its two ends."""

    tensor: Tensor
    stored: Tensor  # Its values in the order in which they lie, which is the order that `runs` counts in.
    runs: tuple[Run, ...]

    @property
    def is_whole(self) -> bool:
        return self.runs == ((0, self.stored.numel),)


def may_have_zero_runs(rows: NDArray[Any]) -> NDArray[Any]:
    """For each row of floats that are given as their bits: False if `zero_runs` would find nothing in it."""
    unsigned = rows.dtype.type((1 << (8 * rows.itemsize - 1)) - 1)
    suspects: NDArray[Any] = ~(rows[:, :: _BLOCK_BYTES // rows.itemsize] & unsigned).all(axis=1)
    suspects |= (rows[:, -1] & unsigned) == 0
    return suspects


def zero_runs(words: NDArray[Any]) -> list[Run]:
    """The longest stretches among floats that are given as their bits, and those that touch either end."""
    import numpy as np

    step, count = _BLOCK_BYTES // words.itemsize, len(words)
    unsigned = words.dtype.type((1 << (8 * words.itemsize - 1)) - 1)
    sampled = words[::step] & unsigned
    if words[-1] & unsigned and sampled.all():  # The usual case, for which one word of each block has been read.
        return []
    whole = count // step
    suspects = np.flatnonzero(sampled[:whole] == 0)
    is_empty = np.zeros(whole + 2, bool)
    is_empty[1 + suspects] = (
        np.bitwise_or.reduce(words[: whole * step].reshape(-1, step)[suspects], 1) & unsigned
    ) == 0
    blocks = np.flatnonzero(np.diff(is_empty)).reshape(-1, 2) * step
    longest = np.argsort(blocks[:, 0] - blocks[:, 1])[:_MOST_IN_A_CHUNK]
    seeds = [(0, 0), *blocks[:1].tolist(), *blocks[longest].tolist(), *blocks[-1:].tolist(), (count, count)]
    runs: list[Run] = []
    for start, stop in sorted(set(map(tuple, seeds))):
        before, after = words[max(start - step, 0) : start][::-1] & unsigned, words[stop : stop + step] & unsigned
        extend_runs(runs, [(start - _leading_zeros(before), stop + _leading_zeros(after))])
    return [run for run in runs if run[0] < run[1]]


def _leading_zeros(words: NDArray[Any]) -> int:
    return int((words != 0).argmax()) if words.any() else len(words)


def extend_runs(runs: list[Run], later: Iterable[Run]) -> None:
    """Add stretches in order, joining those that touch. The shortest in the middle make room."""
    for start, stop in later:
        if runs and start <= runs[-1][1]:
            runs[-1] = min(runs[-1][0], start), max(runs[-1][1], stop)
        else:
            runs.append((start, stop))
        if len(runs) > _MOST_IN_A_TENSOR:
            runs.remove(min(runs[1:-1], key=lambda run: run[1] - run[0]))
