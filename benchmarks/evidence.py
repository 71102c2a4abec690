"""How often `prune` is wrong, on real trainings and on real models that only look like one. It needs torch.

    python benchmarks/evidence.py [--seeds 3] [-v]

Each folder is planned with --keep 1. A wrong deletion takes anything but an older save of a training. A wrong refusal
leaves such a save.
"""

import argparse
import copy
import itertools
import os
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import ckpttool

FEATURES, CLASSES, EXAMPLES, BATCH = 32, 8, 2048, 64
# Steps between saves, and how many saves.
SCHEDULES = {"short, often": (2, 6), "short, rarely": (30, 3), "long, often": (40, 25), "long, rarely": (400, 4)}
NAMES = ("step_{step}.pt", "epoch_{count}.pt", "checkpoint_{count}.pt")


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A = nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


def task(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(EXAMPLES, FEATURES, generator=generator)
    hidden = torch.tanh(x @ torch.randn(FEATURES, 16, generator=generator) / 3)
    logits = hidden @ torch.randn(16, CLASSES, generator=generator) + torch.randn(
        EXAMPLES, CLASSES, generator=generator
    )
    return x, logits.argmax(1)


def network():
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES))


class Training:
    """`kind` is "scratch", or "tuned" or "lora" on a copy of the base."""

    def __init__(self, kind, optimizer, base, data, seed):
        torch.manual_seed(seed)
        self.model = network() if kind == "scratch" else copy.deepcopy(base)
        if kind == "lora":
            self.model = nn.Sequential(*(LoRA(each) if isinstance(each, nn.Linear) else each for each in self.model))
        trained = [each for each in self.model.parameters() if each.requires_grad]
        if optimizer == "sgd":
            self.optimizer = torch.optim.SGD(trained, 0.03, momentum=0.9, weight_decay=5e-4)
        else:
            self.optimizer = torch.optim.AdamW(trained, 2e-3)
        self.kind, self.data, self.step = kind, data, 0

    def advance(self, steps):
        x, y = self.data
        for _ in range(steps):
            rows = torch.randint(len(x), (BATCH,))
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(x[rows]), y[rows]).backward()
            self.optimizer.step()
        self.step += steps
        return self

    def states(self):
        """What a script may save: the bare weights, or all that resuming needs."""
        weights = {k: v.clone() for k, v in self.model.state_dict().items() if self.kind != "lora" or "lora" in k}
        optimizer = copy.deepcopy(self.optimizer.state_dict())
        return {"bare": weights, "full": {"model": weights, "optimizer": optimizer, "step": self.step}}


def situations(seed):
    """Each one's description, its saves as (count, step, states), and the counts that may be deleted."""
    data = task(seed)
    base = Training("scratch", "adam", None, task(seed + 1000), seed).advance(200).model
    for kind, optimizer in itertools.product(("scratch", "tuned", "lora"), ("sgd", "adam")):
        serial = itertools.count(seed * 1000 + 1)

        def new(data=data, kind=kind, optimizer=optimizer, serial=serial):
            return Training(kind, optimizer, base, data, next(serial))

        for schedule, (gap, count) in SCHEDULES.items():
            run = new()
            saves = [(n, n * gap, run.advance(gap).states()) for n in range(1, count + 1)]
            yield f"training: {schedule}", f"{kind} {optimizer}", saves, set(range(1, count))
        folds = [tuple(each[torch.arange(EXAMPLES) % 5 != k] for each in data) for k in range(5)]
        clients = [tuple(each[k::5] for each in data) for k in range(5)]
        families = {
            "5 folds, stopped early": [new(each).advance(int(torch.randint(40, 160, ()))) for each in folds],
            "3 folds, stopped early": [new(each).advance(int(torch.randint(40, 160, ()))) for each in folds[:3]],
            "4 seeds": [new().advance(100) for _ in range(4)],
            "5 clients": [new(each).advance(30) for each in clients],
        }
        for family, members in families.items():
            yield (
                f"look-alike: {family}",
                f"{kind} {optimizer}",
                [(k, None, m.states()) for k, m in enumerate(members)],
                set(),
            )
        first, second = new(), new()
        saves = {n: (n, n * 30, first.advance(30).states()) for n in range(1, 9)}
        saves |= {n: (n, n * 30, second.advance(30).states()) for n in range(1, 5)}
        yield "look-alike: a restart, copied", f"{kind} {optimizer}", list(saves.values()), {1, 2, 3, 5, 6, 7}


def planned(saves, name, style):
    """The counts that `prune` would delete. All files have one time, as after a copy, so that only contents tell."""
    with tempfile.TemporaryDirectory() as folder:
        counts = {Path(folder, name.format(count=count, step=step)): (count, states) for count, step, states in saves}
        for path, (_, states) in counts.items():
            torch.save(states[style], path)
            os.utime(path, (1e9, 1e9))
        return {
            counts[each.entry.path][0] for each in ckpttool.prune(folder, ckpttool.Policy(keep=1), quick=True).delete
        }


def measure(seeds, say=lambda line: None):
    """By situation: folders, wrong deletions and wrong refusals."""
    torch.set_num_threads(1)
    tally = {}
    for situation, variant, saves, may_go in itertools.chain.from_iterable(map(situations, seeds)):
        is_family = saves[0][1] is None
        for name, style in itertools.product(NAMES[2:] if is_family else NAMES, ("bare", "full")):
            going = planned(saves, name, style)
            outcome = Counter(folders=1, deletions=bool(going - may_go), refusals=bool(may_go - going))
            tally.setdefault((situation, style), Counter()).update(outcome)
            if going != may_go:
                say(f"{situation}, {variant}, {name}, {style}: deletes {sorted(going)} of {sorted(may_go)}")
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("-v", action="store_true", help="name each folder that goes wrong")
    arguments = parser.parse_args()
    # The thresholds were chosen on seed 0.
    tally = measure(range(1, arguments.seeds + 1), print if arguments.v else lambda line: None)
    print("| folder holds | saved | folders | wrong deletion | wrong refusal |\n|---|---|---|---|---|")
    for (situation, style), counts in tally.items():
        print(f"| {situation} | {style} | {counts['folders']} | {counts['deletions']} | {counts['refusals']} |")


if __name__ == "__main__":
    main()
