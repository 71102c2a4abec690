from __future__ import annotations

import click

from ckpttool.cli.options import common_options
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metric_option, metrics_file_option, mode_option, pattern_option, run_argument
from ckpttool.model.history import Mode
from ckpttool.model.resources import Resources
from ckpttool.ops.picking import best
from ckpttool.render.runs import show_paths, show_ranking


@click.command("best", short_help="Print the path of the best checkpoint, or extract it.")
@run_argument
@metric_option
@mode_option
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Rank the N best.")
@click.option("--min-step", type=float, metavar="STEP", help="Ignore the checkpoints before this step.")
@pattern_option
@metrics_file_option
@common_options
def command(
    run: str,
    metrics: tuple[str, ...],
    mode: Mode | None,
    top: int | None,
    min_step: float | None,
    patterns: tuple[str, ...],
    metrics_file: str | None,
    output: Output,
    resources: Resources,
) -> int:
    """Print the path of the best checkpoint under RUN."""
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
    output.result(picks, show_ranking if top or len(metrics) > 1 else show_paths)
    return 0 if picks.found else 1
