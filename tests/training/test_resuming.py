"""What `resume` restores, from where, and what it refuses."""

import random
import runpy
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from support import FIXTURES, copy_of, cut_in_half, flip_bit_in, raw_bytes
from torch import nn

import ckpttool
from ckpttool import Checkpointer, CheckpointError


def save(folder, state, *steps, **options):
    with Checkpointer(folder, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state, metrics={"loss": abs(step - 2)})


def draws():
    return random.random(), random.gauss(0, 1), np.random.normal(), torch.rand(1).item()


def test_a_fresh_run_is_at_step_0(tmp_path, state, frozen):
    before = frozen(state)
    assert Checkpointer(tmp_path / "new/run").resume(state) == 0
    assert frozen(state) == before


def test_everything_comes_back(tmp_path, state, make_state, frozen):
    draws()  # Leaves half of a pair of normal numbers in hand.
    save(tmp_path, state, 9, 10)
    expected, other, checkpoints = draws(), make_state(3), Checkpointer(tmp_path)
    assert checkpoints.resume(other) == 10
    assert draws() == expected
    assert frozen(other) == frozen(state)
    assert checkpoints.history == {9: {"loss": 7}, 10: {"loss": 8}}


@pytest.mark.parametrize("background", [True, False])
def test_values_keep_their_types(tmp_path, state, holder, frozen, background):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    value = {
        "plain": [None, True, 1, -(2**70), 2**3000, 1.5, float("inf"), 2j, "é", b"\xff", bytearray(b"a"), (), {1, 2}],
        "containers": [
            deque([1], 3),
            defaultdict(list, a=[1]),
            Counter(a=2),
            Counter(),
            OrderedDict(b=1),
            frozenset([1]),
        ],
        "numpy": [
            np.float32(0.1),
            np.float64(0.1),
            np.bool_(True),
            np.array(3),
            np.empty((0, 2)),
            np.eye(3, dtype=">f4")[::2],
        ],
        "torch": [torch.Size([2]), torch.device("cpu"), torch.float16, torch.eye(3).to_sparse(), torch.empty(0, 2)],
        "views": [
            grid,
            grid.permute(2, 0, 1),
            grid[:, 1],
            grid[0, 0, 0].expand(5),
            grid.cfloat().conj(),
            grid[0, 0, ::2],
        ],
        "dtypes": [grid.to(each) for each in (torch.bfloat16, torch.bool, torch.float8_e5m2, torch.complex128)],
        "keys": {(1, "a"): 1, np.int64(3): 2, None: 3},
        "lookalike": {"__ckpttool__": "path", "value": "a"},
        "path": Path("a/b"),
    }
    save(tmp_path, {**state, "extra": holder(value)}, 1, background=background)
    torch.load(tmp_path / "step_1/training_state.pt", weights_only=True)
    restored = holder()
    Checkpointer(tmp_path).resume({"extra": restored})
    assert frozen(restored) == frozen(value)


def test_several_models_an_average_a_scaler_and_a_loss(tmp_path, make_state, frozen):
    def build(seed):
        first, second = make_state(seed), make_state(seed + 1, width=5)
        return {
            "generator": first["model"],
            "critic": second["model"],
            "opt_g": first["optimizer"],
            "opt_c": second["optimizer"],
            "ema": torch.optim.swa_utils.AveragedModel(first["model"]),
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0 + seed),
            "criterion": nn.CrossEntropyLoss(torch.rand(2)),
        }

    state, other = build(0), build(2)
    save(tmp_path, state, 1)
    Checkpointer(tmp_path).resume(other)
    assert frozen(other) == frozen(state)
    checkpoint = ckpttool.open(tmp_path / "step_1")
    assert checkpoint.parts == ("generator", "critic")
    assert checkpoint.by_role("model")["critic.0.weight"].shape == (5, 3)
    assert checkpoint.by_role("ema").keys() == state["ema"].state_dict().keys()
    assert len(checkpoint.optimizers) == 2


class Odd(nn.Module):
    """It has a layer that is really called `module`, extra state, and a type that safetensors lacks."""

    def __init__(self, seen):
        super().__init__()
        self.module, self.seen = nn.Linear(2, 2), seen
        self.register_buffer("phase", torch.randn(2, dtype=torch.complex128))

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_wrappers_are_not_stored_and_need_not_be_the_same(tmp_path, frozen):
    model, bare, rewrapped = Odd(1), Odd(2), Odd(3)
    expected = frozen(model)
    model.module = torch.compile(model.module, backend="eager")
    save(tmp_path, {"model": nn.DataParallel(model)}, 1)
    assert load_file(tmp_path / "step_1/model.safetensors").keys() == {"module.weight", "module.bias"}
    Checkpointer(tmp_path).resume({"model": bare})
    Checkpointer(tmp_path).resume({"model": torch.compile(rewrapped, backend="eager")})
    assert frozen(bare) == frozen(rewrapped) == expected


def test_a_lazy_model_takes_its_shapes_from_the_checkpoint(tmp_path, frozen):
    model, lazy = nn.Linear(3, 2), nn.LazyLinear(2)
    save(tmp_path, {"model": model}, 1)
    Checkpointer(tmp_path).resume({"model": lazy})
    assert frozen(lazy) == frozen(model)


DAMAGE = {
    "weights cut": lambda folder, _: cut_in_half(folder / "model.safetensors"),
    "state cut": lambda folder, _: cut_in_half(folder / "training_state.pt"),
    "config cut": lambda folder, _: (folder / "config.json").write_text("{"),
    "no weights": lambda folder, _: (folder / "model.safetensors").unlink(),
    "no state": lambda folder, _: (folder / "training_state.pt").unlink(),
    "empty state": lambda folder, _: (folder / "training_state.pt").write_bytes(b""),
    "text for state": lambda folder, _: (folder / "training_state.pt").write_bytes(b"not a checkpoint"),
    "text for weights": lambda folder, _: (folder / "model.safetensors").write_bytes(b"garbage" * 9),
    "empty folder": lambda folder, _: (shutil.rmtree(folder), folder.mkdir()),
    "weight bit": lambda folder, state: flip_bit_in(folder / "model.safetensors", raw_bytes(state["model"][0].weight)),
    "optimizer bit": lambda folder, state: flip_bit_in(
        folder / "training_state.pt", raw_bytes(state["optimizer"].state_dict()["state"][0]["exp_avg"])
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_passed_over_but_never_taken_for_a_fresh_run(tmp_path, state, steps_in, damage):
    save(tmp_path, state, 1, 2)
    DAMAGE[damage](tmp_path / "step_2", state)
    with Checkpointer(tmp_path, keep=1) as checkpoints:
        with pytest.warns(UserWarning, match="passed over .*step_2"):
            assert checkpoints.resume(state) == 1
        checkpoints.save(2, state)
    assert (steps_in(tmp_path), steps_in(tmp_path / "superseded")) == ([2], [2])
    DAMAGE[damage](tmp_path / "step_2", state)
    with pytest.raises(ckpttool.DamagedError, match="none of its checkpoints is whole"):
        Checkpointer(tmp_path).resume(state)


def test_a_newer_version_is_not_passed_over(tmp_path, state):
    save(tmp_path, state, 1, 2)
    file = tmp_path / "step_2/training_state.pt"
    torch.save({**torch.load(file, weights_only=True), "ckpttool_checkpointer": 3}, file)
    with pytest.raises(ckpttool.UnreadableError, match="Upgrade ckpttool"):
        Checkpointer(tmp_path).resume(state)


@pytest.mark.parametrize("source", ["best", "best:loss", 2, "{}/step_2", "{}@2"])
def test_going_back_supersedes_at_the_next_save(tmp_path, state, steps_in, source):
    save(tmp_path, state, 1, 2, 3, 4)
    with Checkpointer(tmp_path, keep=2, best={"loss": "min"}) as checkpoints:
        assert checkpoints.resume(state, source=source.format(tmp_path) if source != 2 else 2) == 2
        assert list(checkpoints.history) == [1, 2]
        with pytest.raises(CheckpointError, match="already has step 2"):
            checkpoints.save(2, state)
        assert steps_in(tmp_path) == [1, 2, 3, 4]
        checkpoints.save(3, state, metrics={"loss": 5})
    assert (steps_in(tmp_path), steps_in(tmp_path / "superseded")) == ([2, 3], [3, 4])
    assert ckpttool.latest(tmp_path).path == tmp_path / "step_3"


def test_going_back_twice_overwrites_nothing(tmp_path, state):
    save(tmp_path, state, 1, 2)
    for loss in (7, 8):
        with Checkpointer(tmp_path) as checkpoints:
            checkpoints.resume(state, source=1)
            checkpoints.save(2, state, metrics={"loss": loss})
    assert sorted(ckpttool.open(path).metrics["loss"] for path in tmp_path.rglob("step_2")) == [0, 7, 8]
    assert ckpttool.latest(tmp_path).path == tmp_path / "step_2"


def test_only_restores_what_it_names(tmp_path, state, make_state, frozen):
    save(tmp_path, state, 5)
    other = make_state(2)
    optimizer, rng = frozen(other["optimizer"]), torch.get_rng_state()
    assert Checkpointer(tmp_path).resume(other, only=["model"]) == 5
    assert frozen(other["model"]) == frozen(state["model"])
    assert frozen(other["optimizer"]) == optimizer
    assert torch.equal(torch.get_rng_state(), rng)
    Checkpointer(tmp_path).resume(other, only=["rng"])
    assert not torch.equal(torch.get_rng_state(), rng)
    with pytest.raises(CheckpointError, match="Choose from model, optimizer"):
        Checkpointer(tmp_path).resume(other, only=["modle"])


def test_another_run_as_the_source(tmp_path, state, make_state, frozen):
    save(tmp_path / "a", state, 5)
    save(tmp_path / "b", state, 3)
    other, checkpoints = make_state(1), Checkpointer(tmp_path / "b")
    assert checkpoints.resume(other, source=f"{tmp_path}/a@latest") == 5
    assert frozen(other) == frozen(state)
    assert checkpoints.resume(other, source=tmp_path / "a/step_5", only=["model"]) == 0
    assert checkpoints.history == {}
    with pytest.raises(CheckpointError, match="already has step 3"):
        checkpoints.save(1, other)


def test_a_script_s_own_file_as_the_source(tmp_path, state, make_state, frozen):
    saved = {"net": nn.DataParallel(state["model"]), "optim": state["optimizer"], "lr_sched": state["scheduler"]}
    torch.save({"step": 7, **{name: part.state_dict() for name, part in saved.items()}}, tmp_path / "old.pt")
    other = make_state(2)
    assert Checkpointer(tmp_path / "run").resume(other, source=tmp_path / "old.pt") == 7
    assert frozen(other) == frozen(state)


def test_bare_weights_as_the_source(tmp_path, state, make_state, frozen):
    file, other, checkpoints = tmp_path / "base.safetensors", make_state(2), Checkpointer(tmp_path / "run")
    save_file(state["model"].state_dict(), file)
    with pytest.raises(CheckpointError, match=r"no state for optimizer, scheduler.*only=\['model'\]"):
        checkpoints.resume(other, source=file)
    assert checkpoints.resume(other, source=file, only=["model"]) == 0
    assert frozen(other["model"]) == frozen(state["model"])


def test_tied_weights_that_the_source_stores_once(tmp_path, frozen):
    models = [nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3)) for _ in range(2)]
    for model in models:
        model[1].weight = model[0].weight
    save_model(models[0], tmp_path / "tied.safetensors")
    Checkpointer(tmp_path / "run").resume({"model": models[1]}, source=tmp_path / "tied.safetensors")
    assert frozen(models[0]) == frozen(models[1])


def test_a_fresh_start_beside_other_checkpoints_warns(tmp_path, state):
    for epoch in (1, 2):
        torch.save(state["model"].state_dict(), tmp_path / f"epoch_{epoch}.pt")
    with pytest.warns(UserWarning, match="starting afresh.*epoch_2.pt"):
        assert Checkpointer(tmp_path).resume(state) == 0


@pytest.mark.parametrize(
    ("change", "cause", "said"),
    [
        ("config", "config_mismatch", "n_head was saved as 2 and is now 4"),
        ("required", "config_mismatch", "lr was saved as 0.1 and is now 0.2"),
        ("shape", "key_mismatch", r"0.weight was saved as \[4, 3\] and is now \[5, 3\]"),
        ("layer", "key_mismatch", "missing: 3.weight"),
        ("optimizer", "optimizer_mismatch", "it was AdamW and is now SGD"),
        ("order", "optimizer_mismatch", r"state/0/exp_avg is \[4, 3\] and its parameter is \[2\]"),
        ("average", "key_mismatch", r"ema/shadow/0 was saved as \[2\] and is now \[3\]"),
        ("part", "missing_part", "no state for extra"),
    ],
)
def test_a_mismatch_changes_nothing(tmp_path, state, make_state, holder, frozen, change, cause, said):
    config = {"n_head": 2, "lr": 0.1}
    save(tmp_path, {**state, "ema": holder({"shadow": [torch.ones(2)]})}, 1, config=config)
    other = dict(reversed(make_state(2, width=5 if change == "shape" else 4).items()))
    config |= {"config": {"n_head": 4}, "required": {"lr": 0.2}}.get(change, {})
    if change == "layer":
        other["model"].append(nn.Linear(2, 2))
    if change in ("optimizer", "order"):
        kind = torch.optim.SGD if change == "optimizer" else torch.optim.AdamW
        other["optimizer"] = kind(list(other["model"].parameters())[::-1])
    if change == "average":
        other["ema"] = holder({"shadow": [torch.ones(3)]})
    if change == "part":
        other["extra"] = holder()
    before = frozen(other), frozen(torch.get_rng_state())
    with pytest.raises(ckpttool.RefusedError, match=said) as raised:
        Checkpointer(tmp_path, config=config, require=["lr"]).resume(other)
    assert raised.value.cause == cause
    assert (frozen(other), frozen(torch.get_rng_state())) == before


def test_a_setting_that_shapes_nothing_only_warns(tmp_path, state):
    save(tmp_path, state, 1, config={"lr": 0.1})
    with pytest.warns(UserWarning, match="lr was saved as 0.1 and is now 0.2"):
        assert Checkpointer(tmp_path, config={"lr": 0.2}).resume(state) == 1


def test_version_1_still_resumes(tmp_path):
    script, run = (
        runpy.run_path(FIXTURES / "checkpointer/make.py"),
        copy_of(FIXTURES / "checkpointer/run", tmp_path / "r"),
    )
    state, checkpoints = script["build"](), Checkpointer(run)
    assert checkpoints.resume(state, source="best") == 2
    assert checkpoints.history == {1: {"drift": 0.9}, 2: {"drift": 0.4}}
    for _ in range(2):
        script["train_step"](state)
    torch.testing.assert_close(state["model"].state_dict(), load_file(run / "step_4/model.safetensors"))


def test_the_best_is_not_that_of_a_run_in_a_subfolder(tmp_path, state):
    save(tmp_path, state, 3, 4, best={"loss": "min"})
    save(tmp_path / "finetune", state, 2, best={"loss": "min"})
    assert Checkpointer(tmp_path, best={"loss": "min"}).resume(state, source="best") == 3
