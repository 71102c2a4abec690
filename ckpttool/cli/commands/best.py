from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ckpttool.cli.convert_options import output_options, transform_options
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import common_options, renaming_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metric_option, metrics_file_option, mode_option, pattern_option, run_argument
from ckpttool.model.history import Mode
from ckpttool.model.resources import Resources
from ckpttool.ops.latest_best import Picks, best
from ckpttool.render.runs import show_paths, show_ranking
from ckpttool.render.screen import Screen

if TYPE_CHECKING:
    from ckpttool.ops.convert.extract import Extraction

_WITHOUT_OUT = {
    "run", "metrics", "mode", "top", "min_step", "patterns", "metrics_file", "as_json", "jobs", "max_memory", "debug",
}  # fmt: skip


@click.command("best", short_help="Print the path of the best checkpoint, or extract it.")
@run_argument
@metric_option
@mode_option
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Rank the N best.")
@click.option("--min-step", type=float, metavar="STEP", help="Ignore the checkpoints before this step.")
@pattern_option
@metrics_file_option
@click.option("--out", "-o", metavar="DST", help="Convert the winner to here; with several metrics, a folder.")
@output_options
@lora_options
@selection_options
@renaming_options
@transform_options
@common_options
def command(
    run: str,
    metrics: tuple[str, ...],
    mode: Mode | None,
    top: int | None,
    min_step: float | None,
    patterns: tuple[str, ...],
    metrics_file: str | None,
    out: str | None,
    output: Output,
    resources: Resources,
    **conversion: Any,
) -> int:
    """Print the path of the best checkpoint in RUN, or in all the runs under it. Exits 1 if there is none.

    The metric and its direction are those that the run recorded, unless given. The flags from --to to --transpose
    are those of convert, and go with --out.

    \b
    Examples:
      ckpttool best runs/a
      ckpttool best sweep --metric eval_f1 --top 5
      ckpttool best runs/a --out model.safetensors --dtype bfloat16
      ckpttool best runs/a --metric val_loss:min --metric val_acc:max -o best/
    """
    if out is None:
        _refuse_conversion_flags(click.get_current_context())
    picks = best(
        run,
        metric=metrics,
        mode=mode,
        top=top or 1,
        min_step=min_step,
        patterns=patterns,
        metrics_file=metrics_file,
        resources=resources,
    )
    output.notes(picks.notes)
    if out is None:
        output.result(picks, show_ranking if top or len(metrics) > 1 else show_paths)
    else:
        _extract(picks, out, output, resources=resources, **conversion)
    return 0 if picks.found else 1


def _refuse_conversion_flags(context: click.Context) -> None:
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if is_given and option.name not in _WITHOUT_OUT:
            raise click.UsageError(f"{option.opts[0]} does nothing without --out", context)


def _extract(picks: Picks, out: str, output: Output, **arguments: Any) -> None:
    from ckpttool.ops.convert.extract import extract
    from ckpttool.render.convert import conversion_notes, show_conversion

    def show(screen: Screen, extraction: Extraction) -> None:
        for conversion in extraction.conversions:
            show_conversion(screen, conversion)

    result = extract(picks, out, **arguments)
    output.notes(dict.fromkeys(note for conversion in result.conversions for note in conversion_notes(conversion)))
    output.result(result, show)
