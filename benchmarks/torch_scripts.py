"""The rival: the short scripts that people write, with mmap. torch_scripts.py JOB PATH..."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def load(path):
    if Path(path).is_dir():
        return {name: each for shard in Path(path).glob("*.safetensors") for name, each in load_file(shard).items()}
    return load_file(path) if path.endswith(".safetensors") else torch.load(path, mmap=True, weights_only=True)


def inspect(path):
    for name, tensor in load(path).items():
        print(name, tensor.dtype, tuple(tensor.shape))


def diff(path_a, path_b):
    first, second = load(path_a), load(path_b)
    for name, a in first.items():
        if not torch.equal(a, second[name]):
            a, b = a.float().flatten(), second[name].float().flatten()
            gap, size = a - b, a.norm()
            figures = gap.abs().max(), gap.norm() / size, a.dot(b) / (size * b.norm()), gap.count_nonzero()
            print(name, *(each.item() for each in figures))


def validate(path):
    for name, tensor in load(path).items():
        if not torch.isfinite(tensor).all():
            print(name)


def convert(source, destination):
    save_file(load(source), destination, {"format": "pt"})


def halve(source, destination):
    save_file({name: tensor.half() for name, tensor in load(source).items()}, destination, {"format": "pt"})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
