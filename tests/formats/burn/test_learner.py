import math

import numpy as np
import pytest
from support import FIXTURES, copy_of, cut_in_half
from support.burn_records import adam, param, write

import ckpttool
from ckpttool.adapters.frameworks.burn.logs import epoch_value


@pytest.fixture
def run(tmp_path):
    return copy_of(FIXTURES / "burn/run", tmp_path / "run")


def epochs(cli, run):
    rows = cli("ls", run, "--json").json["checkpoints"]
    return {row["epoch"]: row for row in rows if "-" in row["path"].rpartition("/")[2]}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1\n2\n6\n", 3),
        ("1,3\n5,1\n", 2),
        ("\ufeff1e0, 3\r\n\r\n5,1", 2),
        ("1,3\n5,1\n0.7,final\n", 0.7),
        ("N/A\nN/A\n0.7,final\n", 0.7),
        ("1,3\n5,1\n9.", 2),
        ("inf,1\n1,1\n", math.inf),
        ("", None),
        ("1,0\n", None),
        ("RAM Used: 3 / 8 Gb\n", None),
    ],
)
def test_an_epochs_value(tmp_path, text, value):
    (tmp_path / "Loss.log").write_bytes(text.encode())
    assert epoch_value(tmp_path / "Loss.log") == value


def test_metrics_are_weighted_by_batch_size(run, cli):
    values, counts = np.loadtxt(run / "valid/epoch-9/Loss.log", delimiter=",").T
    checkpoint = ckpttool.open(run / "checkpoint/model-9.mpk")
    assert checkpoint.metrics["valid/Loss"] == pytest.approx(np.average(values, weights=counts))
    assert set(checkpoint.metrics) == {f"{a}/{b}" for a in ("train", "valid") for b in ("Loss", "Accuracy")}
    assert checkpoint.config == {"num_epochs": 10, "learning_rate": 0.05}
    assert epochs(cli, run)[9]["metrics"] == checkpoint.metrics


def test_nan_never_wins(run, cli):
    (run / "valid/epoch-10/Loss.log").write_text("0.1,8\nNaN,4\n")
    assert cli("best", run).out.strip() == str(run / "checkpoint/model-9.mpk")


def test_a_log_with_a_bad_line_gives_a_note_and_no_score(run):
    (run / "valid/epoch-9/Loss.log").write_text("0.1,8\n0,2,4\n0.1,8\n")
    checkpoint = ckpttool.open(run / "checkpoint/model-9.mpk")
    assert "valid/Loss" not in checkpoint.metrics and "line 2" in checkpoint.notes[0]


def test_tagged_logs(run):
    (run / "valid/cats/epoch-9").mkdir(parents=True)
    (run / "valid/cats/epoch-9/Recall.log").write_text("50,2\n")
    assert ckpttool.open(run / "checkpoint/model-9.mpk").metrics["valid/cats/Recall"] == 50


def test_logs_are_found_from_inside_the_checkpoint_folder(run, monkeypatch):
    monkeypatch.chdir(run / "checkpoint")
    assert "valid/Loss" in ckpttool.open("model-9.mpk").metrics


def test_prune_takes_an_epochs_three_files_and_nothing_else(run, cli):
    before = set(run.rglob("*"))
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert sorted(path.name for path in before - set(run.rglob("*"))) == [
        "model-9.mpk",
        "optim-9.mpk",
        "scheduler-9.mpk",
    ]


@pytest.mark.parametrize("kind", ["model", "optim", "scheduler"])
def test_an_epoch_that_lacks_a_file_is_incomplete(run, cli, kind):
    (run / f"checkpoint/{kind}-10.mpk").unlink()
    assert {epoch: row["status"] for epoch, row in epochs(cli, run).items()} == {9: "complete", 10: "incomplete"}
    assert cli("latest", run).out.strip() == str(run / "checkpoint/model-9.mpk")


def test_weights_can_be_read_beside_a_damaged_optimizer(run, cli):
    cut_in_half(run / "checkpoint/optim-10.mpk")
    assert cli("diff", run / "checkpoint/model-10.mpk", run / "model.mpk").code == 0
    assert cli("validate", run / "checkpoint/model-10.mpk").code == 1
    assert epochs(cli, run)[10]["status"] == "damaged"


def test_a_run_kept_without_its_optimizers_is_complete(run, cli):
    for file in (run / "checkpoint").glob("[os]*"):
        file.unlink()
    assert [row["status"] for row in epochs(cli, run).values()] == ["complete", "complete"]


def test_numbered_seeds_outside_a_learners_folder_are_never_pruned(tmp_path, cli):
    for number in (1, 2, 3):
        values = np.random.default_rng(number).normal(size=(16, 16)).astype(np.float32)
        write(tmp_path / f"model-{number}.mpk", {"fc": {"weight": param("weight", values)}})
    cli("prune", tmp_path, "--keep", 1, "--yes")
    assert names_in(tmp_path) == ["model-1.mpk", "model-2.mpk", "model-3.mpk"]


def test_an_optimizer_of_another_run_fails_validation(run, cli):
    stranger = param("stranger", np.ones(2, "<f4"))
    write(run / "checkpoint/optim-10.mpk", adam([(stranger, stranger.values, stranger.values)], 1))
    checks = cli("validate", run / "checkpoint/model-10.mpk", "--json").json["checks"]
    assert [(c["check"], c["cause"]) for c in checks if c["status"] == "fail"] == [("optimizer_ids", "index_mismatch")]


def test_an_optimizers_file_alone_has_no_weights(run):
    checkpoint = ckpttool.open(run / "checkpoint/optim-9.mpk")
    assert {tensor.role for tensor in checkpoint.tensors} == {"optimizer"} and "model-9.mpk" in checkpoint.notes[0]


def test_a_policy_and_its_agent_are_one_checkpoint(tmp_path, cli):
    weight = param("weight", np.ones(2, "<f4"))
    write(tmp_path / "policy-3.mpk", {"weight": weight})
    agent = {"target": {"weight": weight}, "optimizer": adam([(weight, weight.values, weight.values)], 1)}
    write(tmp_path / "learning-agent-3.mpk", agent)
    assert len(epochs(cli, tmp_path)[3]["files"]) == 2
    roles = [tensor.role for tensor in ckpttool.open(tmp_path / "policy-3.mpk").tensors]
    assert roles == ["model", "other", "optimizer", "optimizer"]


@pytest.mark.parametrize("kind", ["optim", "scheduler"])
def test_a_run_that_lost_one_kind_of_file_has_a_best(run, kind):
    wanted = ckpttool.best(run).path
    for file in run.glob(f"checkpoint/{kind}-*"):
        file.unlink()
    assert ckpttool.best(run).path == wanted


@pytest.mark.parametrize("tail", [b"\n", b"\r\n", bytes(512)])
def test_bytes_after_a_record_are_no_damage(run, tail):
    file = run / "checkpoint/model-10.mpk"
    file.write_bytes(file.read_bytes() + tail)
    assert ckpttool.diff(file, FIXTURES / "burn/run/checkpoint/model-10.mpk").verdict == "identical"
    assert [note.code for note in ckpttool.open(file).notes] == ["trailing_data"]


def test_a_second_record_after_the_first_is_not_read_and_not_called_damage(run):
    file = run / "checkpoint/model-10.mpk"
    file.write_bytes(file.read_bytes() * 2)
    with pytest.raises(ckpttool.UnreadableError, match="look like more"):
        ckpttool.open(file)
