"""A diff on one screen, or as Markdown. Both are drawn from the same lines and tables."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ckpttool.model.folding import fold
from ckpttool.model.lazy import Mapped
from ckpttool.ops.diff import Diff, FieldDiff, TensorDiff
from ckpttool.ops.diff.ranking import by_prominence, mark_of, prominence, severity
from ckpttool.ops.diff.wording import percent
from ckpttool.render import markdown, units
from ckpttool.render.screen import Screen, Style, Styled, Table

DEFAULT_TOP = 8
_MOST_OTHER_ROWS = 6
_MOST_FIELDS = 4
_LABEL_WIDTH = 10
_BAR_WIDTH = 10
_LONGEST_VALUE = 32
_EVERYTHING = 10**9
_STYLES: dict[str, Style] = {"added": "good", "removed": "bad", "reshaped": "warn", "unchecked": "warn"}
_Group = tuple[TensorDiff, str, list[TensorDiff]]  # The most changed of a row, its label, and all in it.


class _Part(NamedTuple):
    table: Table
    hidden: int  # Tensors in the rows that were left out.


def show_diff(screen: Screen, diff: Diff, top: int | None = None, everything: bool = False) -> None:
    style: Style = "good" if diff.ok else "warn" if diff.verdict == "equivalent" else "bad"
    screen.labelled(Styled(f"{diff.verdict}:", style), Styled(diff.summary, "bold"))
    for label, text in _header(diff):
        screen.labelled(Styled(label, "dim"), text, _LABEL_WIDTH)
    tables = _tables(diff, top, everything, "█" if screen.unicode else "#")
    for table, _ in tables:
        screen.line()
        screen.table(table._replace(split="", spare=()) if everything else table)
    footer = list(_footer(diff, tables, everything))
    if footer and tables:
        screen.line()
    for label, text in footer:
        screen.labelled(Styled(label, "dim"), text, _LABEL_WIDTH)


def diff_markdown(diff: Diff, top: int | None = None, everything: bool = False) -> str:
    def bullets(lines: Iterator[tuple[str, str]]) -> str:
        return "\n".join(f"- **{label}:** {markdown.escape(text)}" for label, text in lines)

    tables = _tables(diff, top, everything, "█")
    blocks = [f"### ckpttool diff: {diff.verdict}", markdown.escape(diff.summary), bullets(_header(diff))]
    blocks += [markdown.table(table.header or (), table.rows, table.right) for table, _ in tables]
    blocks.append(bullets(_footer(diff, tables, everything)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _header(diff: Diff) -> Iterator[tuple[str, str]]:
    noun = "parameters" if all(entry.role in ("model", "ema") for entry in diff.tensors) else "elements"
    yield "A", f"{diff.a.path} ({diff.a.format})"
    yield "B", f"{diff.b.path} ({diff.b.format})"
    shares = [
        percent(part / total) if total else "none" for part, total in zip(diff.compared, diff.elements, strict=True)
    ]
    totals = [units.count(total) for total in diff.elements]
    if shares[0] == shares[1] and totals[0] == totals[1]:
        yield "compared", f"{shares[0]} of {totals[0]} {noun}"
    else:
        yield "compared", f"{shares[0]} of A's {totals[0]} {noun}, {shares[1]} of B's {totals[1]}"
    if diff.tensors:
        counts = Counter(entry.status for entry in diff.tensors)
        yield "tensors", ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def _footer(diff: Diff, tables: Sequence[_Part], everything: bool) -> Iterator[tuple[str, str]]:
    for section in ("progress", "metrics", "config", "state"):
        # What both sides have, with another value, says more than what one side lacks.
        fields = sorted((f for f in diff.fields if f.section == section), key=lambda f: f.status != "changed")
        if everything:
            yield from ((section, _field(field, _EVERYTHING)) for field in fields)
        elif fields:
            shown = [_field(field, _LONGEST_VALUE) for field in fields[:_MOST_FIELDS]]
            rest = len(fields) - len(shown)
            yield section, "; ".join(shown) + (f"; and {rest:,} more" if rest else "")
    if diff.mapping:
        yield "mapping", f"saved to {diff.mapping}, for `convert --mapping`"
    yield from (("note", note) for note in diff.notes)
    if diff.needs and not diff.ok:
        yield "hint", f"--allow {','.join(diff.needs)} accepts this"
    if hidden := sum(part.hidden for part in tables):
        yield (
            "hint",
            f"--all lists every tensor; {hidden:,} that {'differs is' if hidden == 1 else 'differ are'} not shown",
        )


def _field(field: FieldDiff, longest: int) -> str:
    if not field.key:
        return f"only {'B' if field.status == 'added' else 'A'} has one"
    key, (a, b) = field.key, units.abridged(_value(field.a), _value(field.b), longest)
    if field.status != "changed":
        return f"{key} {a} only in A" if field.status == "removed" else f"{key} {b} only in B"
    if a == b and isinstance(field.a, float):  # They part after the digits shown.
        a, b = repr(field.a), repr(field.b)
    return f"{key} {a} -> {b}"


def _value(value: Any) -> str:
    return units.number(value, 6) if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)


def _tables(diff: Diff, top: int | None, everything: bool, block: str) -> list[_Part]:
    def is_measured(entry: TensorDiff) -> bool:
        return entry.status in ("changed", "close") and entry.measured is not None

    def is_explained(entry: TensorDiff) -> bool:
        """The summary says all that there is to say of it."""
        plain = entry.status in ("same", "renamed")
        if entry.matched_by == "value":
            return False
        return plain or (entry.status == "cast" and (diff.verdict == "equivalent" or entry.matched_by == "convention"))

    roles = any(entry.role != "model" for entry in diff.tensors)
    changes = [entry for entry in diff.tensors if is_measured(entry)]
    others = [e for e in diff.tensors if not is_measured(e) and (everything or not is_explained(e))]
    most = top if top is not None else _EVERYTHING if everything else DEFAULT_TOP
    tables = [_changes(changes, most, everything, roles, block), _others(others, everything, roles)]
    return [part for part in tables if part.table.rows]


def _label(entry: TensorDiff, roles: bool) -> str:
    return f"{entry.role}: {entry.name}" if roles else entry.name or '""'


def _changes(entries: Sequence[TensorDiff], most: int, unfolded: bool, roles: bool, block: str) -> _Part:
    """A folded row shows its most changed layer, so that one layer's jump is not averaged away."""
    groups: Sequence[_Group]
    if unfolded:
        groups = Mapped(lambda entry: (entry, _label(entry, roles), [entry]), by_prominence(entries)[:most])
    else:
        folded = fold(entries, lambda entry: _label(entry, roles), mark_of)
        groups = [(min(members, key=severity), name, members) for name, members in folded]
        groups = sorted(groups, key=lambda group: prominence(group[0]))[:most]
    longest = max((worst.rel_l2 or 0 for worst, _, _ in groups if mark_of(worst) == "moved"), default=0)
    which = "worst" if any(len(members) > 1 for _, _, members in groups) else ""
    header = ["largest changes", which, "rel L2", "", "max abs", "cosine", "changed", ""]
    rows = Mapped(partial(_change_row, longest, block), groups)
    table = Table(header, rows, (1, 2, 4, 5, 6), remark=True, split="./", spare=(6, 5, 4))
    return _Part(table, len(entries) - sum(len(members) for _, _, members in groups))


def _change_row(longest: float, block: str, group: _Group) -> tuple[str, ...]:
    worst, name, members = group
    changed, max_abs, rel_l2, cosine = worst.figures[:4]
    share = 0 if not rel_l2 else min(rel_l2 / longest, 1) if longest and math.isfinite(rel_l2) else 1
    bar = block * max(round(share * _BAR_WIDTH), int(share > 0))
    return (
        name,
        Styled(_which(worst, name), "dim") if len(members) > 1 else "",
        "-" if rel_l2 is None else percent(rel_l2),
        Styled(bar, "bad" if mark_of(worst) == "nonfinite" else "accent"),
        units.number(max_abs, 3),
        "-" if cosine is None else f"{cosine:.4f}",
        percent((changed or 0) / max(worst.compared, 1)),
        Styled(*_remark(worst, members)),
    )


def _which(worst: TensorDiff, folded: str) -> str:
    """The numbers that tell one member of a folded row from the rest."""
    ours, theirs = re.findall(r"\d+", worst.name), re.findall(r"\{\d+(?:(?:\.\.|,)\d+)+\}|\d+", folded)
    return ",".join(number for number, label in zip(ours, theirs, strict=False) if number != label)


def _remark(worst: TensorDiff, members: Sequence[TensorDiff]) -> tuple[str, Style]:
    counts = (sum(e.new_nan for e in members), "NaN"), (sum(e.new_inf for e in members), "Inf")
    if alarms := [f"{count:,} new {kind}" for count, kind in counts if count]:
        return ", ".join(alarms), "bad"
    remarks = ["close"] if worst.status == "close" else []
    if worst.matched_by == "value":
        remarks += [f"-> {worst.name_b}", *filter(None, [worst.rearranged])]
    if worst.a and worst.b and worst.a.stored_as != worst.b.stored_as:
        remarks.append(f"{worst.a.stored_as} -> {worst.b.stored_as}")
    return ", ".join(remarks), "dim"


def _others(entries: Sequence[TensorDiff], everything: bool, roles: bool) -> _Part:
    if everything:
        order = {status: place for place, status in enumerate(dict.fromkeys(entry.status for entry in entries))}
        listed = sorted(entries, key=lambda entry: order[entry.status])
        groups: Sequence[tuple[str, list[TensorDiff]]] = Mapped(lambda e: (_label(e, roles), [e]), listed)
    else:
        groups = _a_few_of_each(fold(entries, lambda e: _label(e, roles), lambda e: (e.status, _detail(e, None))))
    table = Table(["status", "tensor", ""], Mapped(_other_row, groups), name=1, split="./", remark=True)
    return _Part(table, len(entries) - sum(len(members) for _, members in groups))


def _a_few_of_each(groups: Sequence[tuple[str, list[TensorDiff]]]) -> list[tuple[str, list[TensorDiff]]]:
    """Each kind of difference gets a row before any gets a second."""
    by_status: dict[str, list[tuple[str, list[TensorDiff]]]] = {}
    for group in groups:
        by_status.setdefault(group[1][0].status, []).append(group)
    kinds = list(by_status.values())
    turns = sorted((turn, order) for order, kind in enumerate(kinds) for turn in range(len(kind)))
    return [kinds[order][turn] for order, turn in sorted(each[::-1] for each in turns[:_MOST_OTHER_ROWS])]


def _other_row(group: tuple[str, list[TensorDiff]]) -> list[str]:
    name, members = group
    status, detail = members[0].status, _detail(members[0], " and so on" * (len(members) > 1))
    return [Styled(status, _STYLES.get(status, "plain")), name, Styled(detail, "dim")]


def _detail(entry: TensorDiff, after_name: str | None) -> str:
    """With None, the partner's name is left out, so that rows can be folded."""
    a, b = entry.a, entry.b
    if a is None or b is None:
        return " ".join(f"{tensor.stored_as} {units.shape(tensor.shape)}" for tensor in (a, b) if tensor)
    details = []
    if after_name is not None and entry.matched_by != "name":
        twin = b.name if a.name == entry.name else a.name
        details.append(f"tied to {twin}" if entry.matched_by == "tie" else f"-> {b.name}{after_name}")
    if a.stored_as != b.stored_as:
        details.append(f"{a.stored_as} -> {b.stored_as}")
    if entry.arrangement:
        details.append(entry.arrangement.describe(a.shape))
    elif a.shape != b.shape:
        details.append(f"{units.shape(a.shape)} -> {units.shape(b.shape)}")
        if entry.compared:
            moved = "differ" if not entry.rel_l2 else f"changed by {percent(entry.rel_l2)}"
            details.append(
                f"the first {min(a.shape[0], b.shape[0]):,} rows {moved if entry.changed else 'are the same'}"
            )
    details += [f"{tensor.layout} in {label}" for label, tensor in (("A", a), ("B", b)) if not tensor.has_data]
    return ", ".join(details)
