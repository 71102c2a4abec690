"""How long a training loop is held up by `Checkpointer.save`, beside torch's own ways to save.

    python benchmarks/save_stall.py [--folder DIR] [--gigabytes 1] [--rounds 5] [--ranks 2] [--device cuda]

In one process the rival is `torch.save` with fsync, and it exits 1 if the median of `save` is over a third of that.
With `--ranks`, FSDP2 shards the state over so many ranks of this machine, and the rival is `dcp.async_save`. A time is
then that of the slowest rank, and it exits 1 if the median of `save` is over the rival's.
The ways take turns, and each write ends before the next begins, as when saves are further apart than a write takes.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

import ckpttool

WIDTH = 1024
TORCH_SAVE, ASYNC_SAVE = "torch.save + fsync", "dcp.async_save"


def build(gigabytes, device):
    """float32 layers and AdamW's two moments for each."""
    layers = max(1, round(gigabytes * 1e9 / (3 * 4 * WIDTH * (WIDTH + 1))))
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device=device) for _ in range(layers)))
    if dist.is_initialized():
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


class Stopwatch:
    def __init__(self):
        self.times = defaultdict(list)

    def time(self, name, work, *arguments):
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1))  # The ranks start together.
        began = time.perf_counter()
        result = work(*arguments)
        seconds = torch.tensor(time.perf_counter() - began)
        self.times[name].append(seconds)
        return result

    def of_slowest_rank(self):
        times = {name: torch.stack(each) for name, each in self.times.items()}
        for each in times.values() if dist.is_initialized() else ():
            dist.all_reduce(each, dist.ReduceOp.MAX)
        return {name: each.tolist() for name, each in times.items()}


def state_dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def with_torch_save(watch, state, folder):
    def save():
        with (folder / "plain.pt").open("wb") as file:
            torch.save(state_dicts(state), file)
            file.flush()
            os.fsync(file.fileno())

    def take_turn():
        watch.time(TORCH_SAVE, save)
        (folder / "plain.pt").unlink()

    return take_turn


def with_async_save(watch, state, folder):
    """With its defaults, and with one writer that keeps its staging memory between saves, as `save` does."""
    import torch.distributed.checkpoint as dcp

    group, path = dist.new_group(backend="gloo"), folder / "dcp"
    ways = {ASYNC_SAVE: {"checkpoint_id": path}}
    if torch.cuda.is_available():  # The memory that it keeps is pinned, which needs CUDA.
        writer = dcp.FileSystemWriter(path, cache_staged_state_dict=True)
        ways[f"{ASYNC_SAVE}, cached staging"] = {"storage_writer": writer}

    def save(options):
        return dcp.async_save(state_dicts(state), process_group=group, **options)

    def take_turn():
        for name, options in ways.items():
            watch.time(f"{name}: the write after it", watch.time(name, save, options).result)
            if dist.get_rank() == 0:
                shutil.rmtree(path)

    return take_turn


def measure(folder, arguments):
    state, watch = build(arguments.gigabytes, arguments.device), Stopwatch()
    rival_s_turn = (with_async_save if arguments.ranks else with_torch_save)(watch, state, folder)
    with (
        ckpttool.Checkpointer(folder / "background", keep=1) as background,
        ckpttool.Checkpointer(folder / "foreground", keep=1, background=False) as foreground,
    ):
        for step in range(1, arguments.rounds + 1):
            rival_s_turn()
            watch.time("save", background.save, step, state)
            watch.time("save: the write and rotation after it", background.wait)
            watch.time("save, background=False", foreground.save, step, state)
    return 3 * sum(each.numel() * each.element_size() for each in state["model"].parameters()), watch.of_slowest_rank()


def report(size, times, arguments):
    where = f"{arguments.ranks} ranks" if arguments.ranks else "one process"
    print(f"{size / 1e9:.2f} GB on {arguments.device}, {where}, torch {torch.__version__}, {os.cpu_count()} cores")
    for name, each in times.items():
        print(f"{name:52} median {statistics.median(each):6.3f} s   rounds {' '.join(f'{t:.3f}' for t in each)}")
    rival, target = (ASYNC_SAVE, 1) if arguments.ranks else (TORCH_SAVE, 1 / 3)
    ratio = statistics.median(times["save"]) / statistics.median(times[rival])
    print(f"save holds the loop for {ratio:.2f} of the time of {rival}; the target is {target:.2f} or less")
    return int(ratio > target)


def run_rank(rank, folder, arguments, verdict):
    backend = "gloo"
    if arguments.device == "cuda":
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(1, os.cpu_count() // arguments.ranks))
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=arguments.ranks, rank=rank)
    size, times = measure(folder, arguments)
    if rank == 0:
        verdict.value = report(size, times, arguments)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, help="shard the state; on cuda each rank needs a GPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name).absolute()
        if not arguments.ranks:
            return report(*measure(folder, arguments), arguments)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        verdict = torch.multiprocessing.get_context("spawn").Value("i", 1)
        torch.multiprocessing.spawn(run_rank, (folder, arguments, verdict), arguments.ranks)
        return verdict.value


if __name__ == "__main__":
    sys.exit(main())
