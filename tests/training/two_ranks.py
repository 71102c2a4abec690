"""The two gloo ranks of test_processes.py: python two_ranks.py FOLDER. Rank 0 forks rank 1, after the imports."""

import os
import random
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo  # Optimizers import it.
import torch.distributed as dist
from safetensors.torch import load_file

import ckpttool
from ckpttool import Checkpointer, CheckpointError

rank, folder = 0 if os.fork() else 1, Path(sys.argv[1])
dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank)


class Position:
    rows = 0

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def build(seed):
    for each in (random.seed, np.random.seed, torch.manual_seed):
        each(seed + rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "loader": Position()}


def train(state):
    state["loader"].rows += rank + 1
    inputs = torch.randn(4, 3) * random.random() + np.random.rand() + state["loader"].rows
    state["optimizer"].zero_grad()
    state["model"](inputs).square().mean().backward()
    state["optimizer"].step()


def main():
    run, unbroken = folder / "run", build(0)
    with Checkpointer(run, keep=1, every=100, on_finish="none") as checkpoints:
        assert checkpoints.resume(unbroken) == 0
        for step in range(1, 10):
            train(unbroken)
            if (step, rank) == (2, 1):
                checkpoints.request_stop("preempted")
            checkpoints.save(step, unbroken)
            if checkpoints.stop_requested:
                checkpoints.save(step, unbroken, force=True)
                break
    assert (step, checkpoints.stop_reason) == (2, "preempted")
    assert load_file(run / "step_2/model.safetensors").keys() == {"weight", "bias"}
    train(unbroken)

    resumed = build(10)
    with Checkpointer(run, best={"loss": "min"}, best_only=True) as checkpoints:
        assert checkpoints.resume(resumed) == 2
        train(resumed)
        assert resumed["loader"].rows == 3 * (rank + 1)
        assert torch.equal(resumed["model"].module.weight, unbroken["model"].module.weight)

        # Rank 0 alone can tell, and both must hear of it.
        with pytest.raises(CheckpointError, match="already has step 2"):
            checkpoints.save(2, resumed, force=True)
        assert checkpoints.save(3, resumed, metrics={"loss": 1})
        assert not checkpoints.save(4, resumed, metrics={"loss": 2 - 2 * rank})

    buffers_are_each_rank_s_own()


def buffers_are_each_rank_s_own():
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
        model.register_buffer("mask", torch.ones(9))
        wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        return {"model": wrapped, "ema": torch.optim.swa_utils.AveragedModel(model), "seen": 0}

    state, resumed = build(), build()
    state["model"](torch.randn(4, 3) + rank).sum().backward()
    state["ema"].update_parameters(state["model"].module)
    state["seen"] = 10 + rank
    with Checkpointer(folder / "buffers") as checkpoints:
        checkpoints.save(1, state)
        checkpoints.resume(resumed)
    for name in ("model", "ema"):
        torch.testing.assert_close(resumed[name].state_dict(), state[name].state_dict(), rtol=0, atol=0)
    assert resumed["seen"] == 10 + rank
    saved = torch.load(folder / "buffers/step_1/training_state.pt", weights_only=True)
    assert saved["ckpttool_checkpointer"] == 1
    assert "model/1.running_mean" in saved["rank_buffers"][1]
    assert "model/mask" not in saved["rank_buffers"][1]
    assert ckpttool.open(folder / "buffers/step_1").by_role("ema").keys() == state["ema"].state_dict().keys()


main()
dist.destroy_process_group()
if rank == 0:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
