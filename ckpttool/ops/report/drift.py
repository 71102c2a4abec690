"""How far each layer moved from one checkpoint of a run to the next."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low

from ckpttool.compute.compare.pairs import comparable, compare
from ckpttool.compute.compare.records import Distance
from ckpttool.compute.renaming import Renaming, rename_tensors
from ckpttool.compute.selection import Selection, select_tensors
from ckpttool.model.errors import DamagedError, UnreadableError
from ckpttool.model.phrases import plural
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry, Run
from ckpttool.model.tensor import Tensor
from ckpttool.ops.diff.wording import percent
from ckpttool.ops.opening import load_checkpoint
from ckpttool.ops.report.html.content import Grid, Heat, HeatMap, Mark, Section
from ckpttool.ops.report.layers import by_module, in_ranges, places, qualified
from ckpttool.ops.report.records import LeftOut

_MOST_CHECKPOINTS = 49
_MOST_LAYERS = 64
_MOST_OTHER_ROWS = 16
_TITLE = "How the weights moved"


@dataclass
class _Column:
    start: Entry
    end: Entry
    changes: dict[str, Distance | Mark]


@dataclass
class Drift:
    columns: list[_Column] = field(default_factory=list)
    faults: dict[Path, str] = field(default_factory=dict)  # What only reading the values could show.
    omitted: list[LeftOut] = field(default_factory=list)

    def leave_out(self, entry: Entry, reason: str) -> None:
        self.omitted.append(LeftOut("checkpoint", str(entry.path), reason))


def measure_drift(run: Run, selection: Selection, renaming: Renaming, resources: Resources) -> Drift:
    """Each checkpoint is compared with the last sound one before it, so a broken one spoils only its own column."""
    drift = Drift()
    last: tuple[Entry, dict[str, Tensor]] | None = None
    for entry in _chosen(run, drift):
        tensors = None
        try:
            tensors = _tensors(entry, selection, renaming, resources)
            changes = _changes(last[1], tensors, resources) if last else {}
        except (DamagedError, UnreadableError) as error:
            culprit = entry
            if last and tensors is not None and error.path in last[0].files:
                culprit, last = last[0], (entry, tensors)
            drift.leave_out(culprit, error.cause)
            if isinstance(error, DamagedError):
                drift.faults[culprit.path] = error.detail
            continue
        distances = [each for each in changes.values() if isinstance(each, Distance)]
        if last:
            drift.columns.append(_Column(last[0], entry, changes))
        if count := sum(each.new_nan + each.new_inf for each in distances):
            drift.faults[entry.path] = f"it has {plural(count, 'new NaN or Inf value')}"
        else:
            last = entry, tensors
    return drift


def _chosen(run: Run, drift: Drift) -> list[Entry]:
    """The whole checkpoints of the longest series, evenly thinned if they are many."""
    main = max(run.series().values(), key=lambda line: sum(entry.has_weights for entry in line), default=[])
    whole = [entry for entry in main if entry.status == "complete" and entry.has_weights]
    count = min(len(whole), _MOST_CHECKPOINTS)
    chosen = [whole[round(index * (len(whole) - 1) / max(count - 1, 1))] for index in range(count)]
    kept = {entry.path for entry in chosen}
    for entry in run.entries:
        if entry.is_own and entry.path not in kept:
            if entry.status != "complete":
                drift.leave_out(entry, entry.error.cause if entry.error else "incomplete")
            elif entry.series != main[0].series:
                drift.leave_out(entry, "other_series")
            else:
                drift.leave_out(entry, "limit" if entry.has_weights else "no_tensors")
    return chosen


def _tensors(entry: Entry, selection: Selection, renaming: Renaming, resources: Resources) -> dict[str, Tensor]:
    """Without counters, which would swamp the weights."""
    checkpoint = load_checkpoint(entry.path, resources)
    selected = select_tensors(checkpoint, selection)
    checkpoint.require_whole(selected.roles)
    selected.require_matches(checkpoint)
    tensors = rename_tensors(selected.tensors, renaming, checkpoint.path)
    counters = {t for t in tensors if t.dtype.category in ("int", "bool") and t.numel == 1}
    return {qualified(tensor.role, tensor.name): tensor for tensor in tensors if tensor not in counters}


def _changes(a: dict[str, Tensor], b: dict[str, Tensor], resources: Resources) -> dict[str, Distance | Mark]:
    changes: dict[str, Distance | Mark] = dict.fromkeys({**a, **b}, "structure")
    alike = [name for name in a if name in b and a[name].shape == b[name].shape]
    changes.update(dict.fromkeys(alike, "unchecked"))
    names = [name for name in alike if comparable(a[name], b[name])]
    for name, result in zip(names, compare([(a[name], b[name]) for name in names], resources), strict=True):
        if result is not None:
            distance = result.distance
            is_measured = a[name].layout == "quantized" or a[name].dtype.category not in ("int", "bool", "bits")
            changes[name] = "same" if not (distance and distance.changed) else distance if is_measured else "differs"
    return changes


def drift_section(drift: Drift) -> Section:
    left = len(drift.omitted)
    rest = f" {left:,} checkpoint{' is' if left == 1 else 's are'} left out; the table says why." if left else ""
    rows = _rows(name for column in drift.columns for name in column.changes)
    if not rows:
        return Section(
            _TITLE, f"Nothing to compare: this needs two complete checkpoints with weights in one series.{rest}"
        )
    axis, labels = _headings(drift.columns)
    lines = {label: [_heat(label, names, column) for column in drift.columns] for label, names in rows.items()}
    caption = (
        "Relative L2 distance of each layer's changed tensors from the last sound checkpoint before, starting from "
        f"{drift.columns[0].start.name}.{rest}"
    )
    return Section(_TITLE, caption, HeatMap([Grid(axis, labels, lines)]))


def _headings(columns: Sequence[_Column]) -> tuple[str, list[str]]:
    """An unusually long interval is labelled with its start too, so that it is not taken for a jump."""
    for axis in ("step", "epoch", "number"):
        spans = [(getattr(column.start, axis), getattr(column.end, axis)) for column in columns]
        if all(None not in span and span[0] < span[1] for span in spans):
            usual = median_low(end - start for start, end in spans)
            return axis, [f"{start:,.12g}-" * (end - start > 1.1 * usual) + f"{end:,.12g}" for start, end in spans]
    return "checkpoint", [column.end.name for column in columns]


def _rows(names: Iterable[str]) -> dict[str, list[str]]:
    """The names in each row: the layers of each stack in order, then the rest by module."""
    stacks: dict[tuple[bool, str], dict[str, list[str]]] = {}
    for name, (stack, layer, module) in places(names).items():
        part = layer or module.removesuffix(".weight").removesuffix(".bias")
        stacks.setdefault((not layer, stack), {}).setdefault(part, []).append(name)
    rows: dict[str, list[str]] = {}
    for (outside, stack), parts in sorted(stacks.items(), key=lambda item: item[0][0]):
        labels = by_module(parts, _MOST_OTHER_ROWS) if outside else in_ranges(parts, _MOST_LAYERS)
        for part, label in labels.items():
            rows.setdefault(stack + label, []).extend(parts[part])
    return rows


def _heat(label: str, names: Sequence[str], column: _Column) -> Heat | None:
    changes = [column.changes[name] for name in names if name in column.changes]
    if not changes:
        return None
    total = Distance()
    for change in changes:
        if isinstance(change, Distance):
            total.add(change)
    share = total.statistics()[1]
    text = f"{label}, from {column.start.name} to {column.end.name}"
    if total.nan_changes or total.inf_changes:
        return Heat("nonfinite", f"{text}: {total.nan_changes + total.inf_changes:,} changed to or from NaN or Inf")
    gaps: tuple[Mark, ...] = ("structure", "unchecked")
    if mark := next((each for each in gaps if each in changes), None):
        return Heat(mark, text)
    if 0 < share < math.inf:
        return Heat("moved", f"{text}: {percent(share)}", share)
    return Heat("from_zero" if share else "differs" if total.changed or "differs" in changes else "same", text)
