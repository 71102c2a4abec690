from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.convert_options import output_options, transform_options
from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import common_options, renaming_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.ops.convert.operation import convert
from ckpttool.render.convert import conversion_notes, show_conversion


@click.command("convert", short_help="Write a checkpoint in another format.")
@click.argument("source", metavar="[SRC", default=".")
@click.argument("destination", metavar="[DST]]", required=False)
@output_options
@lora_options
@selection_options
@renaming_options
@transform_options
@common_options
def command(source: str, destination: str | None, output: Output, **arguments: Any) -> None:
    """Write the model in SRC to DST, which defaults to a name beside SRC. Values are streamed bit for bit, and DST
    appears only once it is complete.

    \b
    Examples:
      ckpttool convert model.pt --to safetensors
      ckpttool convert run@best release/ --to hf --config config.json
      ckpttool convert model.pt small.safetensors --unwrap --dtype bfloat16
      ckpttool convert my-model/ resharded/ --to hf --max-shard-size 2GB
      ckpttool convert run@best ship/ --to hf --merge-lora --dtype bfloat16
      ckpttool convert model-Q4_K_M.gguf plain/ --to hf --dequantize
      ckpttool convert old.pt new.pt --fit-to fresh.pt
      ckpttool convert model.keras ported.pt --mapping keras-to-torch.json
      ckpttool convert last.pt last.safetensors --include all --verify
    """
    result = convert(source, destination, **arguments)
    output.notes(conversion_notes(result))
    output.result(result, show_conversion)
