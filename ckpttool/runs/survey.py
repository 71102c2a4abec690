"""The runs under a folder: their saves in order, judged by their siblings, and scored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ckpttool.adapters.common.logs.finding import given_logs, without_large_logs
from ckpttool.adapters.probe import Probe, sharing_folders
from ckpttool.model.errors import RefusedError
from ckpttool.model.history import Log
from ckpttool.model.notes import Note, code_of
from ckpttool.model.run import Doubt, Entry, Run
from ckpttool.runs.completeness import NEW_NORM, judged_by_siblings, read_pointers
from ckpttool.runs.copies import with_copies_marked
from ckpttool.runs.data_files import notes_on
from ckpttool.runs.examine import Candidate
from ckpttool.runs.ordering import in_order
from ckpttool.runs.patterns import Pattern
from ckpttool.runs.scores import score_run
from ckpttool.runs.shortlist import settle_the_newest
from ckpttool.runs.walk import Folder, OnRead, Walk

# These are plainly no series, so only `prune`, which must account for all that it leaves, mentions them.
_QUIET_DOUBTS = ("labelled", "no_model", "exports")
_DOUBTS_NOTED = 3

# What the caller will use, from least to most. Nothing more is read. newest: each run's newest save, and what lies
# after it. saves: every save. records: also which of them the run recorded as best. scores: also its logs.
Need = Literal["newest", "saves", "records", "scores"]


def main_runs(runs: Sequence[Run]) -> tuple[Run, ...]:
    """Without the folders that only hold an export, or a copy of a surrounding run's best."""
    numbered = {run.path for run in runs if any(entry.kind == "numbered" for entry in run.entries)}
    main = tuple(
        run
        for run in runs
        if run.path in numbered or (any(e.is_own for e in run.entries) and numbered.isdisjoint(run.path.parents))
    )
    return main or tuple(runs)


@dataclass(frozen=True)
class Survey:
    path: Path
    runs: tuple[Run, ...]
    unfinished_prunes: tuple[Path, ...] = ()  # The folders in which a killed prune left work.
    notes: tuple[Note, ...] = ()
    doubts: tuple[Doubt, ...] = ()  # Those that names and headers raise.

    @property
    def main_runs(self) -> tuple[Run, ...]:
        return main_runs(self.runs)

    @property
    def doubt_notes(self) -> list[Note]:
        doubts = [each for each in self.doubts if each.cause not in _QUIET_DOUBTS]
        return [Note(each.cause, f"{each.path / each.series}: {each.why}") for each in doubts[:_DOUBTS_NOTED]]

    def only_run(self, remedy: str) -> Run | None:
        runs = self.main_runs
        if len(runs) > 1:
            listed = ", ".join(str(run.path) for run in runs[:10]) + (", ..." if len(runs) > 10 else "")
            raise RefusedError(self.path, "several_runs", f"it holds {len(runs):,} runs: {listed}", remedy)
        return runs[0] if runs else None


@sharing_folders()
def survey(
    root: Probe,
    patterns: Sequence[str] = (),
    metrics_file: Path | None = None,
    *,
    need: Need = "scores",
    on_read: OnRead | None = None,
) -> Survey:
    if not root.is_folder:
        remedy = "Give the folder that holds the checkpoints; `ckpttool inspect` shows one file"
        raise RefusedError(root.path, "not_a_folder", "this is a file, not a run folder", remedy)
    given = given_logs(metrics_file) if metrics_file is not None else []
    walk = Walk([Pattern.parse(text) for text in patterns], needs_only_newest=need == "newest", on_read=on_read)
    folders = walk.folders_under(root)
    runs = tuple(_as_run(each, given, need) for each in folders if each.members)
    doubts = tuple(doubt for each in folders for doubt in each.doubts)
    noted = {entry.path for doubt in doubts if doubt.cause not in _QUIET_DOUBTS for entry in doubt.entries}
    if walk.shortlists and not settle_the_newest(walk.shortlists, runs, noted):
        return survey(Probe(root.path, root.max_memory), patterns, metrics_file, need="saves")
    result = Survey(root.path, runs, tuple(walk.unfinished_prunes), (*walk.notes, *notes_on(walk.data_files)), doubts)
    if given:
        result.only_run("Give the folder of the run that --metrics-file belongs to")
    return result


def _as_run(found: Folder, given: Sequence[Log], need: Need) -> Run:
    folder, pointers = found.probe, read_pointers(found.probe)
    members = with_copies_marked(judged_by_siblings(_ordered(found.members), pointers), folder.max_memory)
    entries = _with_earlier_saves(in_order([each.entry for each in members]))
    pointed = {entry.path: each.file for each in pointers for entry in entries if each.names(entry)}
    if need in ("newest", "saves") and not _needs_records(entries, need):
        return Run(folder.path, tuple(entries), pointed=pointed)
    # Scores also show which of several series a save stays with, whatever the rules are.
    is_one_series = len({entry.series for entry in entries if entry.is_own}) < 2
    with without_large_logs(need == "records" and is_one_series):
        scored = score_run(folder, entries, {each.entry.path: each.summary for each in members}, given)
    best = {**dict.fromkeys(pointed, ""), **scored.recorded_best}
    return Run(
        folder.path,
        tuple(scored.entries),
        tuple(scored.logs),
        tuple(scored.goals),
        best,
        tuple(Note(code_of(note), note) for note in scored.notes),
        pointed,
    )


def _needs_records(entries: Sequence[Entry], need: Need) -> bool:
    """An unnumbered checkpoint with a step of its own counts as one of the run's if the records say so."""
    steps = {entry.step for entry in entries if entry.is_own and entry.status == "complete" and entry.has_weights}
    for entry in reversed(entries):
        if entry.kind == "unnumbered" and steps and entry.step is not None and entry.step not in steps:
            return True
        if need == "newest" and entry.kind == "numbered" and entry.is_own and entry.resumable and entry.has_weights:
            break
    return False


def _ordered(members: Sequence[Candidate]) -> list[Candidate]:
    by_path = {each.entry.path: each for each in members}
    return [by_path[entry.path] for entry in in_order([each.entry for each in members])]


def _with_earlier_saves(entries: Sequence[Entry]) -> list[Entry]:
    """A best, last or final file is compared with the saves of the same model in any series."""
    first: dict[tuple[str, int | None], Entry] = {}
    previous: dict[str, Entry] = {}
    lately: dict[str, list[int | None]] = {}
    linked = []
    for entry in entries:
        series = entry.series if entry.kind == "numbered" else ""
        earlier = [first.get((series, entry.contents.structure)), previous.get(series)]
        linked.append(
            replace(entry, earlier=tuple({e.path: e for e in earlier if e and e.path != entry.copy_of}.values()))
        )
        if entry.kind == "numbered" and entry.status == "complete":
            for name in (series, ""):
                first.setdefault((name, entry.contents.structure), entry)
            # One that lacks weights does not excuse the next, until enough in a row show that the model has changed.
            alike = lately[series] = [*lately.get(series, ())[1 - NEW_NORM :], entry.contents.structure]
            is_whole = previous.setdefault(series, entry).contents.weight_count <= entry.contents.weight_count
            if is_whole or alike.count(entry.contents.structure) == NEW_NORM:
                previous[series] = entry
                linked[-1] = linked[-1] if is_whole else replace(entry, earlier=linked[-1].earlier[:1])
    return linked
