from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ckpttool.cli.convert_options import conversion_options, writing
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import Subcommand, common_options, typed_flag
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import (
    metric_option,
    metrics_file_option,
    mode_option,
    pattern_option,
    ranking,
    run_argument,
)
from ckpttool.model.errors import usage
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

_EXAMPLES = """
# Which checkpoint has the best score?
ckpttool best runs/a
# Rank the five best checkpoints of a sweep
ckpttool best sweep --metric eval_f1 --top 5
# Export the best checkpoint's weights
ckpttool best runs/a --out model.safetensors --dtype bfloat16
"""


@click.command(
    "best", cls=Subcommand, short_help="Print the path of the best checkpoint, or export it.", epilog=_EXAMPLES
)
@run_argument
@metric_option
@mode_option
@ranking("--top", type=click.IntRange(min=1), metavar="N", help="List the N best, with their scores.")
@ranking("--min-step", type=float, metavar="STEP", help="Ignore the checkpoints before this step.")
@pattern_option
@metrics_file_option
@writing(
    "--out",
    "-o",
    metavar="DST",
    help="Convert the best checkpoint, and write it here. With several metrics, DST is a folder.",
)
@conversion_options
@lora_options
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
    """Print the path of the checkpoint with the best score in the folder RUN, or in all the runs under it.

    With --out, also export it as `ckpttool convert` would. The flags about tensors and writing need --out.

    RUN defaults to the current folder. Exits 1 if there is no best checkpoint.
    """
    if out is None and (flag := typed_flag(except_for=_WITHOUT_OUT)):
        raise usage(f"{flag} does nothing without --out", "Add --out DST to export the best checkpoint")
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


def _extract(picks: Picks, out: str, output: Output, **arguments: Any) -> None:
    from ckpttool.ops.convert.extract import extract
    from ckpttool.render.convert import conversion_notes, show_conversion

    def show(screen: Screen, extraction: Extraction) -> None:
        for conversion in extraction.conversions:
            show_conversion(screen, conversion)

    result = extract(picks, out, **arguments)
    output.notes(dict.fromkeys(note for conversion in result.conversions for note in conversion_notes(conversion)))
    output.result(result, show)
