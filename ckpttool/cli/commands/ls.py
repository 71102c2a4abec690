from __future__ import annotations

from functools import partial

import click

from ckpttool.cli.options import Subcommand, common_options, flag_group
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metrics_file_option, pattern_option, run_argument
from ckpttool.model.resources import Resources
from ckpttool.ops.listing import ls
from ckpttool.render.runs import show_listing

_EXAMPLES = """
# List one run
ckpttool ls runs/a
# Say how the checkpoints are named, and where their scores are
ckpttool ls runs/a --pattern 'model_{step}.pt' --metrics-file scores.csv
"""
_showing = flag_group("What to show")


@click.command(
    "ls", cls=Subcommand, short_help="List a run's checkpoints, with their steps and scores.", epilog=_EXAMPLES
)
@run_argument
@_showing("--all", "everything", is_flag=True, help="Show every checkpoint and every metric.")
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
    """List the checkpoints in the folder RUN, oldest first, with their steps and scores, and mark those that are
    incomplete or damaged.

    RUN defaults to the current folder. If it holds several runs, each is listed.
    """
    listing = ls(run, patterns=patterns, metrics_file=metrics_file, resources=resources)
    output.result(listing, partial(show_listing, everything=everything))
    output.notes(listing.notes)
