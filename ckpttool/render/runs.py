"""Run listings and rankings."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from ckpttool.model.phrases import plural
from ckpttool.model.run import Entry, Run
from ckpttool.ops.listing import bytes_of
from ckpttool.render import units
from ckpttool.render.screen import Screen, Styled, Table

if TYPE_CHECKING:
    from ckpttool.ops.latest_best import Picks
    from ckpttool.ops.listing import RunListing

_MAX_ROWS = 30
_MOST_METRICS = 4
_SPARK_WIDTH = 40


def show_listing(screen: Screen, listing: RunListing, everything: bool = False) -> None:
    if not listing.runs:
        screen.title(listing.path, "no checkpoints")
    for index, run in enumerate(listing.runs):
        if index:
            screen.line()
        _show_run(screen, listing, run, everything)
    if len(listing.runs) > 1:
        screen.line()
        screen.line(Styled(f"Total: {plural(len(listing.runs), 'run')}, {_summary(listing.checkpoints)}", "bold"))


def _summary(entries: Sequence[Entry]) -> str:
    resumable = sum(entry.resumable for entry in entries)
    return f"{plural(len(entries), 'checkpoint')}, {units.size(bytes_of(entries))}, {resumable or 'none'} resumable"


def _show_run(screen: Screen, listing: RunListing, run: Run, everything: bool) -> None:
    entries = run.entries
    broken = [entry for entry in entries if entry.status != "complete"]
    screen.title(run.path, _summary(entries), Styled(f", {len(broken):,} not whole" if broken else "", "bad"))
    metrics = listing.main_metrics[run.path][: None if everything else _MOST_METRICS]
    counters = [axis for axis in ("step", "epoch") if any(getattr(entry, axis) is not None for entry in entries)]
    shown = entries if everything else _worth_a_row(listing, entries)
    now = time.time()
    rows = [_row(listing, entry, counters, metrics, now) for entry in shown]
    header = ["checkpoint", *counters, *metrics, "size", "age", "status", "resume", ""]
    size_at = len(header) - 5
    # The sparklines show the later metrics too, and the first line says when any is not complete.
    spare = [*range(size_at - 1, size_at - len(metrics), -1), *[size_at + 2] * (not broken), size_at + 1, size_at + 3]
    screen.table(Table(header, rows, range(1, size_at + 2), remark=True, spare=() if everything else spare))
    if len(shown) < len(entries):
        screen.line(Styled(f"{len(entries) - len(shown):,} older ones are not shown; --all lists them.", "dim"))
    for entry in broken[-(10**9 if everything else 5) :]:
        screen.labelled(Styled(f"{entry.name}:", "bad"), entry.why or "")
    _show_curves(screen, run, metrics)


def _worth_a_row(listing: RunListing, entries: Sequence[Entry]) -> list[Entry]:
    notable = {*listing.latest, *listing.best, *(e.path for e in entries if e.kind != "numbered" or e.why)}
    return [entry for index, entry in enumerate(entries) if index >= len(entries) - _MAX_ROWS or entry.path in notable]


def _row(listing: RunListing, entry: Entry, counters: Sequence[str], metrics: Sequence[str], now: float) -> list[str]:
    return [
        entry.name,
        *(units.counter(getattr(entry, axis)) for axis in counters),
        *(units.number(entry.metrics.get(metric)) for metric in metrics),
        units.size(entry.bytes),
        units.age(now - entry.modified) if entry.modified else "",
        Styled(entry.condition, "dim" if entry.status == "complete" else "bad"),
        "yes" if entry.resumable else Styled("stripped" if entry.stripped else "no", "dim"),
        Styled(_marks(listing, entry), "good" if entry.is_own else "dim"),
    ]


def _marks(listing: RunListing, entry: Entry) -> str:
    marks = ["latest"] * (entry.path in listing.latest)
    marks += [f"best {listing.best[entry.path]}"] if entry.path in listing.best else []
    if entry.kind != "numbered":
        marks.append({"final": "final model", "unnumbered": "unnumbered"}.get(entry.kind, f"{entry.kind} file"))
    same = f" = {os.path.relpath(str(entry.copy_of), str(entry.run))}" if entry.copy_of else ""
    return (", ".join(marks) + same).strip()


def _show_curves(screen: Screen, run: Run, metrics: Sequence[str]) -> None:
    rows: list[list[str]] = []
    for metric in metrics:
        lines = [[e.metrics.get(metric, math.nan) for e in line] for line in run.series().values()]
        values = max(lines, key=lambda line: sum(map(math.isfinite, line)), default=[])
        finite = [value for value in values if math.isfinite(value)]
        if len(finite) > 1:
            low, high, count = min(finite), max(finite), min(len(values), _SPARK_WIDTH)
            sampled = [values[round(index * (len(values) - 1) / (count - 1))] for index in range(count)]
            shares = [(v / 2 - low / 2) / ((high / 2 - low / 2) or 1) if math.isfinite(v) else None for v in sampled]
            span = f"min {units.number(low)}, max {units.number(high)}"
            rows.append([metric, Styled(screen.levels(shares), "accent"), Styled(span, "dim")])
    if rows:
        screen.line()
        screen.table(Table(None, rows, remark=True))


def show_paths(screen: Screen, picks: Picks) -> None:
    for pick in picks.checkpoints:
        screen.path(pick.path)


def show_ranking(screen: Screen, picks: Picks) -> None:
    rankings = groupby(picks.checkpoints, key=lambda pick: (pick.metric, pick.mode))
    for index, ((metric, mode), group) in enumerate(rankings):
        if index:
            screen.line()
        if metric:
            screen.line(Styled(metric, "bold"), f", {'lowest' if mode == 'min' else 'highest'} first" * bool(mode))
        rows = []
        for rank, pick in enumerate(group, start=1):
            counters = units.counter(pick.entry.step), units.counter(pick.entry.epoch)
            rows.append([str(rank), units.number(pick.value, 6), *counters, str(pick.path)])
        screen.table(Table(["rank", "value", "step", "epoch", "checkpoint"], rows, right=range(4), name=4, split="/"))
