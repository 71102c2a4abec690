"""Kill a training script with SIGKILL at random moments, rerun it each time, and compare with an unbroken run.

    python benchmarks/kill_and_resume.py [--kills 30] [--seed 0]

Exits 1 unless the final weights are equal bit for bit and every `step_N` that a kill left passes `validate`.
"""

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import ckpttool

# Each run is forked from a process that has only imported torch, which takes far longer than the training.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "torch._dynamo"])


class Batches:
    """Shuffles with a generator of its own, and knows its place in the epoch."""

    def __init__(self, rows):
        import numpy as np

        self.rows, self.generator, self.left = rows, np.random.default_rng(0), np.empty(0, np.int64)

    def take(self, count):
        if len(self.left) < count:
            self.left = self.generator.permutation(self.rows)
        batch, self.left = self.left[:count], self.left[count:]
        return batch

    def state_dict(self):
        return {"generator": self.generator.bit_generator.state, "left": self.left}

    def load_state_dict(self, state):
        self.generator.bit_generator.state, self.left = state["generator"], state["left"]


def train(folder, steps, checkpointed, progress=None):
    """Every step draws on the random state of Python, numpy and torch, so losing any of them changes the weights."""
    import numpy as np
    import torch
    from torch import nn

    torch.set_num_threads(1)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    inputs = torch.randn(1024, 64)
    labels = (inputs @ torch.randn(64, 10)).argmax(1)
    hidden = [nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 256), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    ema, batches = torch.optim.swa_utils.AveragedModel(model), Batches(len(inputs))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema, "batches": batches}

    def train_step():
        rows = batches.take(64)
        noise = torch.from_numpy(np.random.normal(0, random.random() / 10, (64, 64))).float()
        loss = nn.functional.cross_entropy(model(inputs[rows] + noise), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        ema.update_parameters(model)
        return loss

    if checkpointed:
        with ckpttool.Checkpointer(folder / "run", keep=2, best={"loss": "min"}, every=2) as checkpoints:
            for step in range(checkpoints.resume(state) + 1, steps + 1):
                checkpoints.save(step, state, metrics={"loss": train_step()})
                if progress:
                    progress.send(step)
    else:
        for _ in range(steps):
            train_step()
    name = "resumed.pt" if checkpointed else "unbroken.pt"
    torch.save({"model": model.state_dict(), "ema": ema.state_dict()}, folder / name)


def finished(work, *arguments):
    """Whether it ended well, in a process of its own."""
    process = FORKS.Process(target=work, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


def kill_once(folder, steps, steps_first, chance):
    """Lets it take some steps, then kills it at a random point of the time that two more take."""
    taken, progress = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=train, args=(folder, steps, True, progress))
    process.start()
    progress.close()
    began = None
    for _ in range(steps_first):
        taken.recv()
        began = began or time.monotonic()
    time.sleep(chance.uniform(0, 2 * (time.monotonic() - began) / (steps_first - 1)))
    process.kill()
    process.join()
    if process.exitcode != -signal.SIGKILL:
        raise SystemExit(f"the script ended by itself, with code {process.exitcode}")


def compare(folder):
    import torch

    unbroken, resumed = (torch.load(folder / name, weights_only=True) for name in ("unbroken.pt", "resumed.pt"))
    pairs = [(tensor, resumed[part][name]) for part, each in unbroken.items() for name, tensor in each.items()]
    equal = sum(a.numpy().tobytes() == b.numpy().tobytes() for a, b in pairs)
    print(f"{equal} of {len(pairs)} tensors are equal bit for bit to the unbroken run's")
    sys.exit(equal != len(pairs))


def trial(folder, kills, seed):
    steps, chance, run = 20 * kills + 20, random.Random(seed), folder / "run"
    if not finished(train, folder, steps, False):
        raise SystemExit("the unbroken run failed")
    in_a_write = 0
    for kill in range(1, kills + 1):
        kill_once(folder, steps, chance.randint(5, 12), chance)
        in_a_write += any(run.glob(".ckpttool-*"))
        left = sorted(run.glob("step_*"))
        if failures := ckpttool.validate(left, resumable=True, weights_only=True).failures:
            raise SystemExit(f"after kill {kill}: {failures[0].path}: {failures[0].message}")
        print(f"kill {kill}: left {', '.join(path.name for path in left)}", flush=True)
    if not finished(train, folder, steps, True):
        raise SystemExit("the last run failed")
    litter = list(run.glob(".*"))
    print(f"{kills} kills in {steps} steps, {in_a_write} of them in a write or a deletion; {len(litter)} leftovers")
    return finished(compare, folder) and not litter


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return 0 if trial(Path(folder), arguments.kills, arguments.seed) else 1


if __name__ == "__main__":
    sys.exit(main())
