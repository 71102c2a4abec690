from __future__ import annotations

import click

from ckpttool.cli.options import common_options
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import pattern_option, run_argument
from ckpttool.model.resources import Resources
from ckpttool.ops.latest_best import latest
from ckpttool.render.runs import show_paths


@click.command("latest", short_help="Print the path of the newest complete checkpoint.")
@run_argument
@click.option("--valid", is_flag=True, help="Read the values too, and print the newest sound checkpoint.")
@pattern_option
@common_options
def command(run: str, valid: bool, patterns: tuple[str, ...], output: Output, resources: Resources) -> int:
    """Print the path of RUN's newest complete checkpoint, preferring one that can be resumed from.

    Exits 1 if there is none, or no such folder.

    \b
    Examples:
      ckpttool latest runs/a
      python train.py --resume "$(ckpttool latest --valid runs/a)"
    """
    picks = latest(run, valid=valid, patterns=patterns, resources=resources)
    output.notes(picks.notes)
    output.result(picks, show_paths)
    return 0 if picks.found else 1
