"""Finding tied tensors, which are one array under several names."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, islice
from operator import eq

from ckpttool.model.blob import Blob
from ckpttool.model.table import Form
from ckpttool.model.tensor import Tensor, forms_of


def tied_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The groups of two or more tensors that are the same memory."""
    groups: dict[Hashable, list[Tensor]] = {}
    for tensor in _sharing_a_start(list(tensors)):
        if (memory := tensor.memory) is not None:
            groups.setdefault(memory, []).append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def first_of_ties(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """For each that is tied, the first that is the same memory."""
    return {tensor: group[0] for group in tied_groups(tensors) for tensor in group}


def untied(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors, with each tied group counted once, under its first name."""
    listed = list(tensors)
    suspects = set(_sharing_a_start(listed))
    if not suspects:
        return listed
    seen: set[Hashable] = set()
    distinct = []
    for tensor in listed:
        if tensor in suspects:
            if (memory := tensor.memory or tensor) in seen:
                continue
            seen.add(memory)
        distinct.append(tensor)
    return distinct


def _sharing_a_start(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that may be tied. Comparing where they start is far cheaper than comparing their sources."""
    forms = forms_of(tensors)
    if _are_distinct_rows(tensors, forms):
        return []
    bases = {form: _start_of(form.table.file) for form in forms if form.table is not None}

    def starts() -> list[int]:
        return [
            bases[form] + form.table.positions[tensor.origin] if (form := tensor.form).table else _first_start(tensor)
            for tensor in tensors
        ]

    ordered = sorted(starts())
    repeated = set(compress(ordered, map(eq, ordered, islice(ordered, 1, None))))
    return list(compress(tensors, map(repeated.__contains__, starts()))) if repeated else []


def _are_distinct_rows(tensors: Sequence[Tensor], forms: set[Form]) -> bool:
    """The usual case, which is settled with a byte for each."""
    seen = {form.table: bytearray(len(form.table.positions)) for form in forms if form.table}
    if not all(form.table and not form.table.has_repeats for form in forms):
        return False
    if len({table.file for table in seen}) < len(seen):
        return False
    marks = {form: seen[form.table] for form in forms if form.table}
    for tensor in tensors:
        marks[tensor.form][tensor.origin] = True
    return sum(each.count(True) for each in seen.values()) == len(tensors)


def _first_start(tensor: Tensor) -> int:
    blob = tensor.source.first_blob() if tensor.source else None
    return 0 if blob is None else _start_of(blob)


def _start_of(blob: Blob) -> int:
    """Equal for equal blobs, and seldom for others."""
    return (hash(blob.path) >> 6) + blob.position
