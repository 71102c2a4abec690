import csv
import gzip
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, copy_of, cut_in_half, raw_bytes

import ckpttool

LUZ = FIXTURES / "luz"
MODELS = [
    "module-v1.pt", "module-v2.pt", "module-v3.pt", "state-v2.pt", "state-v3.pt", "fitted-v2.rds", "fitted-v3.rds",
]  # fmt: skip


def logged(epoch):
    with open(LUZ / "run/logs.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["epoch"] == str(epoch)]
    return {f"{row['set']}_{name}": pytest.approx(float(row[name])) for row in rows for name in ("loss", "acc")}


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_those_that_were_trained(name):
    trained = load_file(LUZ / "pytorch.safetensors")
    wanted = {key.replace("_l1", "_l2").replace("_l0", "_l1"): raw_bytes(value) for key, value in trained.items()}
    checkpoint = ckpttool.open(LUZ / name)
    assert {key: tensor.read() for key, tensor in checkpoint.by_role("model").items()} == wanted
    assert not checkpoint.by_role("other") and not checkpoint.pickles


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_view_keeps_its_offset_and_strides(version):
    (tensor,) = ckpttool.open(LUZ / f"view-v{version}.pt").tensors
    assert (tensor.shape, tensor.read()) == ((4, 2), raw_bytes(torch.arange(12.0).reshape(3, 4)[1:].t()))


@pytest.mark.parametrize("name", MODELS[3:])
def test_epoch_and_metrics_come_from_the_records(name):
    checkpoint = ckpttool.open(LUZ / name)
    assert (checkpoint.epoch, checkpoint.step, checkpoint.metrics) == (4, None, logged(4))


def test_optimizer_state_is_the_same_in_every_version():
    old, new, alone = (ckpttool.open(LUZ / name) for name in ("state-v2.pt", "state-v3.pt", "optimizer.pt"))
    values = [[tensor.read() for tensor in each.by_role("optimizer").values()] for each in (old, new, alone)]
    assert values[0] == values[1] == values[2] and len(values[0]) == 24
    assert new.by_role("optimizer")["optimizers/opt/state/1/exp_avg"].shape == (8, 3)
    assert new.optimizers[0].learning_rates == (0.1,)
    assert not alone.by_role("model")


def test_hyperparameters_are_the_config():
    assert ckpttool.open(LUZ / "fitted-v3.rds").config == {"lr": 0.1, "hidden": 2, "activation": "<R function>"}


def test_a_scripts_own_list():
    inspection = ckpttool.inspect(LUZ / "script.pt")
    checkpoint = inspection.checkpoint
    assert (repr(checkpoint.step), checkpoint.metrics) == ("70", {"val_loss": 0.5})
    assert inspection.tied == (("a.weight", "b.weight"),)
    complex_ = checkpoint.by_role()["c.weight"]
    assert (complex_.dtype, complex_.shape, complex_.read()) == ("complex64", (2,), struct.pack("<4f", 1, 2, 3, -4))
    assert "nn_module" in checkpoint.notes[0]


@pytest.mark.parametrize(("name", "cause"), [("pointers-only.rds", "no_data"), ("values.rds", "not_a_checkpoint")])
def test_r_data_without_weights_is_refused(name, cause):
    with pytest.raises(ckpttool.UnreadableError) as caught:
        ckpttool.open(LUZ / name)
    assert caught.value.cause == cause


def test_an_address_that_names_no_tensor_is_damage(tmp_path):
    data = bytearray((LUZ / "state-v3.pt").read_bytes())
    data[data.rindex(b"0x") + 2] = ord("z")
    (tmp_path / "state.pt").write_bytes(data)
    with pytest.raises(ckpttool.DamagedError, match="refers to the tensor 0xz"):
        ckpttool.open(tmp_path / "state.pt")


def test_changed_values_fail_the_archives_own_crc(tmp_path, cli):
    data = bytearray(gzip.decompress((LUZ / "module-v2.pt").read_bytes()))
    data[data.index(raw_bytes(load_file(LUZ / "pytorch.safetensors")["fc.weight"]))] ^= 1
    (tmp_path / "model.pt").write_bytes(data)
    assert cli("inspect", tmp_path / "model.pt", "--hash", "--json").json["error"]["cause"] == "crc_mismatch"


def test_a_run_is_ordered_and_scored(cli):
    rows = cli("ls", LUZ / "run", "--json").json["checkpoints"]
    assert [(row["epoch"], row["metrics"]) for row in rows] == [(epoch, logged(epoch)) for epoch in (1, 2, 3, 4)]
    assert cli("best", LUZ / "run", "--json").json["checkpoints"][0]["metric"] == "valid_loss"


def test_modules_saved_by_old_luz_take_epochs_from_names_and_scores_from_the_log(tmp_path, cli):
    (tmp_path / "checkpoints").mkdir()
    shutil.copyfile(LUZ / "run/logs.csv", tmp_path / "history.csv")
    for name in ("02-valid_my score--0.500", "99-valid_my score-NaN", "100-valid_my score-1.250"):
        shutil.copyfile(LUZ / "module-v2.pt", tmp_path / f"checkpoints/epoch-{name}.pt")
    rows = cli("ls", tmp_path, "--json").json["checkpoints"]
    assert [row["epoch"] for row in rows] == [2, 99, 100]
    assert [row["metrics"]["valid_my score"] for row in rows] == [-0.5, "nan", 1.25]
    assert rows[0]["metrics"]["valid_acc"] == logged(2)["valid_acc"]
    assert len(cli("prune", tmp_path, "--keep", 1, "--dry-run", "--json").json["delete"]) == 2


def test_a_log_row_of_an_unknown_set_is_reported(tmp_path, cli):
    run = copy_of(LUZ / "run", tmp_path / "run")
    (run / "logs.csv").write_text('"epoch","set","loss"\n1,"Train",0.5\n1,"vlaid",0.7\n')
    listed = cli("ls", run)
    assert listed.code == 0 and "'vlaid'" in listed.out + listed.err


def test_a_folder_for_each_epoch(tmp_path, cli):
    for number, file in enumerate(sorted((LUZ / "run/checkpoints").iterdir()), start=1):
        (tmp_path / f"epoch-{number:02}").mkdir()
        shutil.copyfile(file, tmp_path / f"epoch-{number:02}/model.pt")
    assert cli("latest", tmp_path).out.strip() == str(tmp_path / "epoch-04")
    assert cli("diff", tmp_path / "epoch-04", LUZ / "module-v1.pt").code == 0


def test_a_folder_with_a_model_and_an_optimizer(tmp_path):
    (folder := tmp_path / "step_50").mkdir()
    shutil.copyfile(LUZ / "module-v3.pt", folder / "model.pt")
    shutil.copyfile(LUZ / "optimizer.pt", folder / "optimizer.pt")
    checkpoint = ckpttool.open(folder)
    assert (checkpoint.step, checkpoint.resume_obstacle) == (50, None)
    assert list(checkpoint.by_role()) == list(ckpttool.open(LUZ / "module-v3.pt").by_role())


def test_latest_passes_over_a_cut_file(tmp_path, cli):
    run = copy_of(LUZ / "run", tmp_path / "run")
    *_, previous, newest = sorted((run / "checkpoints").iterdir())
    cut_in_half(newest)
    assert cli("latest", run).out.strip() == str(previous)


def test_real_fitted_model_with_a_list_for_a_loss(corpus):
    checkpoint = ckpttool.open(corpus / "luz/real_luz_save_v3/data/abc_ensemble_luz.Rds")
    assert (checkpoint.epoch, checkpoint.config["num_hidden_dim"], len(checkpoint.by_role())) == (20, 128, 50)
    assert checkpoint.metrics["valid_loss/5"] == 0.9190465807914734
