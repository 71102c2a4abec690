"""Writes the standard model in block fp8, as the base of a LoRA, and as a GGUF: values_data.py values FOLDER."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from make_data import HIDDEN, MLP, VOCABULARY, llama
from safetensors.torch import save_file

LAYERS, RANK, BLOCK = 8, 16, 128
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 16,
    "tie_word_embeddings": False,
}


def save(folder, state, config, prefix=""):
    folder.mkdir(exist_ok=True)
    save_file(state, folder / f"{prefix}model.safetensors", {"format": "pt"})
    (folder / f"{prefix}config.json").write_text(json.dumps(config))


def projections(state):
    return {name: tensor for name, tensor in state.items() if name.endswith("_proj.weight")}


def block_fp8(folder, state):
    """The embedding and the head stay in bfloat16, as they do in published models."""
    state = dict(state)
    for name, weight in projections(state).items():
        blocks = weight.float().view(len(weight) // BLOCK, BLOCK, -1, BLOCK)
        scales = blocks.abs().amax((1, 3)) / 448
        state[name] = (blocks / scales[:, None, :, None]).view(weight.shape).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = scales
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    save(folder, state, {**CONFIG, "quantization_config": settings})


def lora(folder, state):
    parts = {}
    for name, weight in projections(state).items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        parts[f"{module}.lora_A.weight"] = torch.randn(RANK, weight.shape[1]) * 0.02
        parts[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], RANK) * 0.02
    targets = sorted({name.split(".")[-2] for name in projections(state)})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 32, "target_modules": targets}
    save(folder, parts, config, "adapter_")


def q4_k_m(path, state):
    """Q6_K for the head and for half of the value and down projections, and Q4_K for the other matrices.

    The gguf package cannot quantize to either, so the codes are random. Decoding takes as long whatever they are.
    """
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(HIDDEN)
    generator = np.random.default_rng(0)
    finer = {"output.weight", *(f"blk.{n}.{part}.weight" for n in (0, 3, 6, 7) for part in ("attn_v", "ffn_down"))}
    for original, tensor in state.items():
        name = names.get_name(original, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
            continue
        kind = gguf.GGMLQuantizationType["Q6_K" if name in finer else "Q4_K"]
        values_each, bytes_each = gguf.GGML_QUANT_SIZES[kind]
        blocks = generator.integers(0, 256, (tensor.numel() // values_each, bytes_each), np.uint8)
        scales = (blocks[:, -2:] if name in finer else blocks[:, :4]).view(np.float16)
        scales[:] = generator.uniform(1e-5, 2e-4, scales.shape)
        writer.add_tensor(name, blocks.reshape(len(tensor), -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def values(folder):
    state = llama(LAYERS)
    save(folder / "base", state, CONFIG)
    block_fp8(folder / "fp8", state)
    lora(folder / "lora", state)
    q4_k_m(folder / "Q4_K_M.gguf", state)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]).resolve())
