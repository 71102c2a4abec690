"""One policy for runs that score themselves in different ways."""

from pathlib import Path

import pytest
from support.trainings import Walk


def run_with(folder, **scores):
    walk = Walk()
    for epoch in range(4):
        walk.save(folder / f"epoch_{epoch}.pt", epoch=epoch, **{name: each[epoch] for name, each in scores.items()})


LOW_AT_1, HIGH_AT_0 = [3.0, 1.0, 2.0, 4.0], [0.9, 0.1, 0.2, 0.3]


@pytest.fixture
def tree(tmp_path):
    run_with(tmp_path / "loss", val_loss=LOW_AT_1)
    run_with(tmp_path / "acc", val_acc=HIGH_AT_0)
    run_with(tmp_path / "both", val_acc=HIGH_AT_0, val_loss=LOW_AT_1)
    run_with(tmp_path / "odd", val_wobble=LOW_AT_1)
    run_with(tmp_path / "none")
    return tmp_path


def left(tree):
    return {run.name: "".join(sorted(file.stem[-1] for file in run.iterdir())) for run in tree.iterdir()}


def test_each_run_goes_by_its_own_metric_and_one_without_is_skipped(tree, cli):
    outcome = cli("prune", tree, "-r", "--keep", 1, "--keep-best", 1, "--yes", "--json")
    assert outcome.code == 0
    assert left(tree) == {"loss": "13", "acc": "03", "both": "13", "odd": "0123", "none": "0123"}
    skipped = {Path(each["path"]).name: each["cause"] for each in outcome.json["skipped"]}
    assert skipped == {"odd": "mode_needed", "none": "no_scores"}


def test_a_run_takes_the_first_metric_that_it_has(tree, cli):
    metrics = ["--metric", "val_acc", "--metric", "val_loss", "--metric", "val_wobble:min"]
    outcome = cli("prune", tree, "-r", "--keep", 1, "--keep-best", 1, *metrics, "--yes")
    assert left(tree) == {"loss": "13", "acc": "03", "both": "03", "odd": "13", "none": "0123"}
    assert "Total: 5 runs, 20 checkpoints" in outcome.out and "4 skipped" in outcome.out


def test_where_every_run_has_all_the_metrics_each_counts(tmp_path, cli):
    for name in "ab":
        run_with(tmp_path / name, val_acc=HIGH_AT_0, val_loss=LOW_AT_1)
    cli("prune", tmp_path, "-r", "--keep", 1, "--keep-best", 1, "--metric", "val_acc", "--metric", "val_loss", "-y")
    assert left(tmp_path) == {"a": "013", "b": "013"}


def test_a_metric_that_no_run_has_is_an_error(tree, cli):
    outcome = cli("prune", tree, "-r", "--keep-best", 1, "--metric", "val_los", "--yes", "--json")
    assert (outcome.code, outcome.json["error"]["cause"]) == (2, "unknown_metric")


def test_ls_gives_a_total(tree, cli):
    assert cli("ls", tree).out.splitlines()[-1].startswith("Total: 5 runs, 20 checkpoints, ")
    assert cli("ls", tree, "--json").json["bytes"] == sum(file.stat().st_size for file in tree.rglob("*.pt"))
