"""Before anything is deleted: reading what stays in its place, and deciding again if that is not sound."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpttool.model.notes import Note
from ckpttool.model.run import Entry
from ckpttool.ops.prune.decision import Case, Decision, decide
from ckpttool.ops.soundness import Flaw, Soundness

_FLAWS_NOTED = 3


def verified(case: Case, soundness: Soundness) -> tuple[Case, Decision]:
    """The case with all that the reading showed, and a decision that relies on sound saves only."""
    notes: list[Note] = []
    while True:
        decision = decide(case)
        flaws = [(save, flaw) for save in decision.relied_on if (flaw := soundness.flaw_of(save))]
        if not flaws:
            return case, replace(decision, warnings=(*decision.warnings, *notes[:_FLAWS_NOTED]))
        for save, flaw in {s.path: (s, f) for first in flaws for s, f in _tail(case, *first, soundness)}.values():
            notes.append(Note(flaw.cause, f"{save.path} does not pass a full read: {flaw.detail}"))
            case = _knowing(case, save, flaw)


def _tail(case: Case, save: Entry, flaw: Flaw, soundness: Soundness) -> Iterator[tuple[Entry, Flaw]]:
    """A training that has diverged stays so. Reading back to its last sound save spares deciding once for each."""
    yield save, flaw
    line = training.saves if (training := case.trainings.get(save.path)) and flaw.error is None else ()
    place = next((index for index, each in enumerate(line) if each.path == save.path), 0)
    for earlier in reversed(line[:place]):
        if earlier.path in case.ruined or (found := soundness.flaw_of(earlier)) is None or found.error is not None:
            return
        yield earlier, found


def _knowing(case: Case, save: Entry, flaw: Flaw) -> Case:
    if flaw.error is None:
        return replace(case, ruined={**case.ruined, save.path: flaw.detail})
    damaged = replace(
        save, status="damaged", why=flaw.detail, error=flaw.error, resumable=False, has_weights=flaw.has_weights
    )
    entries = tuple(damaged if each.path == save.path else each for each in case.run.entries)
    return replace(case, run=replace(case.run, entries=entries))
