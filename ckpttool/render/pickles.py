"""The lines of an inspection that say what its pickles name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpttool.model.checkpoint import PickleUse
from ckpttool.model.phrases import some
from ckpttool.model.pickle_names import allowing_line, is_familiar, runs_code
from ckpttool.render.screen import Styled

# Every torch file names these, so they say nothing about this one.
_TENSOR_PLUMBING = ("torch._utils._rebuild_", "collections.OrderedDict", "_codecs.encode")


def dangerous_calls(pickles: Sequence[PickleUse], most: int) -> Iterator[str]:
    for use in pickles:
        if use.dangerous:
            yield Styled(f"loading {use.path.name} with pickle would run {some(use.dangerous, most)}", "bad")


def pickle_lines(pickles: Sequence[PickleUse], most: int, everything: bool) -> Iterator[tuple[str, str]]:
    """Each with its label. The names that are not known come before the familiar ones."""
    if not pickles:
        return
    refused = sorted({name for use in pickles for name in use.refused}, key=lambda n: (n.startswith("numpy"), n))
    strange = sorted((name for name in refused if not is_familiar(name)), key=lambda name: not runs_code(name))
    quiet = some(_familiar_names(pickles, refused, everything), most - 1)
    if not strange:
        yield "pickle", Styled(f"{quiet or 'only tensors and plain data'}; {_verdict(pickles)}", "dim")
    else:
        yield "pickle", Styled(f"{some([f'{name} (!)' for name in strange], 2 * most)}; {_verdict(pickles)}", "warn")
        yield "familiar", Styled(quiet, "dim")
    line = None if any(use.obstacle for use in pickles) else allowing_line(refused)
    if line and (everything or strange):
        is_short = len(refused) <= 2 * most
        yield "if trusted", line if is_short else "--all gives the add_safe_globals line that would load them"


def _familiar_names(pickles: Sequence[PickleUse], refused: Sequence[str], everything: bool) -> list[str]:
    allowed = sorted({name for use in pickles for name in use.names}.difference(refused))
    notable = [n for n in allowed if everything or not (n.startswith(_TENSOR_PLUMBING) or n.endswith("Storage"))]
    return [*(f"{name} (!)" for name in refused if is_familiar(name)), *notable]


def _verdict(pickles: Sequence[PickleUse]) -> str:
    failing = [use for use in pickles if not use.loads_weights_only]
    if not failing:
        return "torch.load(weights_only=True) allows these"
    which = some([use.path.name for use in failing], 3) if len(pickles) > 1 else "it"
    reason = "for the names marked (!)" if any(use.refused for use in failing) else f"because {failing[0].obstacle}"
    return f"torch.load(weights_only=True) refuses {which} {reason}"
