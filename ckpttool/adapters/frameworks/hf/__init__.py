"""Hugging Face's `save_pretrained` folders, which several trainers build on."""
