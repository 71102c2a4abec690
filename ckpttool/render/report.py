"""What `report` wrote, and what it left out."""

from __future__ import annotations

from ckpttool.model.phrases import plural, some
from ckpttool.ops.report import Report
from ckpttool.render import units
from ckpttool.render.screen import Screen, Styled

_INDENT = 10


def show_report(screen: Screen, result: Report) -> None:
    screen.line(Styled("wrote ", "good"), Styled(str(result.path), "bold"), f": {units.size(result.bytes)}")
    screen.labelled(Styled("it says", "dim"), result.summary, _INDENT)
    for kind, place in ("metric", "the curves"), ("checkpoint", "the drift map"):
        if names := [each.name for each in result.omitted if each.kind == kind]:
            text = f"{plural(len(names), kind)}, from {place}: {some(names, 3)}"
            screen.labelled(Styled("left out", "dim"), text, _INDENT)
