from __future__ import annotations

from functools import partial
from typing import Any, get_args

import click

from ckpttool.cli.diff_files import comparing, files_option
from ckpttool.cli.diff_options import tolerance_options
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import Subcommand, common_options, printing, renaming_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.ops.diff import diff
from ckpttool.ops.diff.records import Matching
from ckpttool.render.diff import DEFAULT_TOP, diff_markdown, show_diff

_EXAMPLES = """
# What did fine-tuning change?
ckpttool diff base/ finetuned/
# Did the export keep the weights, apart from names and dtype?
ckpttool diff model.pt exported/ --allow rename,cast
# Is each quantized weight within 10% of the original?
ckpttool diff original/ q4.gguf --max-rel-l2 0.1 --allow rename,cast
"""


@click.command(
    "diff", cls=Subcommand, short_help="Say whether two checkpoints hold the same weights.", epilog=_EXAMPLES
)
@click.argument("a")
@click.argument("b")
@tolerance_options
@comparing("--quick", is_flag=True, help="Stop at the first difference.")
@comparing(
    "--match",
    type=click.Choice(get_args(Matching)),
    default="names",
    help="How to pair tensors (default: names). With values, also pair those whose names differ, "
    "even if they were transposed, reshaped or cast.",
)
@comparing(
    "--save-mapping", metavar="FILE", help="Save the pairs that `--match values` found, for `convert --mapping`."
)
@comparing("--force", is_flag=True, help="Let --save-mapping replace its file.")
@selection_options
@renaming_options
@lora_options
@printing(
    "--top", type=click.IntRange(min=1), metavar="N", help=f"Show the N largest changes (default: {DEFAULT_TOP})."
)
@printing("--all", "everything", is_flag=True, help="List every tensor and every change, each in its own row.")
@printing("--markdown", is_flag=True, help="Print Markdown, for a CI summary or a pull request.")
@common_options
@files_option
def command(top: int | None, everything: bool, markdown: bool, output: Output, **arguments: Any) -> int:
    """Say whether checkpoints A and B hold the same weights, and what changed if not. They can be in different formats.

    Exits 0 if they are the same, and 1 if they differ. Only the model's weights count, unless you add `--include all`:
    then the optimizer, step, scores and config count too.
    """
    output.require_no_json(markdown)
    result = diff(**arguments)
    if markdown:
        output.markdown(diff_markdown(result, top, everything))
    else:
        output.result(result, partial(show_diff, top=top, everything=everything))
    return 0 if result else 1
