"""Which numbered or dated folders are one save, and what their parts are, for trainers that have no adapter."""

import json

import pytest
import torch
from support import cut_in_half
from support.trainers import TRAINERS, TRUTH, listed, short_digests

import ckpttool
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for


def contents(name):
    """What a file of this name would hold."""
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 2)
    if "optim" in name or "moments" in name:
        optimizer = torch.optim.Adam(network.parameters())
        network(torch.ones(3)).sum().backward()
        optimizer.step()
        return optimizer.state_dict()
    return torch.ones(5, 2) if "predictions" in name else network.state_dict()


def make(root, *names):
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".pt", ".pth", ".bin"):
            torch.save(contents(path.name), path)
        else:
            path.write_text("{}")
    return root / names[0].split("/")[0]


def is_one_save(folder):
    return adapter_for(Probe(folder, 1 << 30)) is not None


@pytest.mark.parametrize("path", TRUTH)
def test_each_trainers_weights_are_what_it_saved(path):
    assert short_digests(TRAINERS / path, join_ranks=True) == TRUTH[path]


@pytest.mark.parametrize(
    "names",
    [
        ["1000/model.pt"],
        ["7/model.pt", "7/optimizer.pt"],
        ["256/policy.pt", "512/policy.pt"],
        ["ckpt-2026-01-05_10-00-00/net_g.pth"],
        ["2026-01-05_10-00-00/model.pt", "2026-01-05_10-00-00/optimizer.pt"],
        ["step_10/actor/model.pt", "step_10/critic/model.pt"],
        ["epoch=3-step=40/resnet50.pt"],
        ["iter_5/train_state.pt"],
    ],
    ids=lambda names: names[0],
)
def test_folders_that_are_one_save(tmp_path, names):
    assert is_one_save(make(tmp_path, *names))


@pytest.mark.parametrize(
    "names",
    [
        ["seed_1/model.pt", "seed_1/optimizer.pt"],
        ["version_0/model.pt"],
        ["1/model.pt", "0/model.pt", "2/model.pt"],
        ["42/model.pt", "1234/model.pt"],
        ["1000/model.pt", "1000/train.log"],
        ["1000/model.pt", "1000/.hydra/config.yaml"],
        ["1000/model.pt", "1000/best.pt"],
        ["2026-01-05_10-00-00/model.pt"],
        ["2026-01-05_10-00-00/checkpoints/step_1.pt", "2026-01-05_10-00-00/checkpoints/step_2.pt"],
        ["epoch_100/model_1.pt", "epoch_100/model_2.pt"],
        ["epoch_100/train_state_1.pt", "epoch_100/train_state_2.pt"],
        ["run/optimizer.bin", "run/weights_only.pt"],
        ["epoch_100/best.pt", "epoch_100/last.pt"],
        ["epoch_100/seed_1/model.pt", "epoch_100/seed_2/model.pt"],
        ["epoch_100/lr0.1/model.pt", "epoch_100/lr0.01/model.pt"],
        ["step_1000/bert/model.pt", "step_1000/bert/train.log"],
        ["step_1000/weights/last.pt"],
        ["resnet_ep90/actor/model.pt"],
    ],
    ids=lambda names: names[-1],
)
def test_folders_that_are_runs_or_experiments(tmp_path, names):
    assert not is_one_save(make(tmp_path, *names))


def test_bare_numbers_are_in_order_and_no_ground_to_delete(tmp_path):
    make(tmp_path, *(f"{number}/model.pt" for number in (500, 1000, 2000)))
    assert ckpttool.latest(tmp_path).path.name == "2000"
    assert ckpttool.prune(tmp_path, ckpttool.Policy(keep=1)).delete == []


def test_a_number_that_the_contents_deny_is_a_jobs(tmp_path):
    for number, step in ((100, 100), (200, 5000)):
        (tmp_path / str(number)).mkdir()
        torch.save({"model": contents("model"), "step": step}, tmp_path / f"{number}/model.pt")
    assert [is_one_save(tmp_path / name) for name in ("100", "200")] == [True, False]


def test_parts_get_their_roles_from_their_contents(tmp_path):
    folder = make(tmp_path, *(f"step_10/{name}" for name in ("a.pt", "b.pt", "moments.pt", "ema.pt", "predictions.pt")))
    (folder / "meta.json").write_text(json.dumps({"epoch": 2, "val_loss": 0.25}))
    checkpoint = ckpttool.open(folder)
    assert (checkpoint.parts, checkpoint.step, checkpoint.epoch) == (("a", "b"), 10, 2)
    assert (checkpoint.metrics, checkpoint.resume_obstacle) == ({"val_loss": 0.25}, None)
    assert list(checkpoint.by_role("ema")) == ["weight", "bias"]
    assert folder / "predictions.pt" not in checkpoint.files


def test_numbers_that_count_no_saves(tmp_path):
    names = ("lora_rank4.pt", "lora_rank8.pt", "ema_0.999.pt", "optimizer_0.pt", "optimizer_1.pt")
    checkpoint = ckpttool.open(make(tmp_path, *(f"step_10/{name}" for name in names)))
    assert (len(checkpoint.files), len(checkpoint.optimizers), len(checkpoint.by_role("ema"))) == (5, 2, 2)


def test_a_second_network_is_checked_and_an_export_is_no_part(tmp_path):
    usual = [f"step_{step}/{name}" for step in (1, 2) for name in ("model.pt", "vocoder.pt")]
    folder = make(tmp_path, *usual, "step_1/for_the_paper.pt", "step_1/merged/model.pt")
    checkpoint = ckpttool.open(folder)
    assert [file.name for file in checkpoint.files] == ["model.pt", "vocoder.pt"]
    assert (list(checkpoint.by_role()), list(checkpoint.by_role("other"))) == (
        ["weight", "bias"],
        ["vocoder/weight", "vocoder/bias"],
    )
    assert [note.code for note in checkpoint.notes] == ["other_weights"]


@pytest.mark.parametrize("victim", ["actor/model.pt", "critic/optim.pt", "sampler.bin"])
def test_every_state_file_is_checked(tmp_path, victim):
    inside = ("actor/model.pt", "actor/optim.pt", "critic/model.pt", "critic/optim.pt", "sampler.bin")
    make(tmp_path, *(f"step_{step}/{name}" for step in (1, 2) for name in inside))
    cut_in_half(tmp_path / "step_2" / victim)
    assert listed(tmp_path, "step", "status") == [(1, "complete"), (2, "damaged")]


def test_state_beside_pretrained_weights_is_checked_under_any_name(tmp_path):
    folder = make(tmp_path, "step_1/pytorch_model.bin", "step_1/optim_rank0.pt", "step_1/ema/pytorch_model.bin")
    assert {tensor.role for tensor in ckpttool.open(folder).tensors} == {"model", "ema", "optimizer"}
    cut_in_half(folder / "optim_rank0.pt")
    with pytest.raises(ckpttool.DamagedError, match="optim_rank0"):
        ckpttool.open(folder)


@pytest.mark.parametrize(
    ("shapes", "is_sound"),
    [
        ({"0.weight": 0, "0.bias": 6, "2.weight": 0, "2.bias": 2}, False),
        ({"q.weight": 0, "k.weight": 0, "n1.weight": 4, "n2.weight": 4, "n3.weight": 4}, False),
        ({"0.weight": (6, 4), "0.bias": 6, "loss.weight": 0, "dummy": 0}, True),
    ],
)
def test_placeholders_in_a_single_file(cli, tmp_path, shapes, is_sound):
    torch.save({name: torch.ones(shape) for name, shape in shapes.items()}, tmp_path / "model.pt")
    causes = [
        c["cause"] for c in cli("validate", tmp_path / "model.pt", "--json").json["checks"] if c["status"] == "fail"
    ]
    assert causes == ([] if is_sound else ["placeholder_weights"])
