"""The rivals of values.py: values_scripts.py JOB PATH... Each imports only what it needs."""

import json
import sys
from pathlib import Path


def load(path):
    """One file, or a folder of shards."""
    from safetensors.torch import load_file

    files = sorted(Path(path).glob("*.safetensors")) or [path]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def stats(path):
    """Unlike ckpttool, it sums in float32 and makes no histogram."""
    for name, tensor in load(path).items():
        values = tensor.float()
        low, high = values.aminmax()
        zeros, nan, inf = (mask.count_nonzero() for mask in (values == 0, values.isnan(), values.isinf()))
        print(name, *(each.item() for each in (low, high, values.mean(), values.std(correction=0), zeros, nan, inf)))


def average(path_a, path_b, destination):
    """Unlike ckpttool, it sums in float32 and looks for no NaN."""
    from safetensors.torch import save_file

    first, second = load(path_a), load(path_b)
    save_file({name: ((a.float() + second[name].float()) / 2).to(a.dtype) for name, a in first.items()}, destination)


def block_fp8(folder, destination):
    from safetensors.torch import load_file, save_file

    state = load_file(Path(folder, "model.safetensors"))
    for name in [name for name in state if f"{name}_scale_inv" in state]:
        codes, scales = state[name], state.pop(f"{name}_scale_inv")
        blocks = codes.float().view(len(scales), 128, -1, 128).mul_(scales[:, None, :, None])
        state[name] = blocks.view(codes.shape).bfloat16()
    save_file(state, destination)


def merge_lora(adapter, base, destination):
    from safetensors.torch import load_file, save_file

    state, parts = load_file(Path(base, "model.safetensors")), load_file(Path(adapter, "adapter_model.safetensors"))
    config = json.loads(Path(adapter, "adapter_config.json").read_text())
    for key in [key for key in parts if ".lora_A." in key]:
        name = key.removeprefix("base_model.model.").replace(".lora_A.", ".")
        up, down = parts[key.replace(".lora_A.", ".lora_B.")], parts[key]
        state[name] = state[name].float().addmm_(up, down, alpha=config["lora_alpha"] / config["r"]).bfloat16()
    save_file(state, destination)


def gguf_blocks(path, destination):
    import gguf
    from safetensors.numpy import save_file

    tensors = gguf.GGUFReader(path).tensors
    save_file({each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}, destination)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
