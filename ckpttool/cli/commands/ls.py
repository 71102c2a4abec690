from __future__ import annotations

from functools import partial

import click

from ckpttool.cli.options import common_options
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metrics_file_option, pattern_option, run_argument
from ckpttool.model.resources import Resources
from ckpttool.ops.listing import ls
from ckpttool.render.runs import show_listing


@click.command("ls", short_help="List a run's checkpoints.")
@run_argument
@click.option("--all", "everything", is_flag=True, help="Show every checkpoint and every metric.")
@pattern_option
@metrics_file_option
@common_options
def command(
    run: str,
    everything: bool,
    patterns: tuple[str, ...],
    metrics_file: str | None,
    output: Output,
    resources: Resources,
) -> None:
    """List the checkpoints under RUN, oldest first, with their scores and whether each is whole.

    \b
    Examples:
      ckpttool ls runs/a
      ckpttool ls runs/a --pattern 'model_{step}.pt' --metrics-file scores.csv
    """
    listing = ls(run, patterns=patterns, metrics_file=metrics_file, resources=resources)
    output.result(listing, partial(show_listing, everything=everything))
    output.notes(listing.notes)
