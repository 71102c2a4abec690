"""The gloo ranks of test_sharded.py: python sharded_ranks.py FOLDER.

torch is imported once, and each training is a set of forked ranks, as starting them afresh takes far longer than
their work. FOLDER/results.json says how each scenario ended.
"""

import errno
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Optimizers import it.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import flip_bit_in, mounts, raw_bytes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import ckpttool
from ckpttool import Checkpointer, CheckpointError
from ckpttool.training import shard_writing

TOP = Path(sys.argv[1])
LAST = 6
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def launch(size, work, *arguments):
    """The ranks' exit codes."""
    store = Path(tempfile.mkdtemp(dir=TOP)) / "store"

    def run(rank):
        warnings.simplefilter("ignore")
        if size > 1:
            dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=90), world_size=size, rank=rank)
        work(*arguments)

    ranks = [get_context("fork").Process(target=run, args=(rank,)) for rank in range(size)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(120)
        each.kill()
    return [each.exitcode for each in ranks]


def succeed(size, work, *arguments):
    assert launch(size, work, *arguments) == [0] * size


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Average:
    """A part of no known form that holds DTensors."""

    def __init__(self, model):
        self.shadow = [each.detach().clone() for each in model.parameters()]

    def state_dict(self):
        return {"shadow": tuple(self.shadow)}

    def load_state_dict(self, saved):
        for ours, theirs in zip(self.shadow, saved["shadow"], strict=True):
            ours.copy_(theirs)


def build(seed=0, *, frozen=False):
    """The rows divide evenly by neither 2 nor 3, and the last layer leaves ranks with nothing."""
    torch.manual_seed(seed)
    layers = [nn.Embedding(7, 5), nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 7), nn.Linear(7, 1)]
    model = nn.Sequential(*layers)
    model[4].weight = model[0].weight
    model[0].weight.requires_grad_(not frozen)
    if dist.is_initialized():
        fully_shard(model[1])
        fully_shard(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    torch.manual_seed(seed + rank())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        "ema": Average(model),
        "data": torch.Generator().manual_seed(seed + rank()),
        "rows": 0,
    }


def train_step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randint(7, (6,), generator=state["data"])).square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()
    for shadow, weight in zip(state["ema"].shadow, state["model"].parameters(), strict=True):
        shadow.lerp_(weight.detach(), 0.5)
    state["rows"] += 1 + rank()


def whole(value):
    """Gathered by torch, which is the referee."""
    if hasattr(value, "state_dict"):
        return whole(value.state_dict())
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [whole(each) for each in value]
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    return (value.full_tensor() if isinstance(value, DTensor) else value).tolist() if torch.is_tensor(value) else value


def record(state, folder):
    folder.mkdir(exist_ok=True)
    (folder / f"{rank()}.json").write_text(json.dumps(whole(state)))


def recorded(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.iterdir())]


def train(folder, options=None, before_step=None):
    state = build()
    with Checkpointer(folder / "run", **{"keep": 2, **(options or {})}) as checkpoints:
        for step in range(checkpoints.resume(state) + 1, LAST + 1):
            if before_step:
                before_step(step, checkpoints)
            train_step(state)
            checkpoints.save(step, state, metrics={"loss": abs(step - 2)})
    record(state, folder / "end")


def unbroken(size):
    folder = TOP / f"unbroken_{size}"
    if not folder.exists():
        succeed(size, train, folder, {"best": {"loss": "min"}})
    return folder


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("step_*"))


def refusal(work, *arguments, **options):
    with pytest.raises(CheckpointError) as raised:
        work(*arguments, **options)
    return raised.value


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def killed(folder, victim, moment):
    """The victim dies in the save of step 3."""

    def arm(step, checkpoints):
        if step in (3, 4):  # Else the others may meet the death in FSDP's own collectives, and get torch's error.
            checkpoints.wait()
        if (step, rank()) == (3, victim):
            write, lead = shard_writing._write_tiles, shard_writing.Lead
            if moment == "offering":
                shard_writing._Planner.create_local_plan = die
            elif moment == "writing":
                shard_writing._write_tiles = lambda *arguments: die(write(*arguments))
            elif moment == "committing":
                shard_writing._metadata_bytes = die
            else:
                lead.write = lambda *arguments, commit=lead.write: die(commit(*arguments))

    assert refusal(train, folder, None, arm).cause == "rank_failed"


def on_mount(mount, folder, work, *arguments):
    if mount:
        mounts.MOUNTS[mount](pytest.MonkeyPatch(), folder / "run")
    work(folder, *arguments)


def kill_and_resume(folder, size, victim, moment, mount=None):
    codes = launch(size, on_mount, mount, folder, killed, victim, moment)
    assert codes == [-signal.SIGKILL if each == victim else 0 for each in range(size)]
    whole_saves = [each.step for each in ckpttool.ls(folder / "run").checkpoints if each.status == "complete"]
    assert whole_saves == ([1, 2, 3] if moment == "rotating" else [1, 2])
    assert mount or steps_in(folder / "run") == whole_saves
    succeed(size, on_mount, mount, folder, train)
    assert recorded(folder / "end") == recorded(unbroken(size) / "end")
    assert sorted(os.listdir(folder / "run")) == ["step_5", "step_6"]
    assert ckpttool.validate(folder / "run").ok


for case in [
    (2, 1, "offering"),
    (2, 0, "writing"),
    (2, 0, "rotating"),
    (3, 1, "writing"),
    (3, 0, "committing"),
    (2, 1, "writing", "gcsfuse"),
    (2, 0, "committing", "mountpoint"),
    (2, 1, "writing", "mountpoint"),
    (2, 0, "writing", "mountpoint-express"),
]:
    SCENARIOS["killed_" + "_".join(map(str, case))] = lambda folder, case=case: kill_and_resume(folder, *case)


@scenario
def rotation_keeps_the_best(folder):
    for size in (2, 3):
        assert steps_in(unbroken(size) / "run") == [2, 5, 6]
        assert len(list(unbroken(size).glob("run/step_6/shards/*.distcp"))) == size


@scenario
def any_number_of_ranks_resumes(folder):
    def resume(source, into):
        state = build(9)
        with pytest.warns(UserWarning, match="ranks and there are now"), Checkpointer(into) as checkpoints:
            assert checkpoints.resume(state, source=source) == LAST
            record(state, into / "end")
            checkpoints.save(LAST, state)
        train_step(state)

    first = recorded(unbroken(2) / "end")[0]
    source = unbroken(2) / "run"
    for number, size in enumerate((3, 1, 2)):  # The one process writes version 1, which the last two ranks shard.
        succeed(size, resume, f"{source}@latest", source := folder / str(number))
        assert recorded(source / "end")[0] == first


@scenario
def torch_loads_the_shards(folder):
    def load():
        state = build(9)
        weights = state["model"].state_dict()
        dcp.load({"model": weights}, checkpoint_id=unbroken(3) / "run/step_6/shards")
        assert whole(weights) == recorded(unbroken(3) / "end")[0]["model"]

    unbroken(3)
    succeed(2, load)


@scenario
def ruined_saves_are_passed_over_by_all_ranks(folder):
    def work():
        state = build()
        with Checkpointer(folder / "run", background=False) as checkpoints:
            for step in (1, 2, 3):
                train_step(state)
                local = state["model"][1].weight.to_local().detach()
                if (step, rank()) == (3, 1):
                    local[0, 0] = math.nan
                checkpoints.save(step, state)
                if (step, rank()) == (2, 1):
                    flip_bit_in(folder / "run/step_2/shards/__1_0.distcp", raw_bytes(local))
        state = build()
        with Checkpointer(folder / "run", keep=1) as checkpoints:
            with pytest.warns(UserWarning) as warned:
                assert checkpoints.resume(state) == 1
            said = "\n".join(str(each.message) for each in warned)
            assert "step_3, which is not sound: NaN in 1.weight" in said
            assert "step_2, which is not whole: __1_0.distcp" in said
            assert refusal(checkpoints.resume, build(), source=2).cause == "crc_mismatch"
            train_step(state)
            checkpoints.save(2, state)

    succeed(2, work)
    assert (steps_in(folder / "run"), steps_in(folder / "run/superseded")) == ([2], [2, 3])


@scenario
def one_rank_s_failure_is_raised_on_all(folder):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def work():
        state = build()
        train_step(state)
        for background, victim in [(True, 0), (True, 2), (False, 1)]:
            with Checkpointer(folder / f"{victim}", keep=1, background=background) as checkpoints:
                checkpoints.save(1, state)
                checkpoints.wait()
                with pytest.MonkeyPatch.context() as patch:
                    if rank() == victim:
                        patch.setattr(os, "fsync", full)
                    assert refusal(lambda: (checkpoints.save(2, state), checkpoints.wait())).cause == "no_space"
                assert os.listdir(folder / f"{victim}") == ["step_1"]
                assert refusal(checkpoints.save, 1, state).cause == "step_exists"
                train_step(state)
                checkpoints.save(2, state)
            assert os.listdir(folder / f"{victim}") == ["step_2"]

    succeed(3, work)


@scenario
def a_folder_that_is_not_shared_is_refused(folder):
    def work():
        if rank() == 1:
            write = shard_writing._write_tiles
            shard_writing._write_tiles = lambda shards, order: write(
                shards, shard_writing.Order(order.plan, folder / "its own disk", order.save)
            )
        with Checkpointer(folder / "run", background=False) as checkpoints:
            assert refusal(checkpoints.save, 1, build()).cause == "not_shared"

    succeed(2, work)
    assert os.listdir(folder / "run") == []


@scenario
def training_goes_on_during_a_save_and_stops_together(folder):
    def work():
        state, gate, write = build(), threading.Event(), shard_writing._write_tiles
        shard_writing._write_tiles = lambda *arguments: (gate.wait(60), write(*arguments))[1]
        with Checkpointer(folder / "run", every=100, keep=1, on_finish="none") as checkpoints:
            train_step(state)
            expected = whole(state)
            checkpoints.save(1, state, force=True)
            train_step(state)
            if rank() == 1:
                checkpoints.request_stop("preempted")
            checkpoints.save(2, state)
            assert (checkpoints.stop_reason, steps_in(folder / "run")) == ("preempted", [])
            dist.barrier()
            gate.set()
            checkpoints.resume(state)
            assert whole(state) == expected
            gate.clear()
            checkpoints.save(2, state, force=True)
            dist.destroy_process_group()  # As scripts do at their end, with the write still to come.
            gate.set()

    succeed(2, work)
    assert steps_in(folder / "run") == [2]


@scenario
def columns_copies_and_other_optimizers(folder):
    def build_on(mesh, placements, seed):
        torch.manual_seed(seed)
        model = nn.Linear(7, 5, dtype=torch.bfloat16)
        model.weight = nn.Parameter(distribute_tensor(model.weight, mesh, placements))
        model.register_buffer("nothing", distribute_tensor(torch.empty(0, 2), mesh, [Replicate()] * mesh.ndim))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
        return {"model": model, "optimizer": optimizer}

    def work():
        line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
        layouts = [
            (line, [Shard(1)]),
            (grid, [Shard(0), Shard(1)]),
            (grid, [Replicate(), Shard(0)]),
            (line, [Replicate()]),
        ]
        state = build_on(*layouts[-1], 0)
        for each in state["model"].parameters():
            each.grad = each.detach() * 2
        state["optimizer"].step()
        expected = whole(state)
        with warnings.catch_warnings(), Checkpointer(folder / "run") as checkpoints:
            warnings.filterwarnings("error", "the ranks hold")
            for step, layout in enumerate(layouts, start=1):
                checkpoints.save(step, state)
                state = build_on(*layout, step)
                checkpoints.resume(state)
                assert whole(state) == expected
                assert state["optimizer"].state[state["model"].weight]["momentum_buffer"].placements == (*layout[1],)

    succeed(4, work)


@scenario
def a_state_that_is_not_one_is_never_saved_silently(folder):
    def work():
        state, mesh = build(), init_device_mesh("cpu", (2,))
        with Checkpointer(folder / "run", background=False) as checkpoints:
            stage = fully_shard(nn.Sequential(*(nn.Linear(2, 2) for _ in range(2))))
            if rank() == 1:
                stage.register_parameter("extra", nn.Parameter(torch.ones(2)))
            assert refusal(checkpoints.save, 1, {"model": stage}).cause == "ranks_differ"
            partial_sums = DTensor.from_local(torch.ones(2), mesh, [Partial()])
            assert refusal(checkpoints.save, 1, {**state, "sums": partial_sums}).cause == "cannot_hold"
            state["model"].register_parameter("expert", nn.Parameter(torch.full((2,), 1.0 + rank())))
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                checkpoints.save(1, state)
            assert any("different values for model/expert," in str(each.message) for each in warned) == (rank() == 0)

    succeed(2, work)


@scenario
def trainable_only_checks_its_base_on_any_number_of_ranks(folder):
    def save():
        state = build(frozen=True)
        with Checkpointer(folder / "run", trainable_only=True) as checkpoints:
            train_step(state)
            checkpoints.save(1, state)
        record(state, folder / "saved")

    def resume():
        assert refusal(Checkpointer(folder / "run").resume, build(1, frozen=True)).cause == "frozen_mismatch"
        state = build(frozen=True)
        Checkpointer(folder / "run").resume(state)
        record(state, folder / "resumed")

    succeed(2, save)
    assert not {"0.weight", "4.weight"} & ckpttool.open(folder / "run/step_1").by_role("model").keys()
    for size in (3, 1):
        succeed(size, resume)
        assert recorded(folder / "resumed")[0] == recorded(folder / "saved")[0]
        shutil.rmtree(folder / "resumed")


def attempt(name):
    (folder := TOP / name).mkdir()
    print(f"-- {name}", file=sys.stderr, flush=True)
    try:
        SCENARIOS[name](folder)
    except Exception:
        return traceback.format_exc()
    return "passed"


if __name__ == "__main__":
    torch.set_num_threads(1)
    (TOP / "results.json").write_text(json.dumps({name: attempt(name) for name in sys.argv[2:] or SCENARIOS}, indent=1))
