"""The flags of every command that writes a checkpoint."""

from __future__ import annotations

from typing import Any, get_args

import click

from ckpttool.cli.options import Command, Pair, Size, flag_group, renaming_options, selection_options, with_options
from ckpttool.compute.cast import Overflow
from ckpttool.compute.transforms import Transform
from ckpttool.writers.bundle import Packaging, Target

writing = flag_group("Writing a checkpoint")
_changing = flag_group("Changing the tensors")
_hf = flag_group("Hugging Face folders (--to hf)")
_fitting = flag_group("Fitting to another model")
_storing = flag_group("How the output is stored")

_TRANSFORM = ("dtype", "keep_dtype", "on_overflow", "densify", "dequantize", "tie", "transpose")
_PACKAGING = ("config", "tokenizer", "max_shard_size", "tied", "keep_objects")


def conversion_options(command: Command) -> Command:
    """Passes the arguments of `convert` but for its paths and its LoRA base, under the same names."""

    def wrapper(metadata: Any, **rest: Any) -> Any:
        packaging = Packaging(metadata=dict(metadata), **{name: rest.pop(name) for name in _PACKAGING})
        transform = Transform(**{name: rest.pop(name) for name in _TRANSFORM})
        return command(packaging=packaging, transform=transform, **rest)

    return with_options(
        command,
        wrapper,
        writing(
            "--to",
            type=click.Choice(get_args(Target)),
            help="The format to write; hf is a Hugging Face folder (default: what the output's extension says).",
        ),
        writing("--dry-run", is_flag=True, help="Show what would be written, and write nothing."),
        writing("--force", is_flag=True, help="Replace the output if it exists."),
        writing("--verify", is_flag=True, help="Read the output back and compare every value."),
        _changing("--dtype", metavar="DTYPE", help="Cast floats to this type, such as bfloat16 or float16."),
        _changing("--keep-dtype", multiple=True, metavar="GLOB", help="Do not cast the tensors whose names match."),
        _changing(
            "--on-overflow",
            type=click.Choice(get_args(Overflow)),
            default="refuse",
            help="If a value is too large for --dtype: stop (the default), "
            "write the largest value that fits, or do as torch does.",
        ),
        _changing("--dequantize", is_flag=True, help="Turn quantized weights into plain floats."),
        _changing("--densify", is_flag=True, help="Like --dequantize, and make sparse tensors dense too."),
        _changing("--transpose", multiple=True, metavar="GLOB", help="Transpose the matrices whose names match."),
        _changing(
            "--tie",
            multiple=True,
            type=Pair(),
            metavar="NEW=EXISTING",
            help="Give the tensor EXISTING a second name, NEW.",
        ),
        selection_options,
        renaming_options,
        _hf(
            "--config",
            metavar="FILE",
            help="Use this config.json. Given a model folder, use its config and its tokenizer.",
        ),
        _hf("--tokenizer", metavar="DIR", help="Use the tokenizer in this folder."),
        _hf("--max-shard-size", type=Size(), help="Split the weights into files of at most this size (default: 5GB)."),
        _fitting(
            "--fit-to",
            metavar="CKPT",
            help="Rename, drop and fill in tensors, so that the output loads into the same model as CKPT does.",
        ),
        _fitting(
            "--mapping",
            metavar="FILE",
            help="Rename and rearrange tensors as this file says. `diff --save-mapping` writes it.",
        ),
        _storing(
            "--tied",
            type=click.Choice(["all", "once"]),
            help="Store tied weights under all their names, or once (default: all, but once for hf).",
        ),
        _storing(
            "--metadata", multiple=True, type=Pair(), metavar="KEY=VALUE", help="Add this to the safetensors metadata."
        ),
        _storing(
            "--keep-objects",
            is_flag=True,
            help="In a torch file, keep pickled objects as they are, not as plain data. "
            "Loading it then needs weights_only=False.",
        ),
    )
