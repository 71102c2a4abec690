"""The folders that listing.py times. make_data.py runs this."""

import copy
import pickle
import zipfile

import h5py
import numpy as np
import torch
from tensorboardX import SummaryWriter


def _states(count):
    """Eight weights and AdamW's state for them: 32 tensors a save."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8)).sum().backward()
    for step in range(count):
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        yield step, {**state, "step": step, "val_loss": 1 / (step + 1)}


def _run(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for step, state in _states(count):
        torch.save(state, folder / f"step_{step}.pt")
    return folder


def _with_best_files(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for step, state in _states(2 * count):
        torch.save(state, folder / f"{'best_' * (step % 2)}step_{step}.pt")


def _sweep(folder, count):
    states = [(step, copy.deepcopy(state)) for step, state in _states(5)]
    for number in range(count):
        run = folder / f"trial_{number}"
        run.mkdir(parents=True, exist_ok=True)
        (run / "metrics.csv").write_text("step,val_loss\n" + "".join(f"{n},{s['val_loss']}\n" for n, s in states))
        for step, state in states:
            torch.save(state, run / f"step_{step}.pt")


def _images(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"img_{number:06}.jpg").touch()


def _unrelated(folder):
    with open(_run(folder / "pickle", 3) / "train.pkl", "wb") as file:
        pickle.dump([{"id": i, "text": f"w{i}", "ids": [i, i, i]} for i in range(1_600_000)], file)
    with open(_run(folder / "arrays", 3) / "train.pkl", "wb") as file:
        pickle.dump([{"x": np.full(16, i), "y": i % 10} for i in range(200_000)], file)
    torch.save([(torch.full((16,), i), i % 10) for i in range(100_000)], _run(folder / "tensors", 3) / "train.pt")
    with zipfile.ZipFile(_run(folder / "zip", 3) / "photos.zip", "w") as archive:
        for number in range(200_000):
            archive.writestr(f"photos/{number}.jpg", b"\xff\xd8")
    with h5py.File(_run(folder / "hdf5", 3) / "train.h5", "w") as root:
        for number in range(50_000):
            root[f"episode_{number // 2}/{('states', 'actions')[number % 2]}"] = np.zeros(16)
    with SummaryWriter(str(_run(folder / "events", 3)), max_queue=100_000) as writer:
        for step in range(500_000):
            writer.add_scalar("loss", 1 / (step + 1), step)
    torch.save(next(_states(1))[1]["model"], folder / "events" / "pretrained.pt")
    _images(_run(folder / "images", 3) / "samples", 500_000)


def listing(folder):
    for count in (3, 100, 1000, 10_000):
        _run(folder / "saves" / str(count), count)
    for count in (30, 300):
        _with_best_files(folder / "best_files" / str(count), count)
    for count in (100, 1000):
        _sweep(folder / "sweeps" / str(count), count)
    _unrelated(folder / "unrelated")
