"""The flags that read a LoRA adapter as merged into its base."""

from __future__ import annotations

import click

from ckpttool.cli.options import Command

_BASE_HELP = "Read a LoRA adapter as merged into this model."
_MERGE_HELP = "The same, with the base that the adapter names, from a folder or the Hugging Face cache."


def lora_options(command: Command) -> Command:
    """Passes `base` and `merge_lora`."""
    with_flag = click.option("--merge-lora", is_flag=True, help=_MERGE_HELP)(command)
    return click.option("--base", metavar="CKPT", help=_BASE_HELP)(with_flag)
