"""Plain values, `trainable_only`, `strict=False`, and the warning that no best is kept."""

import random
import warnings
from types import MappingProxyType

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckpttool
from ckpttool import Checkpointer, CheckpointError
from ckpttool.training.digests import crc_share
from ckpttool.training.tiles import LocalTile


def save(folder, state, step=1, **options):
    with Checkpointer(folder, **options) as checkpoints:
        checkpoints.save(step, state)


def version_of(folder):
    return torch.load(folder / "training_state.pt", weights_only=True)["ckpttool_checkpointer"]


def codes(warned):
    return [each.message.args[0].code for each in warned]


def test_plain_values_come_back_in_the_mapping(tmp_path, state):
    plain = {"epoch": 3, "ema_loss": 0.5, "note": None, "losses": [1.0], "sizes": {"a": (1, 2)}}
    save(tmp_path, {**state, **plain, "alpha": nn.Parameter(torch.ones(2)), "seen": torch.arange(3)})
    losses, alpha = [], nn.Parameter(torch.zeros(2))
    other = {**state, **dict.fromkeys(plain, 0), "losses": losses, "alpha": alpha, "seen": torch.empty(0)}
    assert Checkpointer(tmp_path).resume(other) == 1
    assert {name: other[name] for name in plain} == plain
    assert other["losses"] is losses
    assert other["alpha"] is alpha
    assert (alpha.tolist(), other["seen"].tolist()) == ([1, 1], [0, 1, 2])
    assert (version_of(tmp_path / "step_1"), ckpttool.open(tmp_path / "step_1").epoch) == (1, 3)
    with pytest.raises(CheckpointError, match="cannot be changed"):
        Checkpointer(tmp_path).resume(MappingProxyType(other))
    with pytest.raises(CheckpointError, match=r"alpha was saved as \[2\] and is now \[4\]"):
        Checkpointer(tmp_path).resume({"alpha": nn.Parameter(torch.zeros(4))})


def test_a_plain_value_comes_from_a_script_s_own_file(tmp_path, state):
    torch.save({"epoch": 4, "model": state["model"].state_dict()}, tmp_path / "old.pt")
    other = {"model": state["model"], "epoch": 0}
    Checkpointer(tmp_path / "run").resume(other, source=tmp_path / "old.pt")
    assert other["epoch"] == 4


@pytest.mark.parametrize("name", ["model", "optimizer", "scheduler"])
def test_a_state_dict_is_not_taken_for_a_plain_value(tmp_path, state, name):
    with pytest.raises(CheckpointError, match="Pass the objects themselves"):
        save(tmp_path, {**state, name: dict(state[name].state_dict())})


def test_generators_go_on_where_they_were(tmp_path, state):
    def build(seed):
        generators = torch.Generator().manual_seed(seed), np.random.default_rng(seed), np.random.RandomState(seed)
        return dict(zip("abcd", (*generators, random.Random(seed)), strict=True))

    def draws(each):
        return torch.rand(1, generator=each["a"]).item(), each["b"].normal(), each["c"].normal(), each["d"].gauss(0, 1)

    first, second = build(0), build(1)
    draws(first)
    save(tmp_path, {**state, **first})
    Checkpointer(tmp_path).resume(second)
    assert draws(second) == draws(first)


def finetune(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.BatchNorm1d(300), nn.Linear(300, 2))
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}


def train_step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 300)).square().mean().backward()
    state["optimizer"].step()


def test_only_what_trains_is_stored(tmp_path, frozen, cli):
    state, other = finetune(), finetune()
    train_step(state)
    save(tmp_path, state, trainable_only=True)
    stored = load_file(tmp_path / "step_1/model.safetensors")
    assert stored.keys() == state["model"].state_dict().keys() - {"0.weight", "0.bias"}
    assert sum(file.stat().st_size for file in (tmp_path / "step_1").iterdir()) < state["model"][0].weight.nbytes / 8
    assert Checkpointer(tmp_path).resume(other) == 1
    assert frozen(other) == frozen(state)
    assert version_of(tmp_path / "step_1") == 2
    assert cli("validate", tmp_path, "--resumable").code == 0
    for command in (["inspect"], ["convert", tmp_path / "out.safetensors"]):
        said = cli(command[0], tmp_path / "step_1", *command[1:])
        assert "without 2 frozen weights" in " ".join((said.out + said.err).split())


def test_with_nothing_frozen_it_is_version_1(tmp_path, state):
    save(tmp_path, state, trainable_only=True)
    assert version_of(tmp_path / "step_1") == 1


def test_another_base_is_refused(tmp_path, frozen):
    save(tmp_path, finetune(), trainable_only=True)
    other = finetune()
    train_step(other)
    other["model"][0].weight[7, 7] += 1e-6
    before = frozen(other)
    with pytest.raises(CheckpointError, match=r"than these: model/0\.weight\.") as raised:
        Checkpointer(tmp_path).resume(other)
    assert (raised.value.cause, frozen(other)) == ("frozen_mismatch", before)
    with pytest.warns(UserWarning, match="other frozen weights"):
        Checkpointer(tmp_path).resume(other, strict=False)
    assert frozen(other["model"][2]) == frozen(finetune()["model"][2])


@pytest.mark.filterwarnings("ignore:frozen weights have changed")
@pytest.mark.parametrize("how", ["frozen after training", "thawed for a while", "updated by hand"])
def test_a_frozen_weight_that_has_changed_is_stored(tmp_path, frozen, how):
    state = finetune()
    with Checkpointer(tmp_path, trainable_only=True, keep=1) as checkpoints:
        checkpoints.resume(state)
        state["model"][0].requires_grad_(how == "thawed for a while")
        train_step(state)
        state["model"].requires_grad_(False)
        if how == "updated by hand":
            state["model"][0].weight.data.mul_(0.5)
        checkpoints.save(1, state)
    for step in (2, 3):  # It goes on being stored after a restart, when it is frozen from the first.
        other = finetune()
        other["model"].requires_grad_(False)
        with Checkpointer(tmp_path, trainable_only=True, keep=1) as checkpoints:
            assert checkpoints.resume(other) == step - 1
            assert frozen(other["model"]) == frozen(state["model"])
            checkpoints.save(step, other)


def test_a_base_that_resume_loads_is_left_out(tmp_path):
    save_file(finetune(1)["model"].state_dict(), tmp_path / "base.safetensors")
    for step in (0, 1):
        state = finetune(step + 5)
        with Checkpointer(tmp_path / "run", trainable_only=True) as checkpoints:
            checkpoints.resume(state, source=tmp_path / "base.safetensors", only=["model"])
            assert checkpoints.resume(state) == step
            checkpoints.save(step + 1, state)
        assert "0.weight" not in load_file(tmp_path / f"run/step_{step + 1}/model.safetensors")


@pytest.mark.filterwarnings("ignore:frozen weights have changed")
def test_loading_one_base_does_not_make_a_base_of_another_part(tmp_path, frozen):
    def build(seed):
        return {**finetune(), "teacher": finetune(seed)["model"].requires_grad_(False)}

    save_file(finetune()["model"].state_dict(), tmp_path / "base.safetensors")
    save(tmp_path / "run", first := build(1))
    state, other = build(2), build(2)
    with Checkpointer(tmp_path / "run", trainable_only=True, keep=1) as checkpoints:
        checkpoints.resume(state)
        checkpoints.resume(state, source=tmp_path / "base.safetensors", only=["model"])
        checkpoints.save(2, state)
    assert Checkpointer(tmp_path / "run").resume(other) == 2
    assert frozen(other["teacher"]) == frozen(first["teacher"])


def test_a_run_can_change_to_trainable_only(tmp_path):
    save(tmp_path, finetune())
    for step in (1, 2):
        with Checkpointer(tmp_path, trainable_only=True) as checkpoints:
            state = finetune()
            assert checkpoints.resume(state) == step
            checkpoints.save(step + 1, state)


@pytest.mark.parametrize("cuts", [(2, 4, 5), (3, 1, 5), (1, 3, 2)])
def test_a_fingerprint_is_the_crc_however_the_tensor_is_cut(cuts):
    from zlib import crc32

    whole, found = torch.randn(3, 4, 5), 0
    for index in np.ndindex(2, 2, 2):
        window = [slice(cut, None) if far else slice(0, cut) for far, cut in zip(index, cuts, strict=True)]
        found ^= crc_share(LocalTile(whole[tuple(window)], tuple(each.start for each in window), (3, 4, 5)))
    assert found == crc32(whole.numpy().tobytes())


def test_what_fits_is_loaded(tmp_path, state, make_state, frozen):
    save(tmp_path, state, config={"hidden_size": 4, "lr": 1})
    model = make_state(2)["model"]
    model[2] = nn.Linear(4, 9)
    head, optimizer = frozen(model[2]), torch.optim.AdamW(model.parameters())
    other = {"model": model, "optimizer": optimizer, "epoch": 7}
    with pytest.warns(UserWarning) as warned:
        assert Checkpointer(tmp_path, config={"hidden_size": 9}).resume(other, strict=False) == 1
    assert codes(warned) == ["config_mismatch", "missing_part", "key_mismatch", "optimizer_mismatch"]
    assert "2.weight was saved as [2, 4] and is now [9, 4]" in str(warned[2].message)
    assert (frozen(model[:2]), frozen(model[2]), other["epoch"]) == (frozen(state["model"][:2]), head, 7)
    assert optimizer.state_dict()["state"].keys() == {0, 1, 2, 3}
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    with pytest.raises(CheckpointError, match="lr was saved as 1"):
        Checkpointer(tmp_path, config={"lr": 2}, require=["lr"]).resume(other, strict=False)


def test_an_optimizer_with_other_groups_is_left_as_it_is(tmp_path, state, make_state, frozen):
    save(tmp_path, state)
    model = make_state(2)["model"].append(nn.Linear(2, 2))
    other = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.warns(UserWarning) as warned:
        Checkpointer(tmp_path).resume(other, strict=False)
    assert ["missing: 3.weight" in str(each.message) for each in warned] == [True, False]
    assert frozen(model[:3]) == frozen(state["model"])
    assert not other["optimizer"].state


@pytest.mark.parametrize(
    ("scored", "forced", "warned_at"),
    [
        (range(9, 60, 10), False, [39]),
        ([3, 17], False, ["the end"]),
        (range(9, 60, 10), True, []),
        (range(7, 71, 7), False, []),  # They meet at 70.
        (range(1, 71), False, []),
    ],
)
def test_it_warns_when_no_save_can_have_the_best_metric(tmp_path, scored, forced, warned_at):
    state, seen = {"model": nn.Linear(1, 1)}, []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with Checkpointer(tmp_path, every=10, min_step=60, best={"loss": "min"}) as checkpoints:
            for step in range(1, 71):
                metrics = {"loss": 1 / step if step in scored else None}
                checkpoints.save(step, state, metrics=metrics, force=forced and step == scored[0])
                seen += [step] * (len(warned) - len(seen))
    assert seen + ["the end"] * (len(warned) - len(seen)) == warned_at
    assert codes(warned) == ["best_never_saved"] * len(warned_at)
