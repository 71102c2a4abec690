from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.convert_options import conversion_options, writing
from ckpttool.cli.options import Subcommand, common_options, flag_group
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metrics_file_option, mode_option, pattern_option, ranking
from ckpttool.ops.convert.average import average
from ckpttool.render.convert import conversion_notes, show_conversion

_EXAMPLES = """
# Average three models
ckpttool average a.pt b.pt c.pt -o soup.safetensors
# Average the last five checkpoints of a run
ckpttool average runs/a --last 5 -o averaged.pt
# Average its three best into a Hugging Face folder
ckpttool average runs/a --best 3 --metric eval_loss -o mean/
"""
_averaging = flag_group("What to average")


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text} is not a list of numbers such as 1,2,3") from None


@click.command(
    "average", cls=Subcommand, short_help="Write the mean of several checkpoints' weights.", epilog=_EXAMPLES
)
@click.argument("sources", metavar="CKPT... | RUN", nargs=-1)
@_averaging("--last", type=click.IntRange(min=1), metavar="N", help="The N newest checkpoints of RUN.")
@_averaging("--best", type=click.IntRange(min=1), metavar="N", help="The N best checkpoints of RUN.")
@_averaging(
    "--weights",
    callback=_numbers,
    metavar="W,...",
    help="How much each checkpoint counts, as in 1,1,2. The order is that of the CKPTs, or oldest first for a RUN.",
)
@ranking("--metric", metavar="NAME", help="The metric that --best ranks by.")
@mode_option
@writing("-o", "--out", "destination", required=True, metavar="DST", help="Where to write the mean.")
@conversion_options
@pattern_option
@metrics_file_option
@common_options
def command(sources: tuple[str, ...], destination: str, output: Output, **arguments: Any) -> None:
    """Write the mean of the weights of several checkpoints. Name them one by one, or give a run folder with --last or
    --best.

    Sums are in float64. Integer tensors, such as counters, are copied from the newest checkpoint.
    """
    result = average(sources, destination, **arguments)
    output.notes(conversion_notes(result))
    output.result(result, show_conversion)
