"""What a checkpoint's pickles would do in a loader that runs them. No outcome here says that a file is safe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpttool.model.checkpoint import Checkpoint, PickleUse
from ckpttool.model.phrases import plural, some
from ckpttool.model.pickle_names import allowing_line, is_familiar, runs_code
from ckpttool.ops.validate.results import Check, Outcomes


def check_calls(checkpoint: Checkpoint) -> Iterator[Check]:
    for use in checkpoint.pickles:
        if calls := use.dangerous:
            message = f"loading {use.path.name} with pickle would run code: {some(calls)}. Do not load it."
            yield Outcomes(checkpoint.path, "pickle").failed("runs_code", message, calls if calls[3:] else ())


def check_weights_only(outcomes: Outcomes, checkpoint: Checkpoint) -> Check:
    refused = [use for use in checkpoint.pickles if not use.loads_weights_only]
    if refused:
        worst_first = {use: sorted(use.refused, key=lambda n: (not runs_code(n), is_familiar(n))) for use in refused}
        reasons = [f"{use.path.name} ({some(names) or use.obstacle})" for use, names in worst_first.items()]
        message = f"torch.load(weights_only=True) refuses {some(reasons)}"
        return outcomes.failed("not_weights_only", message, _details(refused))
    for problem in checkpoint.problems:
        if problem.unreadable:
            raise problem.error
    if not checkpoint.pickles:
        return outcomes.passed("no pickle was read")
    return outcomes.passed(
        f"torch.load(weights_only=True) accepts everything in {plural(len(checkpoint.pickles), 'pickle')}"
    )


def _details(refused: Sequence[PickleUse]) -> Iterator[str]:
    names = sorted({name for use in refused for name in use.refused})
    yield from (f"{use.path}: {why}" for use in refused for why in (*use.dangerous, use.obstacle) if why)
    if unknown := [name for name in names if not is_familiar(name) and not runs_code(name)]:
        yield f"not known: {', '.join(unknown)}"
    if familiar := [name for name in names if is_familiar(name)]:
        yield f"familiar: {', '.join(familiar)}"
    if (line := allowing_line(names)) and not any(use.obstacle for use in refused):
        yield f"if you trust them all: {line}"
