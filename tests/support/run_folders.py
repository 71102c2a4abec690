"""Making run folders for tests."""

import os
import time

import torch

DAY = 86_400


def save(path, seed=0, *, resumable=True, nan=False, age=DAY, **facts):
    """A plain loop's checkpoint, whose weights depend on `seed`, written `age` seconds ago."""
    weight = torch.full((8, 8), float("nan") if nan else seed + 0.5)
    state = {"model": {"fc.weight": weight}, **facts}
    if resumable:
        state["optimizer"] = {"state": {0: {"exp_avg": torch.full((8, 8), -7.25)}}, "param_groups": [{"lr": 0.1}]}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)
    return aged(path, age)


def aged(path, age=DAY):
    when = time.time() - age
    for each in [path, *(path.rglob("*") if path.is_dir() else ())]:
        os.utime(each, (when, when))
    return path


def loop(folder, losses, name="step_{}.pt"):
    """Steps 100, 200, ... with these validation losses. None is no score."""
    for index, loss in enumerate(losses, start=1):
        scores = {} if loss is None else {"val_loss": loss}
        save(folder / name.format(index * 100), index, step=index * 100, **scores)
    return folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
