from __future__ import annotations

from functools import partial

import click

from ckpttool.cli.options import Subcommand, common_options, flag_group
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import pattern_option
from ckpttool.model.resources import Resources
from ckpttool.ops.du.operation import du
from ckpttool.render.du import show_usage

_EXAMPLES = """
# Which runs take the most space?
ckpttool du runs
# Also find models that are stored twice
ckpttool du runs exports --duplicates
"""
_showing = flag_group("What to show")


@click.command("du", cls=Subcommand, short_help="Show what takes the space, and what could be freed.", epilog=_EXAMPLES)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@_showing("--duplicates", is_flag=True, help="Also find checkpoints with the same weights, in any format.")
@_showing("--all", "everything", is_flag=True, help="Show every run and every group of duplicates.")
@pattern_option
@common_options
def command(
    paths: tuple[str, ...],
    duplicates: bool,
    everything: bool,
    patterns: tuple[str, ...],
    output: Output,
    resources: Resources,
) -> None:
    """Show the runs under each PATH, largest first, and how much `ckpttool prune` could free. Nothing is changed.

    PATH defaults to the current folder.
    """
    usage = du(paths, duplicates=duplicates, patterns=patterns, resources=resources)
    output.result(usage, partial(show_usage, everything=everything))
    output.notes(usage.notes)
