"""Prune plans, and what applying them did."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import groupby

from ckpttool.model.phrases import plural, some
from ckpttool.model.run import Doubt
from ckpttool.ops.listing import bytes_of
from ckpttool.ops.prune.plan import Deletion, Kept, NotStripped, PrunePlan
from ckpttool.ops.prune.rules import NO_RULE
from ckpttool.render import units
from ckpttool.render.screen import Screen, Styled, Table

_MOST_UNTOUCHED = 5


def show_plan(screen: Screen, plan: PrunePlan) -> None:
    verb = "trash" if plan.trash else "delete"
    doubtful = {e.path for doubt in plan.skipped if not isinstance(doubt, NotStripped) for e in doubt.entries}
    shown = (step for step in plan.steps if step.entry.path not in doubtful)
    for run, steps in groupby(shown, key=lambda step: step.entry.run):
        screen.line(Styled(str(run), "bold"))
        _show_steps(screen, list(steps), verb)
    _show_skipped(screen, plan.skipped)
    if plan.delete or plan.strip:
        counts = [f"keep {len(plan.keep):,}", *[f"{verb} {len(plan.delete):,}"] * bool(plan.delete)]
        counts += [f"strip {len(plan.strip):,} of those kept"] * bool(plan.strip)
        screen.line(Styled(f"Plan: {', '.join(counts)}{_effect(plan)}.", "bold"))
    else:
        screen.line(f"Nothing to delete: {plural(len(plan.keep), 'checkpoint')} kept.")
    _show_totals(screen, plan)


def _show_totals(screen: Screen, plan: PrunePlan) -> None:
    runs = {step.entry.run for step in plan.steps}
    if len(runs) > 1:
        total = bytes_of(step.entry for step in plan.steps)
        sizes = f"{units.size(total)} now, {units.size(total - plan.bytes)} afterwards"
        skipped = {entry.path: entry for doubt in plan.skipped for entry in doubt.entries}
        rest = f"; {len(skipped):,} skipped ({units.size(bytes_of(skipped.values()))})" * bool(skipped)
        screen.line(f"Total: {plural(len(runs), 'run')}, {plural(len(plan.steps), 'checkpoint')}, {sizes}{rest}.")


def _show_skipped(screen: Screen, skipped: Sequence[Doubt]) -> None:
    """The saves of a run that cannot be stripped for one reason share a line."""
    unstripped: dict[object, list[Doubt]] = {}
    for doubt in skipped:
        if isinstance(doubt, NotStripped):
            unstripped.setdefault((doubt.entries[0].run, doubt.cause), []).append(doubt)
        else:
            what = f"{doubt.path / doubt.series} ({len(doubt.entries):,}, {units.size(doubt.bytes)})"
            screen.labelled(Styled("skipped", "warn"), f"{what}: {doubt.why}")
    for first, *others in unstripped.values():
        what = f"{first.path}" + f" and {len(others):,} more" * bool(others)
        screen.labelled(Styled("skipped", "warn"), f"{what}, not stripped: {first.why}")


def _show_steps(screen: Screen, steps: Sequence[Kept | Deletion], verb: str) -> None:
    rows = []
    for is_untouched, group in groupby(steps, key=_is_untouched):
        stretch = list(group)
        if is_untouched and len(stretch) > _MOST_UNTOUCHED:
            first, *between, last = stretch
            size = units.size(bytes_of(step.entry for step in between))
            rest = [Styled("keep", "good"), Styled(f"{len(between):,} more", "dim"), "", size, ""]
            rows += [_row(first, verb), rest, _row(last, verb)]
        else:
            rows += [_row(step, verb) for step in stretch]
    screen.table(Table(None, rows, right=(2, 3), name=1, remark=True, indent=2))
    trainings = [each for each in dict.fromkeys(step.training for step in steps) if each and each.saves[1:]]
    for training in trainings:
        span = f"{training.saves[0].name} to {training.saves[-1].name}" if trainings[1:] else training.series
        evidence = f"{training.evidence.level}: {training.evidence.reason}"
        screen.line("  ", Styled(f"{span}: one training ({evidence})", "dim"), indent=4)


def _is_untouched(step: Kept | Deletion) -> bool:
    """Rows like this, by the dozen, would hide the one broken save that goes."""
    return isinstance(step, Kept) and step.reasons == (NO_RULE,) and not (step.strip or step.not_stripped)


def _row(step: Kept | Deletion, verb: str) -> list[str]:
    action, reason = _action(step, verb)
    return [action, step.entry.name, units.counter(step.entry.position), units.size(step.entry.bytes), reason]


def _action(step: Kept | Deletion, verb: str) -> tuple[str, str]:
    if isinstance(step, Deletion):
        companions = [os.path.relpath(str(each.path), str(step.entry.run)) for each in step.entry.companions]
        return Styled(verb, "bad"), step.entry.why or f"with {some(companions)}" * bool(companions)
    if step.strip is not None:
        return Styled("strip", "warn"), "; ".join((f"frees {units.size(step.strip.bytes)}", *step.reasons))
    return Styled("keep", "good"), "; ".join(step.reasons)


def show_applied(screen: Screen, plan: PrunePlan) -> None:
    done = [f"{'moved' if plan.trash else 'deleted'} {plural(len(plan.delete), 'checkpoint')}"] * bool(plan.delete)
    done += [f"stripped {plural(len(plan.strip), 'checkpoint')}"] * bool(plan.strip)
    screen.line(f"{' and '.join(done).capitalize()}{_effect(plan)}.")


def _effect(plan: PrunePlan) -> str:
    if plan.trash is None:
        return f", freeing {units.size(plan.bytes)}"
    return f" ({units.size(plan.bytes)}){', with the originals moved' * bool(plan.strip)} to {plan.trash}"
