"""The page on two checkpoints."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ckpttool.model.resources import Resources
from ckpttool.ops.diff import Diff, FieldDiff, TensorDiff
from ckpttool.ops.diff.ranking import by_prominence, mark_of
from ckpttool.ops.diff.wording import percent
from ckpttool.ops.report.change_map import change_map
from ckpttool.ops.report.histograms import histogram_of
from ckpttool.ops.report.html.content import Chapter, Histogram, Histograms, Number, Section, Table, TableRow, Tone
from ckpttool.ops.report.layers import qualified

_HISTOGRAMS = 6
_MOST_ROWS = 25_000  # A browser is slow with more.
_TONES: dict[str, Tone] = {"nonfinite": "bad", "structure": "warn", "unchecked": "warn"}


def diff_chapter(diff: Diff, resources: Resources) -> Chapter:
    ranked = by_prominence(diff.tensors)
    sections = []
    groups: dict[TensorDiff, int] = {}
    if any(mark_of(entry) != "same" for entry in ranked):
        heat_map, groups = change_map(diff.tensors)
        caption = (
            "Relative L2 distance, |B - A| / |A|, of the most changed tensor in each cell. Click a cell to list it."
        )
        sections.append(Section("Where it changed", caption, heat_map))
    if figures := list(islice(_histograms(ranked, resources), _HISTOGRAMS)):
        sections.append(Section("Largest changes", "Elements by value, counted on a log scale.", Histograms(figures)))
    sections.append(_fields(diff.fields))
    caption = "Click a heading to sort."
    if len(ranked) > _MOST_ROWS:
        caption += f" These are the {_MOST_ROWS:,} most changed of {len(ranked):,}; `ckpttool diff --all` lists all."
    sections.append(Section("Tensors", caption, _tensors(ranked[:_MOST_ROWS], groups)))
    tone: Tone = "good" if diff.ok else "warn" if diff.verdict == "equivalent" else "bad"
    subject = " \u2192 ".join(side.path.absolute().name for side in (diff.a, diff.b))
    return Chapter(subject, diff.verdict, tone, diff.summary, list(_facts(diff)), sections)


def _facts(diff: Diff) -> Iterator[tuple[str, str]]:
    for label, side, compared, total in zip("AB", (diff.a, diff.b), diff.compared, diff.elements, strict=True):
        share = f", {percent(compared / total)} compared" if total else ""
        yield label, f"{side.path} ({side.format}; {total:,} elements{share})"
    counts = Counter(entry.status for entry in diff.tensors)
    yield "tensors", ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    yield from (("note", note) for note in diff.notes)


def _histograms(ranked: Sequence[TensorDiff], resources: Resources) -> Iterator[Histogram]:
    seen = set()
    for entry in ranked:
        a, b = entry.a, entry.b
        if a and b and a.shape == b.shape and entry.changed and (a.memory, b.memory) not in seen:
            seen.add((a.memory, b.memory))
            if histogram := histogram_of(entry, resources):
                yield histogram


def _fields(fields: Sequence[FieldDiff]) -> Section:
    title = "Config, step and metrics"
    if not fields:
        return Section(title, "No differences.")

    def text(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=str)

    rows = []
    for field in sorted(fields, key=lambda each: each.status != "changed"):
        a, b = None if field.status == "added" else text(field.a), None if field.status == "removed" else text(field.b)
        rows.append(TableRow((field.section, field.key or "(all of it)", field.status, a, b), field.status))
    return Section(title, "", Table(("section", "key", "status", "A", "B"), rows))


def _tensors(entries: Sequence[TensorDiff], groups: Mapping[TensorDiff, int]) -> Table:
    header = ("tensor", "status", "rel L2", "max abs", "cosine", "changed", "dtype", "shape")
    rows = []
    for entry in entries:
        name, sides = qualified(entry.role, entry.name), [side for side in (entry.a, entry.b) if side]
        alarms = [f"{count:,} new {kind}" for count, kind in ((entry.new_nan, "NaN"), (entry.new_inf, "Inf")) if count]
        share = entry.changed / entry.compared if entry.changed is not None and entry.compared else None
        cells = (
            name if entry.name_b in (None, entry.name) else f"{name} \u2192 {entry.name_b}",
            ", ".join((entry.status, *alarms)),
            None if entry.rel_l2 is None else Number(percent(entry.rel_l2), entry.rel_l2),
            None if entry.max_abs is None else Number(f"{entry.max_abs:.3g}", entry.max_abs),
            None if entry.cosine is None else Number(f"{entry.cosine:.4f}", entry.cosine),
            None if share is None else Number(percent(share), share),
            " \u2192 ".join(dict.fromkeys(side.stored_as for side in sides)),
            " \u2192 ".join(dict.fromkeys(str(list(side.shape)) for side in sides)),
        )
        rows.append(TableRow(cells, entry.status, _TONES.get(mark_of(entry), "plain"), groups.get(entry)))
    return Table(header, rows)
