"""What a policy keeps of one training. Everything here is a pure function: it reads no file and no clock."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckpttool.model.run import Entry
from ckpttool.ops.prune.policy import Policy
from ckpttool.runs.ordering import written_later
from ckpttool.runs.ranking import Objective, ranked

NO_RULE = "no rule deletes it"


@dataclass(frozen=True)
class Keep:
    entry: Entry
    reason: str
    # The saves that this one stays in place of. If any of them is to go, this one must be found sound first.
    stands_for: Sequence[Entry] = ()


def by_rules(line: Sequence[Entry], policy: Policy, objectives: Sequence[Objective]) -> Iterator[Keep]:
    """`line` is the whole saves of a training, oldest first."""
    if policy.delete_all or not line:
        return
    if not policy.has_counting_rule and (policy.delete_broken or policy.keep_optimizer is not None):
        yield from (Keep(entry, NO_RULE) for entry in line)
        return
    yield from _newest(line, policy.keep or 0, "newest")
    for objective in objectives:
        yield from _best(line, objective, policy)
    if policy.keep_every is not None:
        yield from _every(line, policy.keep_every)
    if policy.keep_within is not None:
        since = line[-1].modified - policy.keep_within
        yield from (Keep(entry, "recent enough for --keep-within") for entry in line if entry.modified >= since)
    if policy.keep != 0:
        resumable = [entry for entry in line if entry.resumable]
        yield from (Keep(entry, "newest that can be resumed from", line) for entry in resumable[-1:])
        if not policy.keep and not line[-1].resumable:
            yield Keep(line[-1], "newest of its training", line)


def last_written(line: Sequence[Entry], policy: Policy) -> Iterator[Keep]:
    """Where saves were written after the one with the highest step, a second training may have used the folder."""
    if policy.order is None and not policy.delete_all and line and written_later(line):
        yield from _newest(sorted(line, key=lambda entry: entry.modified), policy.keep or 1, "last written")


def _newest(line: Sequence[Entry], count: int, label: str) -> Iterator[Keep]:
    for rank, entry in enumerate(line[::-1][:count], start=1):
        yield Keep(entry, f"{label} {rank} of {count}", line)


def _best(line: Sequence[Entry], objective: Objective, policy: Policy) -> Iterator[Keep]:
    metric = objective.metric
    for rank, entry in enumerate(ranked(line, objective)[: policy.keep_best], start=1):
        yield Keep(entry, f"best {rank} of {policy.keep_best}: {metric}={entry.metrics[metric]:g}", line)
    by_path = {entry.path: entry for entry in line}
    shifted = [replace(entry, metrics=entry.shifted_metrics) for entry in line if entry.shifted_metrics]
    for entry in ranked(shifted, objective)[: policy.keep_best]:
        yield Keep(by_path[entry.path], "may be the best, if the log's epochs are off by one", line)
    if not policy.drop_unscored:  # Unknown is not worst.
        yield from (Keep(entry, f"no {metric} recorded") for entry in line if metric not in entry.metrics)


def _every(line: Sequence[Entry], interval: float) -> Iterator[Keep]:
    """The first at or after each multiple, so that saves which never fall on one are still thinned and not cleared."""
    stretches: dict[int, list[Entry]] = {}
    for entry in sorted(line, key=lambda each: each.position or 0):
        if entry.position is None:
            yield Keep(entry, "no step recorded")
        # A best or last file is written over, and the milestone would go with it.
        elif entry.kind == "numbered" and not 0 < round(entry.position / interval, 9) < 1:
            stretches.setdefault(math.floor(round(entry.position / interval, 9)), []).append(entry)
    yield from (Keep(stretch[0], f"every {interval:.12g}", stretch) for stretch in stretches.values())
