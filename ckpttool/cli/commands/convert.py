from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.convert_options import conversion_options
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import Subcommand, common_options
from ckpttool.cli.output import Output
from ckpttool.ops.convert.operation import convert
from ckpttool.render.convert import conversion_notes, show_conversion

_EXAMPLES = """
# Write model.safetensors beside model.pt
ckpttool convert model.pt --to safetensors
# Halve the size, and remove the module. prefix that DDP added
ckpttool convert model.pt small.safetensors --dtype bfloat16 --unwrap
# Merge a run's best LoRA adapter into its base, for from_pretrained
ckpttool convert runs/a@best release/ --to hf --merge-lora
"""


@click.command("convert", cls=Subcommand, short_help="Write a checkpoint in another format or dtype.", epilog=_EXAMPLES)
@click.argument("source", metavar="[SRC", default=".")
@click.argument("destination", metavar="[DST]]", required=False)
@conversion_options
@lora_options
@common_options
def command(source: str, destination: str | None, output: Output, **arguments: Any) -> None:
    """Write the model's weights in the checkpoint SRC to DST, in another format. To keep the optimizer and the rest
    of the training state too, add `--include all`.

    Values are copied bit for bit unless a flag changes them, and DST appears only once it is complete. SRC defaults
    to the current folder, and DST to a name beside SRC.
    """
    result = convert(source, destination, **arguments)
    output.notes(conversion_notes(result))
    output.result(result, show_conversion)
