"""The layer-by-module heat map of a diff."""

from __future__ import annotations

from collections.abc import Sequence

from ckpttool.ops.diff import TensorDiff
from ckpttool.ops.diff.ranking import mark_of, severity
from ckpttool.ops.diff.wording import percent
from ckpttool.ops.report.html.content import Grid, Heat, HeatMap
from ckpttool.ops.report.layers import by_module, in_ranges, places, qualified

_MOST_LAYERS = 64
_MOST_MODULES = 40


def change_map(entries: Sequence[TensorDiff]) -> tuple[HeatMap, dict[TensorDiff, int]]:
    """The map, and the number of the cell that each tensor is counted in."""
    place_of = places(qualified(entry.role, entry.name) for entry in entries)
    stacks: dict[tuple[bool, str], list[tuple[str, str, TensorDiff]]] = {}
    for entry in entries:
        stack, layer, module = place_of[qualified(entry.role, entry.name)]
        stacks.setdefault((not layer, stack), []).append((layer, module, entry))
    grids: list[Grid] = []
    groups: dict[TensorDiff, int] = {}
    for (outside, stack), members in sorted(stacks.items(), key=lambda item: item[0][0]):
        columns = in_ranges((layer for layer, _, _ in members), _MOST_LAYERS)
        rows = by_module((module for _, module, _ in members), _MOST_MODULES)
        cells: dict[tuple[str, str], list[TensorDiff]] = {}
        for layer, module, entry in members:
            cells.setdefault((rows[module], columns[layer]), []).append(entry)
        heats = {}
        for key, together in cells.items():
            heats[key] = _heat(together, len(groups))
            groups |= dict.fromkeys(together, len(groups))
        labels = list(dict.fromkeys(columns.values()))
        title = f"{stack}N" if not outside else "outside the layers" if len(stacks) > 1 else "tensor"
        lines = {row: [heats.get((row, label)) for label in labels] for row in dict.fromkeys(rows.values())}
        grids.append(Grid(title, labels, lines))
    return HeatMap(grids), groups


def _heat(entries: Sequence[TensorDiff], group: int) -> Heat:
    """A cell shows its most changed tensor, so that one tensor's jump is not averaged away."""
    worst = min(entries, key=severity)
    mark, share = mark_of(worst), worst.rel_l2 or 0.0
    text = f"{worst.name}: {percent(share) if mark == 'moved' else worst.status}"
    text += f" (the most changed of {len(entries):,})" if len(entries) > 1 else ""
    return Heat(mark, text, share, group, worst.status if mark == "structure" else "")
