"""Roles, counters and config are found under the keys that people really use."""

from argparse import Namespace

import pytest
import torch

import ckpttool
from ckpttool.adapters.common.filenames import parse_name

NET = torch.nn.Sequential(torch.nn.Linear(2, 2))
NAMES = ["0.weight", "0.bias"]


def weights():
    return torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict()


def bare():
    return dict(weights())


def optimizer():
    adam = torch.optim.Adam(NET.parameters())
    NET(torch.ones(2)).sum().backward()
    adam.step()
    return adam.state_dict()


def under(*prefixes):
    return [f"{prefix}.{name}" for prefix in prefixes for name in NAMES]


def opened(tmp_path, state, name="model.pt"):
    torch.save(state, tmp_path / name)
    return ckpttool.open(tmp_path / name)


CASES = {
    "unusual keys": ({"zebra": bare(), "yak": optimizer()}, NAMES, [], 6),
    "tuple": ((weights(), optimizer(), 3), NAMES, [], 6),
    "unknown class": (Namespace(stuff=weights(), solver=optimizer()), NAMES, [], 6),
    "deep": ({"state": {"trainer": {"policy": bare()}}}, NAMES, [], 0),
    "two models": ({"G": weights(), "D": weights(), "optG": optimizer()}, under("G", "D"), [], 6),
    "two under one key": ({"state_dict": {"enc": weights(), "dec": bare()}}, under("enc", "dec"), [], 0),
    "teacher": ({"model": weights(), "teacher": weights()}, under("model", "teacher"), [], 0),
    "same dict twice": (dict.fromkeys(("student", "teacher"), weights()), under("student", "teacher"), [], 0),
    "ema first": ({"modelEMA": bare(), "net": bare()}, NAMES, NAMES, 0),
    "ema wrapper": ({"model": bare(), "ema": {"decay": 0.9, "shadow_params": [torch.ones(2)]}}, NAMES, ["0"], 0),
    "averaged model": (
        {"model": bare(), "other_copy": torch.optim.swa_utils.AveragedModel(NET).state_dict()},
        NAMES,
        ["n_averaged", *under("module")],
        0,
    ),
    "only ema": ({"params_ema": bare(), "best_loss": torch.tensor(1.0)}, NAMES, [], 0),
    "schema is not ema": ({"schema_net": bare()}, NAMES, [], 0),
    "opt the model": ({"opt_model": weights()}, NAMES, [], 0),
    "criterion": ({"model": bare(), "criterion": weights(), "mean": torch.ones(3)}, NAMES, [], 0),
    "modules under everyday words": ({"net": weights(), "mask": weights()}, under("net", "mask"), [], 0),
    "average by name": ({"G": weights(), "G_avg": weights()}, NAMES, NAMES, 0),
    "loss network": ({"net": bare(), "loss_net": bare()}, under("net", "loss_net"), [], 0),
    "flat with extras": ({**bare(), "epoch": 3, "loss": torch.tensor(0.5), "optimizer": optimizer()}, NAMES, [], 6),
    "nested value": ({**bare(), "0._extra_state": {"weight": torch.ones(2)}}, NAMES, [], 0),
    "optimizer by name": ({"model": bare(), "optim": {"exp_avg": bare()}}, NAMES, [], 2),
    "tree of layers": (
        {"params": {"dense": {"kernel": torch.ones(2)}, "pos": {"table": torch.ones(2)}}, "step": 1},
        ["dense.kernel", "pos.table"],
        [],
        0,
    ),
    "odd leaf names": ({"stuff": {"w1": torch.ones(2)}, "loss": torch.tensor(1.0), "it": 4}, ["w1"], [], 0),
    "modules": ({"model": NET, "ema": torch.nn.Sequential(torch.nn.Linear(2, 2))}, NAMES, NAMES, 0),
    "optimizer alone": (optimizer(), [], [], 6),
}


@pytest.mark.parametrize("case", CASES)
def test_roles(tmp_path, case):
    state, model, ema, optimizer_tensors = CASES[case]
    checkpoint = opened(tmp_path, state)
    assert list(checkpoint.by_role("model")) == model
    assert list(checkpoint.by_role("ema")) == ema
    assert len(checkpoint.by_role("optimizer")) == optimizer_tensors


def test_counters_metrics_and_config_in_sections(tmp_path):
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(NET.parameters(), 0.1), 1)
    state = {
        "net": weights(),
        "sched": scheduler.state_dict(),
        "meta": {"Iter": torch.tensor(40), "cur_epoch": 2},
        "epochs": 90,
        "lr": 0.1,
        "mIoU": 0.75,
        "val_metrics": {"loss": 0.5, "time": 3.0},
        "opt": Namespace(width=8, steps=1000),
    }
    checkpoint = opened(tmp_path, state, "step_7.pt")
    assert (checkpoint.step, checkpoint.epoch) == (40, 2)
    assert checkpoint.metrics == {"mIoU": 0.75, "val_loss": 0.5}
    assert checkpoint.config == {"width": 8, "steps": 1000}


def test_a_buffer_called_step_is_no_counter(tmp_path):
    checkpoint = opened(tmp_path, {**bare(), "step": torch.tensor(5)})
    assert (checkpoint.step, len(checkpoint.by_role())) == (None, 3)


@pytest.mark.parametrize(
    ("name", "step", "epoch", "count", "metrics"),
    [
        ("epoch_7.pt", None, 7, None, {}),
        ("gpt2-step500.pth", 500, None, None, {}),
        ("modelStep20k.pt", 20_000, None, None, {}),
        ("model_1500_steps.pt", 1500, None, None, {}),
        ("checkpoint_0.5.model.pth", None, None, 0.5, {}),
        ("checkpoint-9.pth.tar", None, None, 9, {}),
        ("epoch=2-step=12-val_loss=0.51.ckpt", 12, 2, None, {"val_loss": 0.51}),
        ("epoch=1-val/loss=0.539.ckpt", None, 1, None, {"val/loss": 0.539}),
        ("epoch-03-valid_loss--0.901.pt", None, 3, None, {"valid_loss": -0.901}),
        ("lr=0.01_ep3_acc0.95.pt", None, 3, None, {"acc": 0.95}),
        ("step_1.5M.pt", 1_500_000, None, None, {}),
        ("step_1e5.pt", None, None, None, {}),
        ("gemma-it-2b.pt", None, None, None, {}),
        ("model_500_steps_3.pt", 500, None, None, {}),
        ("3_epoch_0.2.pt", None, 3, None, {}),
        ("epoch3step500.pt", 500, 3, None, {}),
        ("epoch1_reward-9.1.pt", None, 1, None, {}),
        ("best_model_2_accuracy=0.9300.pt", None, None, None, {"accuracy": 0.93}),
        ("ep2_mIoU0.5_val_loss=1e-05.pt", None, 2, None, {"mIoU": 0.5, "val_loss": 1e-05}),
        ("resnet50.pt", None, None, None, {}),
        ("vit16.pt", None, None, None, {}),
        ("deep3.pt", None, None, None, {}),
        ("fold_3.pt", None, None, None, {}),
        ("consolidated.01.pth", None, None, None, {}),
        ("checkpoint-00001-of-00002.bin", None, None, None, {}),
    ],
)
def test_names(name, step, epoch, count, metrics):
    facts = parse_name(name)
    assert (facts.step, facts.epoch, facts.count, facts.metrics) == (step, epoch, count, metrics)
