"""Which checkpoints stay, and why. Everything here is a pure function: it reads no file and no clock."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckpttool.adapters.common.filenames import has_checkpoint_ending
from ckpttool.compute.selection import matches
from ckpttool.model.errors import DamagedError, MalformedError, usage
from ckpttool.model.history import Mode
from ckpttool.model.run import Entry, Run
from ckpttool.runs.naming import special_kind
from ckpttool.runs.ordering import written_later
from ckpttool.runs.ranking import Objective, ranked

Reasons = dict[Path, list[str]]
_Kept = Iterator[tuple[Entry, str]]
_RANK = re.compile(r"(?i)(rank|shard|[tpm]p)[-_=]?\d+")
_BY_KIND = {
    "best": "a best file",
    "last": "a last file",
    "final": "the final model",
    "unnumbered": "not in a numbered series",
}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rules of `prune`. A checkpoint stays if any rule keeps it, and each applies to each series of a run."""

    keep: int | None = None  # The newest.
    keep_best: int = 0  # For each metric.
    metrics: Sequence[str] = ()  # NAME, NAME:min or NAME:max. Default: as `best` chooses.
    mode: Mode | None = None
    drop_unscored: bool = False
    keep_every: float | None = None  # The first at or after each multiple of this many steps.
    keep_within: float | None = None  # Seconds back from the newest.
    pin: Sequence[str] = ()  # Globs on names.
    order: Literal["step", "time"] | None = None  # What "newest" means in a folder that two trainings used.
    delete_broken: bool = False
    grace: float = 3600  # Seconds since its last change before a broken checkpoint may go.
    delete_all: bool = False

    def __post_init__(self) -> None:
        for name in ("metrics", "pin"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        for name in ("keep", "keep_best", "keep_every", "keep_within", "grace"):
            value = getattr(self, name)
            if value is not None and not (value > 0 or (value == 0 and name != "keep_every")):
                raise usage(f"--{name.replace('_', '-')} cannot be {value:g}", "Give a positive number")
        if self.order not in (None, "step", "time") or self.mode not in (None, "min", "max"):
            raise usage("the order is step or time, and the mode min or max", "Correct the argument")
        if self.delete_all and self.has_counting_rule:
            raise usage("--delete-all contradicts the --keep rules", "Give one or the other")
        if (self.metrics or self.drop_unscored or self.mode) and not self.keep_best:
            raise usage("--metric, --mode and --drop-unscored do nothing without --keep-best", "Add --keep-best N")
        if not (self.has_counting_rule or self.pin or self.delete_all or self.delete_broken):
            raise usage("no rule says what to keep", "Give one, such as --keep 3 or --keep-best 1")

    @property
    def has_counting_rule(self) -> bool:
        return bool(self.keep_best) or any(rule is not None for rule in (self.keep, self.keep_every, self.keep_within))


@dataclass(frozen=True)
class Decision:
    reasons: Mapping[Path, Sequence[str]]  # Every checkpoint that stays. The run's others go.
    warnings: tuple[str, ...] = ()


def decide(
    run: Run, policy: Policy, objectives: Sequence[Objective], now: float, also: Mapping[Path, str] | None = None
) -> Decision:
    """`also` holds what the caller has found must stay as well, with the reasons."""
    reasons: Reasons = {path: [reason] for path, reason in (also or {}).items()}
    warnings = []

    def keep(kept: _Kept) -> None:
        for entry, reason in kept:
            reasons.setdefault(entry.path, []).append(reason)

    lines = whole_series(run, policy)
    for line in lines.values():
        keep(_by_rules(line, policy, objectives))
    keep(_protected(run, policy, now))
    for name, line in lines.items():
        later = [entry for entry in written_later(line) if entry.path not in reasons]
        if later and policy.order is None and not policy.delete_all and policy.keep != 0:
            by_time = sorted(line, key=lambda entry: entry.modified)
            keep(_newest(by_time, policy.keep or 1, "last written"))
            warnings.append(
                f"{later[-1].path} was written well after {line[-1].name}, which has the highest step of {name}: the "
                "folder may have been reused, so the newest by step and by time both stay; --order settles it"
            )
    if not policy.delete_all:
        keep(_beside_the_best(lines.values(), objectives, policy))
        keep(_companions(run, reasons, also or {}))
    while targets := list(_link_targets(run, reasons)):
        keep(iter(targets))
    return Decision(reasons, tuple(warnings))


def whole_series(run: Run, policy: Policy) -> dict[str, list[Entry]]:
    """The complete checkpoints of each series that has numbered ones, oldest first. Only these fill slots."""
    lines = {}
    for name, members in run.series().items():
        line = [entry for entry in members if entry.status == "complete"]
        if any(entry.kind == "numbered" for entry in line):
            lines[name] = sorted(line, key=lambda entry: entry.modified) if policy.order == "time" else line
    return lines


def _by_rules(line: Sequence[Entry], policy: Policy, objectives: Sequence[Objective]) -> _Kept:
    if policy.delete_all:
        return
    if not policy.has_counting_rule and policy.delete_broken:
        yield from ((entry, "only broken checkpoints are to go") for entry in line)
        return
    yield from _newest(line, policy.keep or 0, "newest")
    for objective in objectives:
        yield from _best(line, objective, policy)
    if policy.keep_every is not None:
        yield from _every(line, policy.keep_every)
    if policy.keep_within is not None:
        since = line[-1].modified - policy.keep_within
        yield from ((entry, "within the time kept") for entry in line if entry.modified >= since)
    if policy.keep != 0:
        resumable = [entry for entry in line if entry.resumable]
        if resumable:
            yield resumable[-1], "newest that can be resumed from"
        elif not policy.keep:
            yield line[-1], "newest of its series"


def _newest(line: Sequence[Entry], count: int, label: str) -> _Kept:
    for rank, entry in enumerate(line[::-1][:count], start=1):
        yield entry, f"{label} {rank} of {count}"


def _best(line: Sequence[Entry], objective: Objective, policy: Policy) -> _Kept:
    metric = objective.metric
    for rank, entry in enumerate(ranked(line, objective)[: policy.keep_best], start=1):
        yield entry, f"best {rank} of {policy.keep_best}: {metric}={entry.metrics[metric]:g}"
    if not policy.drop_unscored:  # Unknown is not worst.
        yield from (
            (entry, f"no {metric} recorded") for entry in line if metric not in entry.metrics and entry.has_weights
        )


def _every(line: Sequence[Entry], interval: float) -> _Kept:
    """The first at or after each multiple, so that saves which never fall on one are still thinned and not cleared."""
    reached = set()
    for entry in sorted(line, key=lambda each: each.position or 0):
        position = entry.position
        if position is None:
            yield entry, "no step recorded"
            continue
        multiple = math.floor(round(position / interval, 9))
        if multiple not in reached and (multiple > 0 or position == 0):
            if entry.kind == "numbered":  # A best or last file is written over, and the milestone would go with it.
                reached.add(multiple)
            yield entry, f"every {interval:.12g}"


def _protected(run: Run, policy: Policy, now: float) -> _Kept:
    for entry in run.entries:
        for glob in policy.pin:
            if is_pinned(entry, glob):
                yield entry, f"pinned by {glob}"
        if entry.kind in _BY_KIND and (entry.kind == "unnumbered" or not policy.delete_all):
            yield entry, _BY_KIND[entry.kind]
        if entry.is_folder and not policy.delete_all and (held := _best_inside(entry)):
            yield entry, f"it holds {held}"
        if entry.path in run.recorded_best and not policy.delete_all:
            metric = run.recorded_best[entry.path]
            yield entry, f"the run's recorded best by {metric}" if metric else "the run's own records point to it"
        if entry.status != "complete" and (reason := _spares_broken(entry, policy, now)):
            yield entry, f"{entry.status}, {reason}"


def _best_inside(folder: Entry) -> str | None:
    for file in folder.files:
        parts = file.relative_to(folder.path).parts
        if parts and has_checkpoint_ending(parts[-1]) and any(special_kind(part) == "best" for part in parts):
            return "/".join(parts)
    return None


def is_pinned(entry: Entry, glob: str) -> bool:
    glob = glob.rstrip("/").removeprefix("./")
    return any(matches(name, glob) for name in (entry.name, entry.path.name, entry.path.as_posix()))


def _spares_broken(entry: Entry, policy: Policy, now: float) -> str | None:
    if not policy.delete_broken:
        return "and goes only with --delete-broken"
    if now - entry.modified < policy.grace:
        return "but changed within the grace period"
    if entry.has_weights and not policy.delete_all:
        return "but its weights are whole"
    if isinstance(entry.error, MalformedError):
        return "but its contents may only be of a kind that is not understood"
    is_empty_or_unstarted = not entry.files or (entry.error is not None and entry.error.cause == "not_found")
    if entry.error is not None and not isinstance(entry.error, DamagedError):
        is_known_unfinished = entry.status == "incomplete" and is_empty_or_unstarted
        if not is_known_unfinished or entry.error.cause == "permission_denied":
            return f"but it may only be unreadable here ({entry.error.cause})"
    return None


def _beside_the_best(lines: Collection[Sequence[Entry]], objectives: Sequence[Objective], policy: Policy) -> _Kept:
    """A generator's score is its discriminator's too: what has none of its own is not dropped from beside a winner."""
    for objective in objectives if policy.drop_unscored else ():
        winners = {best.number: best for line in lines for best in ranked(line, objective)[: policy.keep_best]}
        for entry in (entry for line in lines for entry in line if objective.metric not in entry.metrics):
            if entry.number is not None and (best := winners.get(entry.number)) and best.series != entry.series:
                yield entry, f"goes with {best.name}"


def _companions(run: Run, reasons: Reasons, fallbacks: Collection[Path]) -> _Kept:
    """Saves of one moment in different series are needed together: an optimizer file, a rank, half of a GAN."""
    anchors = {entry.number: entry for entry in run.entries if entry.path in fallbacks}
    weights: dict[float | None, Entry] = {}
    ranks: dict[str, list[dict[float | None, Entry]]] = {}
    for name, members in run.series().items():
        whole = [entry for entry in members if entry.status == "complete"]
        kept = [entry for entry in whole if entry.path in reasons]
        weights |= {entry.number: entry for entry in kept if entry.has_weights}
        if kept and (members[-1].status != "complete" or not kept[-1].has_weights):
            anchors[kept[-1].number] = kept[-1]
        if kept and _RANK.search(name):
            ranks.setdefault(_RANK.sub("", name), []).append({entry.number: entry for entry in whole})
    for first, *others in ranks.values():  # The newest save that every rank finished.
        if finished := [number for number in first if all(number in each for each in others)]:
            anchors[finished[-1]] = first[finished[-1]]
    for entry in run.entries:
        anchor = anchors.get(entry.number) or (None if entry.has_weights else weights.get(entry.number))
        if anchor and entry.number is not None and entry.status == "complete" and entry.path not in reasons:
            yield entry, "the newest that every rank saved" if anchor is entry else f"goes with {anchor.name}"


def _link_targets(run: Run, reasons: Reasons) -> _Kept:
    """The checkpoints about to go that a link which stays points to, or into."""
    going = {path: e for e in run.entries if e.path not in reasons for path in (e.path, *e.files) if path != run.path}
    for link, target in run.links:
        owner = next((going[path] for path in (target, *target.parents) if path in going), None)
        if owner is not None and link not in going:
            yield owner, f"the target of the link {link.name}"
