"""Disk usage on one screen."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from ckpttool.model.phrases import plural, some
from ckpttool.ops.du.records import SHARES, BrokenSave, DiskUsage, Duplicates, RunUsage, Saving
from ckpttool.render import units
from ckpttool.render.screen import Screen, Styled, Table

_MOST_RUNS, _MOST_DUPLICATES, _BAR_WIDTH = 12, 5, 20
_GLYPHS = {True: "█▒▓·", False: "#=+."}  # In the order of SHARES. They differ without colour too.
_LABELS = ("weights", "optimizer", "EMA", "other")


def show_usage(screen: Screen, usage: DiskUsage, everything: bool = False) -> None:
    count = sum(run.checkpoints for run in usage.runs)
    held = f"{plural(len(usage.runs), 'run')}, {plural(count, 'checkpoint')}" if count else "no checkpoints"
    screen.title(some(usage.paths), f"{units.size(usage.bytes)} in {plural(usage.files, 'file')}: {held}")
    if usage.runs:
        _show_runs(screen, usage, len(usage.runs) if everything else _MOST_RUNS)
        _show_broken(screen, usage.broken)
        _show_savings(screen, usage.policies, usage.bytes)
    if usage.duplicates is not None:
        _show_duplicates(screen, usage.duplicates, len(usage.duplicates) if everything else _MOST_DUPLICATES)


def _show_runs(screen: Screen, usage: DiskUsage, most: int) -> None:
    glyphs, totals = _GLYPHS[screen.unicode], _summed(usage.runs)
    legend = zip(glyphs, _LABELS, SHARES, strict=True)
    screen.line("  ".join(f"{glyph} {label} {units.size(totals[share])}" for glyph, label, share in legend))
    screen.line()
    largest, now = usage.runs[0].bytes, time.time()
    rows = [
        [str(run.path), units.size(run.bytes), _bar(run.bytes_by_role, largest, glyphs), f"{run.checkpoints:,}", age]
        for run in usage.runs[:most]
        for age in [units.age(now - run.modified) if run.modified else ""]
    ]
    if rest := usage.runs[most:]:
        label = Styled(f"{len(rest):,} more (--all)", "dim")
        rows.append([label, units.size(_summed(rest).total()), "", f"{sum(run.checkpoints for run in rest):,}", ""])
    if usage.bytes_outside_runs:
        rows.append([Styled("in no run", "dim"), units.size(usage.bytes_outside_runs), "", "", ""])
    screen.table(Table(["run", "size", "", "saves", "age"], rows, right=(1, 3, 4), split="/"))


def _summed(runs: Sequence[RunUsage]) -> Counter[str]:
    return sum((Counter(run.bytes_by_role) for run in runs), Counter())


def _bar(shares: Mapping[str, int], largest: int, glyphs: str) -> str:
    """Its length is the run's size beside the largest. Rounding the edges, not the parts, keeps that so."""
    edges = [round(_BAR_WIDTH * each / (largest or 1)) for each in accumulate((shares[s] for s in SHARES), initial=0)]
    bar = "".join(glyph * (end - start) for glyph, (start, end) in zip(glyphs, pairwise(edges), strict=True))
    return bar or glyphs[SHARES.index(max(SHARES, key=shares.__getitem__))]


def _show_broken(screen: Screen, broken: Sequence[BrokenSave]) -> None:
    for status, label in (("incomplete", "unfinished:"), ("damaged", "damaged:")):
        if saves := sorted((each for each in broken if each.status == status), key=lambda each: -each.bytes):
            amount = f"{units.size(sum(each.bytes for each in saves))} in {plural(len(saves), 'save')}"
            screen.labelled(Styled(label, "bad"), f"{amount}: {some([each.path for each in saves], 1)}")


def _show_savings(screen: Screen, savings: Sequence[Saving], total: int) -> None:
    screen.line()
    if not savings:
        screen.line("None of the usual policies would free anything.")
        return
    screen.line(Styled("Could be freed", "bold"), " (each shows its plan, and asks first)")
    rows = []
    for saving in savings:
        first, *others = saving.commands
        rows.append([Styled(units.size(saving.bytes), "good"), f"{saving.bytes / (total or 1):.0%}", first])
        rows += [["", "", command] for command in others]
    screen.table(Table(None, rows, right=(0, 1), remark=True, indent=2))


def _show_duplicates(screen: Screen, groups: Sequence[Duplicates], most: int) -> None:
    screen.line()
    if not groups:
        screen.line("No two checkpoints have the same weights.")
        return
    spare = units.size(sum(group.bytes for group in groups))
    screen.line(Styled("Same weights", "bold"), f": {plural(len(groups), 'group')}, {spare} in extra copies")
    rows = [[units.size(group.bytes), " = ".join(map(str, group.paths))] for group in groups[:most]]
    rows += [["", Styled(f"{len(groups) - most:,} more (--all)", "dim")]] * (len(groups) > most)
    screen.table(Table(None, rows, right=(0,), remark=True, indent=2))
