"""Telling the zeros that a failed copy leaves from those that a model has by design.

Padding, pruning and masks follow a tensor's rows and columns. A hole follows the bytes of the file: it tears a row in
two, or runs on from one matrix into the next.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpttool.compute.scan import Scan
from ckpttool.compute.zero_runs import ZeroRuns
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import word_size
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied

_SHORTEST_HOLE_BYTES = 512
_PAGE_BYTES = 4096
_SHORTEST_ROW = 8
_NEAR, _FAR = 32, 1024  # How many values beside a stretch are looked at.
_BEYOND_CHANCE = 16  # So many zeros in a row do not happen by chance among values that are mostly not zero.
# Tables with a row for each token or position, whose unused rows are often zero.
_TABLE = re.compile(r"emb|head|wte|wpe|vocab|output(_layer)?\.weight|shared|table", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")
_SEPARATOR = re.compile(r"[./]")


class Stretch(NamedTuple):
    """Zeros in one tensor, counted in the order in which its values are stored."""

    tensor: Tensor
    stored: Tensor
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def row(self) -> int:
        """The values in a row. A convolution's small last dimensions count as one."""
        row = 1
        for size in self.stored.shape[:0:-1]:
            row *= size if row < _SHORTEST_ROW else 1
        return row

    @property
    def is_partial(self) -> bool:
        return self.length < self.stored.numel

    @property
    def spans_rows(self) -> bool:
        return len(self.stored.shape) > 1 and self.length >= 2 * self.row


class ZeroedBlock(NamedTuple):
    prefix: str  # Empty for the whole model.
    matrices: tuple[Tensor, ...]


def holes_in(found: Scan) -> list[Stretch]:
    """Each tensor's share of the stretches that no model has by design."""
    return [stretch for chain in _chains(found.zero_runs) if _is_hole(chain) for stretch in chain]


def zeroed_rows(found: Scan) -> list[Stretch]:
    """Long stretches in the weights that may be by design, as padding or pruning, and may be holes."""
    stretches = (Stretch(each.tensor, each.stored, *run) for each in found.zero_runs for run in each.runs)
    return [
        each
        for each in stretches
        if each.tensor.role in ("model", "ema")
        and each.is_partial
        and each.length >= 2 * each.row
        and each.length * each.stored.dtype.itemsize >= _PAGE_BYTES
    ]


def _place(tensor: Tensor) -> tuple[Blob, int] | None:
    """The file or record that holds a tensor's bytes as they are, and where in it they start."""
    place = tensor.source.verbatim() if tensor.source else None
    if place is None:
        return None
    record, offset = place[0].enclosing()
    return record, offset + place[1]


def _chains(listed: Sequence[ZeroRuns]) -> Iterator[list[Stretch]]:
    """The stretches, with those together that follow each other in the file without a gap."""
    starting: dict[tuple[Blob, int], tuple[int, Stretch]] = {}
    for each in listed:
        place, size = _place(each.stored), each.stored.dtype.itemsize
        for start, stop in each.runs:
            stretch = Stretch(each.tensor, each.stored, start, stop)
            if place is None:
                yield [stretch]
            else:
                starting[place[0], place[1] + start * size] = place[1] + stop * size, stretch
    for record, position in sorted(starting, key=lambda key: key[1]):
        chain, end = [], position
        while (record, end) in starting:
            end, stretch = starting.pop((record, end))
            chain.append(stretch)
        if chain:
            yield chain


def _is_hole(chain: Sequence[Stretch]) -> bool:
    if sum(each.length * each.stored.dtype.itemsize for each in chain) < _SHORTEST_HOLE_BYTES:
        return False
    # Tables of sines have stretches shorter than two rows, with ends anywhere.
    if any(_is_torn(each) for each in chain if len(each.stored.shape) > 1 and (each.spans_rows or _is_pages(each))):
        return True
    # What is left is a stretch that starts or ends in one weight, and goes through rows of another.
    weights = [each for each in chain if each.spans_rows and each.tensor.role in ("model", "ema")]
    ends = (each for each in (chain[0], chain[-1]) if each.is_partial and not _TABLE.search(each.tensor.name))
    return any(any(each is not end for each in weights) and (end.spans_rows or _is_torn(end)) for end in ends)


def _is_pages(stretch: Stretch) -> bool:
    """Whether it is whole pages of its file, as what a file system loses is."""
    place, size = _place(stretch.stored), stretch.stored.dtype.itemsize
    return place is not None and not any((place[1] + at * size) % _PAGE_BYTES for at in (stretch.start, stretch.stop))


def _is_torn(stretch: Stretch) -> bool:
    if len(stretch.stored.shape) > 1:
        return _tears_a_row(stretch, at_start=True) or _tears_a_row(stretch, at_start=False)
    first = stretch.start - _NEAR if stretch.start else stretch.stop
    return stretch.length > 1 and _share_of_zeros(stretch.stored, first, first + _NEAR) == 0


def _tears_a_row(stretch: Stretch, *, at_start: bool) -> bool:
    """Whether one end lies inside a row, among values that are not zero, in columns that are not zero elsewhere."""
    values, start, stop, row = stretch.stored, stretch.start, stretch.stop, stretch.row
    count = min(-start % row if at_start else stop % row, stretch.length, _FAR)
    if not count:
        return False
    first = start if at_start else stop - count
    reach = _NEAR if count >= _BEYOND_CHANCE else _FAR
    beside = _share_of_zeros(values, start - reach, start) if at_start else _share_of_zeros(values, stop, stop + reach)
    above, below = first + (start - count - first) // row * row, first - (first - stop) // row * row
    columns = [_share_of_zeros(values, at, at + count) for at in (above, below) if 0 <= at <= values.numel - count]
    return bool(columns) and max(columns) <= 1 / 4 and beside <= (1 / 4 if count >= _BEYOND_CHANCE else 0)


def _share_of_zeros(tensor: Tensor, start: int, stop: int) -> float:
    import numpy as np

    words = np.frombuffer(tensor.read(max(start, 0), min(stop, tensor.numel)), f"<u{word_size(tensor.dtype)}")
    return 1 - int(np.count_nonzero(words << 1)) / len(words) if len(words) else 1


def zeroed_blocks(checkpoint: Checkpoint, found: Scan) -> list[ZeroedBlock]:
    """The outermost modules whose several matrices are all zero, though a sibling's are not.

    A layer that starts at zero has one such matrix. With two in a row, no gradient would ever reach either.
    """
    if len(found.zeroed) < 2:
        return []
    held, lost = _matrices_under(checkpoint.logical_tensors), _matrices_under(found.zeroed)
    empty = [prefix for prefix, matrices in lost.items() if 1 < len(matrices) == len(held.get(prefix, ()))]
    if "" in empty and any(map(_NUMBER.search, empty)):
        return [ZeroedBlock("", tuple(lost[""]))]
    alive = {_NUMBER.sub("#", prefix) for prefix in held if len(lost.get(prefix, ())) < len(held[prefix])}
    dead = {prefix for prefix in empty if _NUMBER.sub("#", prefix) in alive}
    outermost = (prefix for prefix in empty if prefix in dead and dead.isdisjoint(_prefixes(prefix)))
    return [ZeroedBlock(prefix, tuple(lost[prefix])) for prefix in outermost]


def _matrices_under(tensors: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """The model's float matrices under each of its modules."""
    matrices: dict[str, list[Tensor]] = {}
    for tensor in untied(t for t in tensors if t.role == "model" and t.dtype.category == "float" and t.shape[1:]):
        for prefix in _prefixes(tensor.name):
            matrices.setdefault(prefix, []).append(tensor)
    return matrices


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: match.start()] for match in _SEPARATOR.finditer(name))]
