"""The flags that read a LoRA adapter as merged into its base."""

from __future__ import annotations

from ckpttool.cli.options import Command, flag_group

_lora = flag_group("LoRA adapters")
_base = _lora("--base", metavar="CKPT", help="Merge the adapter into this base model, and use the result.")
_merge = _lora(
    "--merge-lora",
    is_flag=True,
    help="Like --base, with the base model that the adapter names. "
    "It must be in a local folder or the Hugging Face cache.",
)


def lora_options(command: Command) -> Command:
    """Passes `base` and `merge_lora`."""
    return _base(_merge(command))
