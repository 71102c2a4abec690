from __future__ import annotations

import click

from ckpttool.cli.options import Subcommand, common_options, flag_group
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import pattern_option, run_argument
from ckpttool.model.resources import Resources
from ckpttool.ops.latest_best import latest
from ckpttool.render.runs import show_paths

_EXAMPLES = """
# Which checkpoint is the newest?
ckpttool latest runs/a
# Resume from the newest one that has no NaN and no damage
python train.py --resume "$(ckpttool latest --valid runs/a)"
"""
_checking = flag_group("What to check")


@click.command(
    "latest", cls=Subcommand, short_help="Print the path of the checkpoint to resume from.", epilog=_EXAMPLES
)
@run_argument
@_checking(
    "--valid",
    is_flag=True,
    help="Read the values too, and pass over checkpoints with a failed checksum, or with new NaN, "
    "Inf or zeroed weights.",
)
@pattern_option
@common_options
def command(run: str, valid: bool, patterns: tuple[str, ...], output: Output, resources: Resources) -> int:
    """Print the path of the newest complete checkpoint in the folder RUN. One with optimizer state is preferred, so
    that training can resume from it.

    RUN defaults to the current folder. Exits 1 if there is no such checkpoint, or no such folder.
    """
    picks = latest(run, valid=valid, patterns=patterns, resources=resources)
    output.notes(picks.notes)
    output.result(picks, show_paths)
    return 0 if picks.found else 1
