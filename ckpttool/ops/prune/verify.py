"""Before anything is deleted: reading what stays, until a checkpoint is found that is good in every byte."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.compute.checksums import Ledger
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry, Run, Stamp
from ckpttool.ops.prune.policy import Decision, Policy, decide, whole_series
from ckpttool.runs.ordering import written_later
from ckpttool.runs.ranking import Objective, ranked


@dataclass(frozen=True)
class _Verdict:
    flaw: str | None = None  # Why it does not pass.
    damaged: Entry | None = None  # The entry as it should now be listed.


Readings = dict[tuple[Stamp, ...], _Verdict]  # By the stamps of a checkpoint's files, so any change means a new read.


def _read_in_full(entry: Entry, resources: Resources) -> _Verdict:
    from ckpttool.compute.scan import scan

    try:
        checkpoint = read_checkpoint(Probe(entry.path, resources.max_memory))
        checkpoint.require_whole()
        weights = [tensor for tensor in checkpoint.tensors if tensor.role == "model"]
        found = scan(checkpoint, [tensor for tensor in weights if tensor.has_data], resources)
        if found.crc_errors:
            whole = not Ledger().mismatches(weights, resources)
            return _damaged(entry, found.crc_errors[0], has_weights=whole)
    except RefusedError:  # Such as a cluster that failed, which says nothing about the checkpoint.
        raise
    except CheckpointError as error:
        return _damaged(entry, error, has_weights=True)  # Nothing shows that they are not.
    if nan := [each.tensor.name for each in found.nonfinite if each.nan]:
        return _Verdict(f"NaN in {nan[0]}")
    if empty := [tensor.name for tensor in weights if tensor.layout == "meta"]:
        return _Verdict(f"no data in {empty[0]}")
    return _Verdict()


def _damaged(entry: Entry, error: CheckpointError, has_weights: bool) -> _Verdict:
    listed = replace(entry, status="damaged", why=error.detail, error=error, resumable=False, has_weights=has_weights)
    return _Verdict(error.detail, listed)


@dataclass
class Soundness:
    """Decides a run, and decides it again each time that reading a keeper changes what is known."""

    run: Run
    policy: Policy
    objectives: Sequence[Objective]
    now: float
    resources: Resources
    readings: Readings = field(default_factory=dict)  # Added to, for one who decides the same run again and again.
    relied_on: list[Entry] = field(default_factory=list)  # They must be unchanged when the plan is applied.
    warnings: list[str] = field(default_factory=list)
    _verdicts: dict[Path, _Verdict] = field(default_factory=dict)

    def decide(self, read: bool) -> Decision:
        while True:
            decision = decide(self.run, self.policy, self.objectives, self.now)
            self.relied_on = []
            if self.policy.delete_all or all(entry.path in decision.reasons for entry in self.run.entries):
                return decision
            known = self.run
            also: dict[Path, str] = {}
            for line in self._needs(decision):
                also |= self._secure(line, decision, read)
            for line in whole_series(self.run, self.policy).values() if read and self.policy.keep_best else ():
                for objective in self.objectives:
                    also |= self._secure_best(ranked(line, objective), decision, objective.metric)
            if self.run is known:
                return decide(self.run, self.policy, self.objectives, self.now, also)

    def _needs(self, decision: Decision) -> list[list[Entry]]:
        """Lists of checkpoints, oldest first. One good one must stay from each."""
        whole = [entry for entry in self.run.entries if entry.status == "complete" and entry.has_weights]
        if self.policy.keep == 0:  # Intermediates are being cleared: a best file or a final model will do.
            line = [entry for entry in whole if entry.kind != "unnumbered"]
            if any(entry.path in decision.reasons for entry in line) or self.policy.order == "step":
                return [line]
            # The highest step may be a base model's or an earlier training's, and must not be all that is left.
            return [line, sorted(written_later(line), key=lambda entry: entry.modified)]
        lines = whole_series(self.run, self.policy).values()
        shrinking = [line for line in lines if any(entry.path not in decision.reasons for entry in line)]
        return [need for line in shrinking for need in (line, [entry for entry in line if entry.resumable]) if need]

    def _secure(self, line: Sequence[Entry], decision: Decision, read: bool) -> dict[Path, str]:
        """What else must stay so that one of these is good."""
        keepers = [entry for entry in reversed(line) if entry.path in decision.reasons]
        going = [entry for entry in reversed(line) if entry.path not in decision.reasons]
        for entry in (*keepers, *going):
            verdict = self._verdict(entry) if read else _Verdict()
            if verdict.damaged is not None:
                return {}  # It has given up its slot, and all is decided again.
            if verdict.flaw is None:
                self.relied_on.append(entry)
                why = f"{keepers[0].name} has {self._verdicts[keepers[0].path].flaw}" if read and keepers else ""
                return {} if entry in keepers else {entry.path: f"newest good one: {why or 'nothing else would stay'}"}
        if going:
            self.warnings.append(f"no checkpoint like {line[-1].path} passes a full read, so all of them stay")
        return {entry.path: "none of its series passes a full read" for entry in going}

    def _secure_best(self, ranking: Sequence[Entry], decision: Decision, metric: str) -> dict[Path, str]:
        """A good score does not vouch for the weights, so the best one that passes stays."""
        if all(entry.path in decision.reasons for entry in ranking):
            return {}
        for entry in ranking:
            if (verdict := self._verdict(entry)).damaged is not None:
                break
            if verdict.flaw is None:
                why = f"best good one by {metric}: {ranking[0].name} has {self._verdicts[ranking[0].path].flaw}"
                return {} if entry.path in decision.reasons else {entry.path: why}
        return {}

    def _verdict(self, entry: Entry) -> _Verdict:
        if entry.path not in self._verdicts:
            verdict = self.readings.get(entry.stamps) or _read_in_full(entry, self.resources)
            self._verdicts[entry.path] = verdict
            if entry.stamps and verdict.damaged is None:  # A read that failed may succeed the next time.
                self.readings[entry.stamps] = verdict
            if verdict.flaw is not None:
                self.warnings.append(f"{entry.path} does not pass a full read: {verdict.flaw}")
            if verdict.damaged is not None:
                entries = tuple(verdict.damaged if each.path == entry.path else each for each in self.run.entries)
                self.run = replace(self.run, entries=entries)
        return self._verdicts[entry.path]
