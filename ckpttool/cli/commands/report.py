from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.diff_options import tolerance_options
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import Subcommand, common_options, flag_group, renaming_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metrics_file_option, mode_option, pattern_option, ranking
from ckpttool.ops.report import report
from ckpttool.render.report import show_report

_EXAMPLES = """
# Chart a run's scores, and how each layer moved
ckpttool report runs/a -o run.html --drift
# Show what fine-tuning changed
ckpttool report base/ finetuned/ -o change.html
"""
_page = flag_group("The page")


@click.command(
    "report", cls=Subcommand, short_help="Write an HTML page on a run, or on two checkpoints.", epilog=_EXAMPLES
)
@click.argument("a", default=".", metavar="[RUN | A B]")
@click.argument("b", required=False, metavar="")
@_page("-o", "--out", "destination", required=True, metavar="FILE.html", help="Where to write the page.")
@_page("--force", is_flag=True, help="Replace the page if it exists.")
@_page("--drift", is_flag=True, help="For a run: read the weights, and chart how each layer moved.")
@ranking(
    "--metric",
    metavar="NAME",
    help="For a run: the metric that picks the best checkpoint, as in val_loss or val_loss:min.",
)
@mode_option
@tolerance_options
@selection_options
@renaming_options
@lora_options
@pattern_option
@metrics_file_option
@common_options
def command(output: Output, **arguments: Any) -> None:
    """Write one HTML file that works offline. It shows the run folder RUN, or how checkpoint B differs from A.

    RUN defaults to the current folder. Exits 0 once the page is written, whatever it says. Needs the report
    extra.
    """
    result = report(**arguments)
    output.result(result, show_report)
