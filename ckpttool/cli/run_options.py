"""The flags of the commands that work on run folders."""

from __future__ import annotations

import re
from typing import Any

import click

from ckpttool.cli.options import flag_group

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"(\d+(?:\.\d+)?)([smhdw])"


class Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Such as 90m, 2d or 1d12h, as seconds. A bare number is refused, since its unit would be a guess."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not re.fullmatch(f"0|({_PART})+", str(value)):
            self.fail(f"{value} is not a duration such as 30s, 90m, 12h, 2d or 1w", param, ctx)
        return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, str(value)))


ranking = flag_group("Ranking by a metric")
_finding = flag_group("If checkpoints or scores are not found")

run_argument = click.argument("run", default=".")
pattern_option = _finding(
    "--pattern",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Treat the matching files as one series, as in 'model_{step}.pt'. NAME can hold {step}, "
    "{epoch}, {date} and *.",
)
metrics_file_option = _finding(
    "--metrics-file", metavar="FILE", help="Read the scores from this CSV, JSON, JSON Lines or TensorBoard file."
)
metric_option = ranking(
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME",
    help="The metric to rank by (default: the one that the run recorded). "
    "Add :min or :max to say which way is better, as in val_loss:min.",
)
mode_option = ranking("--mode", type=click.Choice(["min", "max"]), help="Whether a low or a high score is better.")
