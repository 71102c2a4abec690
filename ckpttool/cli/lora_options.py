"""The flags that read a LoRA adapter as merged into its base."""

from __future__ import annotations

from ckpttool.cli.options import flag_group, together

_lora = flag_group("LoRA adapters")
lora_options = together(
    _lora("--base", metavar="CKPT", help="Merge the adapter into this base model, and use the result."),
    _lora(
        "--merge-lora",
        is_flag=True,
        help="Like --base, with the base model that the adapter names. "
        "It must be in a local folder or the Hugging Face cache.",
    ),
)
