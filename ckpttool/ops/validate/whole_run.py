"""The checks of every save of a run, and the answer that they add up to: where it was last sound."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from ckpttool.compute.scan import Scan
from ckpttool.compute.selection import DEFAULT_SELECTION
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note, code_of
from ckpttool.ops.soundness import Flaw, Soundness
from ckpttool.ops.validate.other_files import Covered
from ckpttool.ops.validate.plan import Plan
from ckpttool.ops.validate.results import NOT_APPLICABLE, Check, Outcomes, RunHealth, is_limit

if TYPE_CHECKING:
    from ckpttool.model.run import Entry, Run

Outcome = Check | Note | RunHealth
_OF_SOUNDNESS = ("structure", "crc", "nonfinite", "zeros", "digest", "sound")


@dataclass
class _Result:
    save: Entry
    outcomes: list[Check | Note] = field(default_factory=list)
    flaw: Flaw | None = None
    was_scanned: bool = False

    @property
    def failures(self) -> list[Check]:
        failed = (each for each in self.outcomes if isinstance(each, Check) and each.status == "fail")
        return [each for each in failed if each.check in _OF_SOUNDNESS]


def checks_and_notes(checkpoint: Checkpoint, plan: Plan) -> Iterator[Check | Note]:
    yield from plan.checks(checkpoint)
    yield from (Note(code_of(note), f"{checkpoint.path}: {note}") for note in checkpoint.notes)


def validate_run(run: Run, plan: Plan, covered: Covered) -> Iterator[Outcome]:
    """What it has spoken for is added to `covered`."""
    yield from run.notes
    results = [_result_of(run, index, plan, covered) for index in range(len(run.entries))]
    for result in results:
        save = result.save
        covered.paths.update(each.path for each in save.companions)
        if save.path not in covered.models or result.failures:  # Else its folder may hold more than was read.
            covered.paths.update({save.path, *save.files} - {run.path})
    # Where a later save shows that a blemish is not new, the first save is excused for it too.
    constant = [each for each in results if each.was_scanned and each.flaw is None and each.failures]
    for result in constant if any(each.save.earlier for each in constant) else ():
        result.outcomes = [_excused(each) if isinstance(each, Check) else each for each in result.outcomes]
    yield from (outcome for result in results for outcome in result.outcomes)
    own = [each for each in results if each.save.is_own and (each.was_scanned or each.failures)]
    if own[1:] and not plan.quick:
        yield _health(run, own)


def _result_of(run: Run, index: int, plan: Plan, covered: Covered) -> _Result:
    save = run.entries[index]
    result, outcomes = _Result(save), Outcomes(save.path, "structure")
    if save.error and (save.is_closed or is_limit(save.error)):
        raise save.error
    if save.status == "incomplete":
        result.outcomes.append(_of_unfinished(save, run.entries[index + 1 :]))
        return result
    is_export = save.kind == "final" and any(e.kind != "final" and e.status == "complete" for e in run.entries)
    try:
        _check_parts(result, replace(plan, resumable=False) if is_export else plan, covered)
    except CheckpointError as error:
        result.outcomes.append(outcomes.error(save.error or error))
    if save.status == "damaged" and not result.failures:
        # Only the run shows it, as when a file that its neighbours all have is missing.
        result.outcomes[0] = outcomes.error(save.error) if save.error else outcomes.failed("corrupt", str(save.why))
    if is_export and plan.resumable:
        skipped = Outcomes(save.path, "resumable").skipped(NOT_APPLICABLE, "a run's final model is not for resuming")
        result.outcomes.append(skipped)
    return result


def _check_parts(result: _Result, plan: Plan, covered: Covered) -> None:
    soundness = Soundness(plan.resources)
    for index, checkpoint in soundness.parts_of(result.save):
        covered.add(checkpoint)
        scans: list[Scan] = []
        # What the user asked of the model is not asked of a discriminator or another rank's file.
        own = plan if index == 0 else _without_requests(plan)
        outcomes = checks_and_notes(checkpoint, replace(own, on_scan=partial(_note_scan, scans)))
        result.outcomes += [each for each in outcomes if getattr(each, "code", "") != "companion_not_read"]
        for found in (each for each in scans if not each.crc_errors):
            flaw = soundness.judge(result.save, checkpoint, found, index=index)
            result.was_scanned, result.flaw = True, result.flaw or flaw
            if flaw is not None and _is_unreported(flaw, result, plan):
                message = f"it has {flaw.detail}, unlike the saves before it"
                result.outcomes.append(Outcomes(checkpoint.path, "sound").failed(flaw.cause, message))


def _is_unreported(flaw: Flaw, result: _Result, plan: Plan) -> bool:
    """Whether only the comparison with earlier saves shows it."""
    if any(check.cause == flaw.cause for check in result.failures):
        return False
    return flaw.cause in ("zeroed", "missing_tensors") or (flaw.cause == "nonfinite" and not plan.allow_nonfinite)


def _without_requests(plan: Plan) -> Plan:
    return replace(
        plan,
        config=None,
        against=None,
        model=None,
        base=None,
        resumable=False,
        fingerprint=None,
        selection=DEFAULT_SELECTION,
    )


def _note_scan(scans: list[Scan], _: Checkpoint, found: Scan) -> None:
    scans.append(found)


def _excused(check: Check) -> Check:
    if check.cause not in ("nonfinite", "zeroed"):
        return check
    return replace(
        check, status="pass", cause=None, message=f"{check.message}, as in every save, so it is taken to be intended"
    )


def _of_unfinished(save: Entry, later: Sequence[Entry]) -> Check | Note:
    """A later save of the same series that has finished shows that this one is no longer in progress."""
    for each in later:
        if each.status == "complete" and each.series == save.series and each.kind == save.kind == "numbered":
            message = f"the save never finished ({save.why}), and the run went on to {each.path.name}"
            return Outcomes(save.path, "structure").failed(save.error.cause if save.error else "incomplete", message)
    return Note("not_checked", f"{save.path} was not checked, as it may still be being saved: {save.why}")


def _health(run: Run, results: Sequence[_Result]) -> RunHealth:
    last_sound = next((each.save for each in reversed(results) if not each.failures), None)
    bad = next((each for each in results if each.failures), None)
    if bad is None:
        return RunHealth(run.path, last_sound, None, None)
    fault = bad.flaw.detail if bad.flaw else bad.save.why or bad.failures[0].message
    return RunHealth(run.path, last_sound, bad.save, fault)
