"""The flags of the commands that work on run folders."""

from __future__ import annotations

import re
from typing import Any

import click

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"(\d+(?:\.\d+)?)([smhdw])"


class Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Such as 90m, 2d or 1d12h, as seconds. A bare number is refused, since its unit would be a guess."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not re.fullmatch(f"0|({_PART})+", str(value)):
            self.fail(f"{value} is not a duration such as 30s, 90m, 12h, 2d or 1w", param, ctx)
        return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, str(value)))


run_argument = click.argument("run", default=".")
pattern_option = click.option(
    "--pattern",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="A series whose names do not say what they count, such as 'model_{step}.pt' (repeatable).",
)
metrics_file_option = click.option(
    "--metrics-file", metavar="FILE", help="Scores by step or epoch, as CSV, JSON, JSON Lines or an event file."
)
metric_option = click.option(
    "--metric", "metrics", multiple=True, metavar="NAME[:min|max]", help="The metric to rank by (repeatable)."
)
mode_option = click.option("--mode", type=click.Choice(["min", "max"]), help="Whether low or high is better.")
