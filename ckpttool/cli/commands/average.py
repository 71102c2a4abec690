from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.convert_options import output_options, transform_options
from ckpttool.cli.options import common_options, renaming_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metrics_file_option, pattern_option
from ckpttool.ops.convert.average import average
from ckpttool.render.convert import conversion_notes, show_conversion


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text} is not a list of numbers such as 1,2,3") from None


@click.command("average", short_help="Write the mean of several checkpoints' weights.")
@click.argument("sources", metavar="CKPT... | RUN", nargs=-1)
@click.option("-o", "--out", "destination", required=True, metavar="DST", help="Where to write the mean.")
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Average the run's N newest checkpoints.")
@click.option("--best", type=click.IntRange(min=1), metavar="N", help="Average the run's N best checkpoints.")
@click.option("--metric", metavar="M", help="The metric that --best ranks by.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Whether its low or its high values are best.")
@pattern_option
@metrics_file_option
@click.option("--weights", callback=_numbers, metavar="W,...", help="One for each, as given or oldest first.")
@output_options
@selection_options
@renaming_options
@transform_options
@common_options
def command(sources: tuple[str, ...], destination: str, output: Output, **arguments: Any) -> None:
    """Write the mean of the weights of several checkpoints, summed in float64. Integer buffers are the newest one's.

    \b
    Examples:
      ckpttool average a.pt b.pt c.pt -o soup.safetensors
      ckpttool average run --last 5 -o averaged.pt
      ckpttool average run --best 3 --metric val_loss --weights 1,1,2 -o mean/
    """
    result = average(sources, destination, **arguments)
    output.notes(conversion_notes(result))
    output.result(result, show_conversion)
