"""Merging a PEFT LoRA adapter into its base model, as `merge_and_unload` does."""
