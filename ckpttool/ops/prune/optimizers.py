"""Which of the saves that stay lose their optimizer state. Everything here is a pure function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.adapters.common.filenames import special_kind
from ckpttool.model.run import Entry, Run
from ckpttool.ops.prune.links import Link
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.protection import is_pinned
from ckpttool.runs.ordering import written_later


@dataclass(frozen=True)
class OptimizerChoice:
    keeping: Mapping[Path, str] = field(default_factory=dict)  # Why each stays resumable.
    # Each that loses it, to those that its training is then resumed from. They must be sound.
    losing: Mapping[Path, Sequence[Entry]] = field(default_factory=dict)


def choose(
    run: Run, trainings: Sequence[Sequence[Entry]], policy: Policy, ruined: Mapping[Path, str], links: Sequence[Link]
) -> OptimizerChoice:
    """`trainings` has the whole saves that stay, oldest first, for each training that has evidence."""
    newest = [_newest(members, policy, ruined) for members in trainings]
    keeping = {entry.path: reason for chosen in newest for entry, reason in _with_reasons(chosen, policy)}
    # Series that could not be shown to be parts of one save may be so all the same.
    numbered = [entry for chosen in newest for entry in chosen if entry.number is not None]
    losing: dict[Path, Sequence[Entry]] = {}
    for members, chosen in zip(trainings, newest, strict=True):
        for entry in _best_if_newest(members, policy):
            keeping[entry.path] = "resumable: this best file is also the newest"
        for entry in members:
            if entry.path in keeping or entry.path in ruined or not _has_state(entry):
                continue
            reasons = [*_protections(entry, run, policy, links), *_saved_with(entry, numbered)]
            if reasons:
                keeping[entry.path] = f"resumable: {reasons[0]}"
            elif chosen or policy.keep_optimizer == 0:
                losing[entry.path] = chosen
    return OptimizerChoice(keeping, losing)


def _with_reasons(chosen: Sequence[Entry], policy: Policy) -> Iterator[tuple[Entry, str]]:
    count = policy.keep_optimizer or 0
    for rank, entry in enumerate(chosen, start=1):
        yield entry, f"resumable: optimizer {rank} of {count}" if rank <= count else "resumable: last written"


def _saved_with(entry: Entry, keepers: Sequence[Entry]) -> Iterator[str]:
    return (
        f"saved with {each.name}" for each in keepers if each.number == entry.number and each.series != entry.series
    )


def _best_if_newest(members: Sequence[Entry], policy: Policy) -> list[Entry]:
    newest = [entry for entry in members if entry.is_own and entry.resumable][-1:]
    return [entry for entry in newest if entry.kind == "best" and policy.keep_optimizer]


def _has_state(entry: Entry) -> bool:
    is_half_stripped = entry.stripped is not None and bool(entry.stripped.pending)
    return entry.kind in ("numbered", "best", "last") and (entry.resumable or is_half_stripped)


def _newest(members: Sequence[Entry], policy: Policy, ruined: Mapping[Path, str]) -> list[Entry]:
    """Newest first. Where the folder may have been reused, the last written follow."""
    count = policy.keep_optimizer
    # A best file is written over, so nothing can count on resuming from it.
    line = [e for e in members if e.is_own and e.kind != "best" and e.resumable and e.path not in ruined]
    by_time = sorted(line, key=lambda entry: entry.modified)[::-1][:count]
    if policy.order == "time":
        return by_time
    newest = line[::-1][:count]
    is_reused = policy.order is None and line and written_later(line)
    return [*newest, *(entry for entry in by_time if is_reused and entry not in newest)]


def _protections(entry: Entry, run: Run, policy: Policy, links: Sequence[Link]) -> Iterator[str]:
    """What something may be about to resume from. A best one is kept for its weights."""
    yield from ("pinned" for glob in policy.pin if is_pinned(entry, glob))
    if entry.path in run.pointed:
        yield f"{run.pointed[entry.path]} names it"
    if entry.kind == "last" and policy.keep_optimizer:
        yield "a last file"
    for link, target in links:
        if target == entry.path and special_kind(link.name) != "best":
            yield f"the link {link.name} points to it"


def links_to_state(
    entry: Entry, removed: Sequence[Path], rewritten: Sequence[Path], links: Sequence[Link]
) -> Iterator[Path]:
    """Those that stripping would leave dangling, or that something may resume through."""
    gone = {place for file in removed for place in (file, *file.parents)}
    gone -= {entry.path, *entry.path.parents}
    for link, target in links:
        is_for_best = "best" in (special_kind(link.name), special_kind(link.parent.name))
        if target in gone or (target in rewritten and not is_for_best):
            yield link
