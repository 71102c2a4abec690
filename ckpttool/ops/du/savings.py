"""What a few sensible policies would free, by `prune`'s own planning."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from ckpttool.model.errors import CheckpointError
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry
from ckpttool.ops.digests import listed_digests
from ckpttool.ops.du.records import Saving
from ckpttool.ops.prune.operation import Planner
from ckpttool.ops.prune.policy import Policy
from ckpttool.ops.prune.strip import Strip, plan_strip
from ckpttool.runs.ranking import scored_metrics
from ckpttool.runs.samples import Sampler
from ckpttool.runs.survey import Survey
from ckpttool.storage.files import is_link
from ckpttool.storage.local import mounts
from ckpttool.storage.store import store_of


class _StripEstimates:
    """Saves of one series and form free about the same in any run, so only the first is rehearsed."""

    def __init__(self, max_memory: int) -> None:
        self._max_memory = max_memory
        self._examples: dict[object, Strip | None] = {}
        self._is_mount = cache(mounts.is_fuse)

    def __call__(self, save: Entry) -> Strip | None:
        # Only a trial write shows whether a mount can strip, and du writes nothing.
        if store_of(save.run).can_rename and self._is_mount(save.run):
            return None
        if any(each.links > 1 or is_link(each.path) for each in save.stamps) or listed_digests(save.files):
            return plan_strip(save, None, self._max_memory)
        form = save.format, save.series, save.contents.structure, len(save.files), float(f"{save.bytes:.3g}")
        if form not in self._examples:
            self._examples[form] = None
            with suppress(CheckpointError):
                self._examples[form] = plan_strip(save, None, self._max_memory)
        example = self._examples[form]
        return example and _as_for(example, save)


def _as_for(example: Strip, save: Entry) -> Strip:
    own = dict(zip(example.entry.files, save.files, strict=True))
    removed, rewritten = (tuple(own[file] for file in files) for files in (example.removed, example.rewritten))
    return replace(example, entry=save, removed=removed, rewritten=rewritten)


def savings_in(
    surveys: Sequence[Survey], patterns: Sequence[str], sampler: Sampler, resources: Resources
) -> Iterator[Saving]:
    estimates = _StripEstimates(resources.max_memory)
    writable = [found for found in surveys if store_of(found.path).can_write]
    planners = {found.path: Planner(found, resources, sampler, estimates, None) for found in writable}
    declared = [word for pattern in patterns for word in ("--pattern", pattern)]
    for rules, policy in _policies(writable):
        freed = {path: planner.plan(policy, recursive=True).bytes for path, planner in planners.items()}
        paths = (f"./{path}" if str(path).startswith("-") else str(path) for path in freed if freed[path])
        commands = tuple(shlex.join(["ckpttool", "prune", path, "-r", *rules.split(), *declared]) for path in paths)
        if commands:
            yield Saving(rules, sum(freed.values()), commands)


def _policies(surveys: Sequence[Survey]) -> Iterator[tuple[str, Policy]]:
    """From the one that loses least."""
    best = int(any(scored_metrics(found.main_runs) for found in surveys))
    and_best = " --keep-best 1" * best
    yield "--delete-broken", Policy(delete_broken=True)
    yield "--keep-optimizer 1", Policy(keep_optimizer=1)
    yield f"--keep 3{and_best}", Policy(keep=3, keep_best=best)
    yield (
        f"--keep 1{and_best}{' --keep-optimizer 1' * best}",
        Policy(keep=1, keep_best=best, keep_optimizer=best or None),
    )
