from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.diff_options import allow_option, atol_option, max_rel_l2_option, rtol_option
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import common_options, renaming_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import metrics_file_option, mode_option, pattern_option
from ckpttool.ops.report import report
from ckpttool.render.report import show_report


@click.command("report", short_help="Write an HTML page on a run, or on two checkpoints.")
@click.argument("a", default=".", metavar="[RUN | A B]")
@click.argument("b", required=False, metavar="")
@click.option("-o", "--out", "destination", required=True, metavar="FILE.html", help="The page to write.")
@click.option("--force", is_flag=True, help="Replace a page that exists.")
@click.option("--drift", is_flag=True, help="For a run: read the weights, and map how each layer moved.")
@click.option("--metric", metavar="NAME[:min|max]", help="For a run: the metric that marks the best checkpoint.")
@mode_option
@pattern_option
@metrics_file_option
@atol_option
@rtol_option
@max_rel_l2_option
@allow_option
@lora_options
@selection_options
@renaming_options
@common_options
def command(output: Output, **arguments: Any) -> None:
    """Write one HTML file that works offline: on the run folder RUN, or on how checkpoint B differs from A.

    Exits 0 once the page is written, whatever it says. The flags from --atol to --merge-lora are those of diff.
    Needs the extra ckpttool[report].

    \b
    Examples:
      ckpttool report runs/a -o run.html --drift
      ckpttool report base/ finetuned/ -o change.html
      ckpttool report run@1000 run@best -o change.html --select '*.mlp.*' --force
    """
    result = report(**arguments)
    output.result(result, show_report)
