"""The flags of every command that writes a checkpoint."""

from __future__ import annotations

from typing import Any, get_args

import click

from ckpttool.cli.options import Command, Pair, Size, with_options
from ckpttool.compute.cast import Overflow
from ckpttool.compute.transforms import Transform
from ckpttool.writers.bundle import Packaging, Target


def transform_options(command: Command) -> Command:
    """Passes `transform`."""

    def wrapper(
        dtype: Any,
        keep_dtype: Any,
        on_overflow: Any,
        densify: bool,
        dequantize: bool,
        tie: Any,
        transpose: Any,
        **rest: Any,
    ) -> Any:
        transform = Transform(
            densify=densify,
            dequantize=dequantize,
            transpose=transpose,
            tie=tie,
            dtype=dtype,
            keep_dtype=keep_dtype,
            on_overflow=on_overflow,
        )
        return command(transform=transform, **rest)

    overflow_help = "What to do with values too large for --dtype (default: refuse)."
    tie_help = "Add the name NEW for the tensor EXISTING (repeatable)."
    return with_options(
        command,
        wrapper,
        click.option("--dtype", metavar="T", help="Cast floats to this type, such as bfloat16 or float16."),
        click.option("--keep-dtype", multiple=True, metavar="GLOB", help="Do not cast what matches (repeatable)."),
        click.option("--on-overflow", type=click.Choice(get_args(Overflow)), default="refuse", help=overflow_help),
        click.option("--dequantize", is_flag=True, help="Write quantized weights as the floats that they stand for."),
        click.option("--densify", is_flag=True, help="Turn sparse and quantized tensors into plain ones."),
        click.option("--tie", multiple=True, type=Pair(), metavar="NEW=EXISTING", help=tie_help),
        click.option("--transpose", multiple=True, metavar="GLOB", help="Transpose what matches (repeatable)."),
    )


def output_options(command: Command) -> Command:
    """Passes `to`, `packaging`, `mapping`, `fit_to`, `force`, `verify` and `dry_run`, as `convert` names them."""

    def wrapper(metadata: Any, **rest: Any) -> Any:
        flags = {name: rest.pop(name) for name in ("config", "tokenizer", "max_shard_size", "tied", "keep_objects")}
        return command(packaging=Packaging(metadata=dict(metadata), **flags), **rest)

    to_help = "The format to write (default: what the output's extension says)."
    tied_help = "Store tied weights under every name, or once (default: all; for hf, once)."
    metadata_help = "Add to the safetensors metadata (repeatable)."
    return with_options(
        command,
        wrapper,
        click.option("--to", type=click.Choice(get_args(Target)), help=to_help),
        click.option(
            "--config", metavar="FILE", help="hf: the config.json, or a model folder with it and a tokenizer."
        ),
        click.option("--tokenizer", metavar="DIR", help="hf: take only the tokenizer from this folder."),
        click.option("--max-shard-size", type=Size(), help="hf: the most in one file (default: 5GB)."),
        click.option("--tied", type=click.Choice(["all", "once"]), help=tied_help),
        click.option("--metadata", multiple=True, type=Pair(), metavar="KEY=VALUE", help=metadata_help),
        click.option("--mapping", metavar="FILE", help="Apply the pairs that `diff --save-mapping` wrote."),
        click.option("--fit-to", metavar="REF", help="Rename, drop and fill in tensors, to load into REF's model."),
        click.option("--keep-objects", is_flag=True, help="Pickle objects as they were, not as plain data."),
        click.option("--force", is_flag=True, help="Replace an output that exists."),
        click.option("--verify", is_flag=True, help="Read the output back and compare every value."),
        click.option("--dry-run", is_flag=True, help="Show the names and the size that would result."),
    )
