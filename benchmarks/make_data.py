"""Writes one set of benchmark files: make_data.py KIND FOLDER."""

import json
import os
import sys
from pathlib import Path

import torch
from listing_data import listing
from safetensors.torch import save_file

HIDDEN, MLP, VOCABULARY = 2048, 5632, 32_000
torch.manual_seed(0)
NOISE = torch.randn(VOCABULARY * HIDDEN + 1000) * 0.02


def llama(layers, dtype=torch.bfloat16, shift=0):
    """With 8 layers, 1.08 GB in bfloat16. Another `shift` gives other values throughout."""
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    for layer in range(layers):
        block = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
        block |= {"mlp.gate_proj": (MLP, HIDDEN), "mlp.up_proj": (MLP, HIDDEN), "mlp.down_proj": (HIDDEN, MLP)}
        block |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    shapes |= {"model.norm.weight": (HIDDEN,), "lm_head.weight": (VOCABULARY, HIDDEN)}
    values = (NOISE * (1 + 0.03 * shift) + 0.001 * shift).to(dtype)
    return {
        name: values[index:][: torch.Size(shape).numel()].view(shape).clone()
        for index, (name, shape) in enumerate(shapes.items())
    }


def standard(folder):
    state = llama(8)
    torch.save(state, folder / "a.pt")
    save_file(state, folder / "a.safetensors")
    save_file(llama(8, shift=1), folder / "b.safetensors")
    torch.save(llama(8, torch.float32), folder / "float32.pt")


def tenfold(folder):
    torch.save(llama(103), folder / "a.pt")
    save_file(llama(103, shift=1), folder / "b.safetensors")


def dtypes(folder):
    """A gigabyte of each, give or take a layer."""
    for name, layers in {"bfloat16": 8, "float16": 8, "float32": 3, "float8_e4m3fn": 18}.items():
        for side, shift in (("a", 0), ("b", 1)):
            save_file(llama(layers, getattr(torch, name), shift), folder / f"{name}-{side}.safetensors")


def one_tensor(folder):
    for size, rows, columns in (("small", 10_000, 20_000), ("large", 40_000, 50_000)):
        tensor = NOISE[: rows * columns // 100].bfloat16().repeat(100).view(rows, columns)
        torch.save({"fc.weight": tensor.T.contiguous()}, folder / f"plain-{size}.pt")
        torch.save({"fc.weight": tensor.T}, folder / f"transposed-{size}.pt")
        torch.multiprocessing.spawn(_save_columns, (folder / f"sharded-{size}", rows, columns), 2)


def _save_columns(rank, folder, rows, columns):
    """Two ranks, each with half of the columns, which is the harder way to put a tensor together."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}.rendezvous", rank=rank, world_size=2)
    half = NOISE[: rows * columns // 100].bfloat16().repeat(50).view(rows, columns // 2)
    tensor = DTensor.from_local(half, init_device_mesh("cpu", (2,)), [Shard(1)])
    dcp.save({"model": {"fc.weight": tensor}}, checkpoint_id=folder)
    torch.distributed.destroy_process_group()


def _experts(count, shift):
    """A mixture of experts with 1,000 tensors of 32 x 32 in each layer: 4 for attention, and 3 for each expert."""
    values = (NOISE[: 1024 * 1024] * (1 + 0.03 * shift) + 0.001 * shift).bfloat16()
    block = [f"self_attn.{name}_proj" for name in "qkvo"]
    block += [f"mlp.experts.{expert}.{name}_proj" for expert in range(332) for name in ("gate", "up", "down")]
    names = (f"model.layers.{layer}.{name}.weight" for layer in range(count // 1000) for name in block)
    return {name: values[index:][:1024].view(32, 32).clone() for index, name in enumerate(names)}


def _save_shards(state, folder):
    folder.mkdir(exist_ok=True)
    names, count, weight_map = list(state), len(state) // 1000, {}
    for number in range(count):
        shard, own = f"model-{number + 1:05}-of-{count:05}.safetensors", names[1000 * number :][:1000]
        save_file({name: state[name] for name in own}, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(own, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))
    config = {"model_type": "qwen3_moe", "num_hidden_layers": count, "hidden_size": 32, "moe_intermediate_size": 32}
    (folder / "config.json").write_text(json.dumps({**config, "num_attention_heads": 4, "num_key_value_heads": 4}))


def many_tensors(folder):
    for count in (20_000, 60_000, 200_000):
        for side, shift in (("a", 0), ("b", 1)):
            state = _experts(count, shift)
            _save_shards(state, folder / f"{count}-{side}")
            if count != 60_000:
                torch.save(state, folder / f"{count}-{side}.pt")


if __name__ == "__main__":
    kinds = {each.__name__: each for each in (standard, tenfold, dtypes, one_tensor, many_tensors, listing)}
    kinds[sys.argv[1]](Path(sys.argv[2]).resolve())
