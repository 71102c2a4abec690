"""How long a training loop is held up by `Checkpointer.save`, against `torch.save` plus fsync.

    python benchmarks/save_stall.py [--folder DIR] [--gigabytes 1] [--rounds 5]

The two take turns, and each write ends before the next begins, as when saves are further apart than a write takes.
Exits 1 if the median of `save` is over a third of the other's.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import ckpttool

WIDTH = 1024


def build(gigabytes):
    """float32 layers and AdamW's two moments for each."""
    layers = max(1, round(gigabytes * 1e9 / (3 * 4 * WIDTH * (WIDTH + 1))))
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def torch_save(state, path):
    with path.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in state.items()}, file)
        file.flush()
        os.fsync(file.fileno())


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def measure(folder, state, rounds):
    times = {"torch.save + fsync": [], "save": [], "its write, in the background": [], "save, background=False": []}
    with (
        ckpttool.Checkpointer(folder / "background", keep=1) as background,
        ckpttool.Checkpointer(folder / "foreground", keep=1, background=False) as foreground,
    ):
        for step in range(1, rounds + 1):
            times["torch.save + fsync"].append(seconds(torch_save, state, folder / "plain.pt"))
            size = (folder / "plain.pt").stat().st_size
            (folder / "plain.pt").unlink()
            times["save"].append(seconds(background.save, step, state))
            times["its write, in the background"].append(seconds(background.wait))
            times["save, background=False"].append(seconds(foreground.save, step, state))
    return size, times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        size, times = measure(Path(folder), build(arguments.gigabytes), arguments.rounds)
    print(f"{size / 1e9:.2f} GB of state, torch {torch.__version__}, {os.cpu_count()} cores")
    for name, each in times.items():
        print(f"{name:30} median {statistics.median(each):6.3f} s   rounds {' '.join(f'{t:.3f}' for t in each)}")
    ratio = statistics.median(times["save"]) / statistics.median(times["torch.save + fsync"])
    print(f"save holds the loop for {ratio:.2f} of the time; the target is 0.33 or less")
    return int(ratio > 1 / 3)


if __name__ == "__main__":
    sys.exit(main())
