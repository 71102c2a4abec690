"""A tiny Llama as transformers saves it, ways to spoil the export, and what transformers then makes of it."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file


def llama(layers=3, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=layers, **sizes, **settings)
    return transformers.LlamaForCausalLM(config)


def edit_weights(file, edit):
    save_file(edit(load_file(file)), file, {"format": "pt"})


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def loads_whole(folder, **options):
    """Whether from_pretrained takes every weight from the folder."""
    try:
        _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    except (RuntimeError, ValueError, OSError):
        return False
    return not report["missing_keys"] and not report["mismatched_keys"]


def failures(result):
    return [(check.check, check.cause) for check in result.failures]


def note_codes(result):
    return [note.code for note in result.notes]
