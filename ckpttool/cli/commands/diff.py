from __future__ import annotations

from functools import partial
from typing import Any, get_args

import click

from ckpttool.cli.diff_files import files_option
from ckpttool.cli.diff_options import allow_option, atol_option, max_rel_l2_option, rtol_option
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import common_options, renaming_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.ops.diff import diff
from ckpttool.ops.diff.records import Matching
from ckpttool.render.diff import DEFAULT_TOP, diff_markdown, show_diff


@click.command("diff", short_help="Compare two checkpoints by value.")
@click.argument("a")
@click.argument("b")
@atol_option
@rtol_option
@max_rel_l2_option
@allow_option
@click.option(
    "--match",
    type=click.Choice(get_args(Matching)),
    default="names",
    help="With values, also pair tensors whose names differ, even if transposed, reshaped or cast.",
)
@click.option("--save-mapping", metavar="FILE", help="Write the pairs of --match values, for `convert --mapping`.")
@click.option("--force", is_flag=True, help="Replace the file of --save-mapping if it exists.")
@click.option("--quick", is_flag=True, help="Stop at the first difference.")
@click.option(
    "--top", type=click.IntRange(min=1), metavar="N", help=f"Largest changes to show (default: {DEFAULT_TOP})."
)
@click.option("--all", "everything", is_flag=True, help="List every tensor and every other change, unfolded.")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a CI summary or a pull request.")
@lora_options
@selection_options
@renaming_options
@common_options
@files_option
def command(top: int | None, everything: bool, markdown: bool, output: Output, **arguments: Any) -> int:
    """Say whether checkpoints A and B hold the same weights, in any two formats, and what changed if not.

    Exits 0 if they are identical, close (within the tolerances) or equivalent in a way that --allow names, and 1 if
    they differ. Step, metrics and config count only under --include all.

    \b
    Examples:
      ckpttool diff base/ finetuned/
      ckpttool diff model.pt exported/ --allow rename,cast
      ckpttool diff original/ model-Q4_K_M.gguf --max-rel-l2 0.1 --allow rename,cast
      ckpttool diff model/ model.onnx --match values --allow rename
      ckpttool diff runs/ s3://bucket/runs --files
      ckpttool diff run@1000 run@latest --select '*.mlp.*' --top 20
      ckpttool diff first.ckpt resumed.ckpt --include all --atol 1e-6 --quick
    """
    output.require_no_json(markdown)
    result = diff(**arguments)
    if markdown:
        output.markdown(diff_markdown(result, top, everything))
    else:
        output.result(result, partial(show_diff, top=top, everything=everything))
    return 0 if result else 1
