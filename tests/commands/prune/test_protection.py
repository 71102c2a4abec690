"""What is not a save's own, what links need, what may be mended, and what happens when a removal fails."""

import errno
import itertools
import os
import shutil

import pytest
from support import FIXTURES, copy_of, cut_in_half
from support.run_folders import aged, names
from support.trainings import RUINS, Walk, going, series

import ckpttool
from ckpttool import Policy
from ckpttool.model.run import Entry
from ckpttool.ops.prune import rules, verify
from ckpttool.runs.ranking import Objective


def add(file, text="by hand"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.mark.parametrize("extra", ["merged/model.safetensors", "model-q4.gguf", "results.csv", "train.py", ".notes"])
def test_a_folder_with_anything_else_in_it_stays(tmp_path, extra):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    add(run / "checkpoint-6" / extra)
    plan = ckpttool.prune(run, Policy(keep=1))
    assert (plan.delete, plan.keep[0].reasons) == ([], (f"it also holds {extra.partition('model.s')[0]}",))
    assert "checkpoint-6" in going(run, Policy(delete_all=True))


def test_files_that_every_save_has_are_its_own_but_for_models_added_later(tmp_path):
    series(tmp_path, "step_{}/model.pt", (1, 2, 3), counter="step")
    add(tmp_path / "step_1/.DS_Store")
    for step in (1, 2, 3):
        add(tmp_path / f"step_{step}/samples/grid_{step}.png")
    assert going(tmp_path) == ["step_1", "step_2"]
    for step in (1, 2, 3):
        add(tmp_path / f"step_{step}/export.gguf")
    assert going(tmp_path) == []


@pytest.mark.parametrize("link", ["wandb/run-a/files/model.pt", ".release/model.pt"])
def test_links_in_folders_that_hold_no_runs(tmp_path, link):
    series(tmp_path, "epoch_{}.pt", (1, 2, 3))
    (tmp_path / link).parent.mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / "epoch_1.pt")
    assert going(tmp_path) == ["epoch_2.pt"]


@pytest.mark.parametrize(
    ("siblings", "is_cut", "goes"), [(True, False, False), (False, False, False), (True, True, True)]
)
def test_a_distributed_checkpoint_that_lost_only_its_metadata_can_be_mended(tmp_path, siblings, is_cut, goes):
    run = copy_of(FIXTURES / "dcp/run", tmp_path / "run")
    (run / "step_10/.metadata").unlink()
    if is_cut:
        cut_in_half(next((run / "step_10").glob("*.distcp")))
    if not siblings:
        shutil.rmtree(run / "step_5")
    assert going(aged(run), Policy(delete_broken=True)) == ["step_10"] * goes


def test_a_git_lfs_pointer_can_be_mended(tmp_path):
    series(tmp_path, "epoch_{}.pt", (1, 2))
    add(tmp_path / "epoch_3.pt", "version https://git-lfs.github.com/spec/v1\n")
    assert going(aged(tmp_path), Policy(delete_broken=True)) == []


def test_a_removal_that_fails_is_reported_and_the_rest_go_on(tmp_path, cli, monkeypatch):
    for run in "ab":
        series(tmp_path / run, "epoch_{}.pt", (1, 2, 3))

    def refusing(real):
        def call(path, *rest, **options):
            if str(path).endswith("a/epoch_1.pt"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path, *rest, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("unlink", "rename"):
            patch.setattr(os, name, refusing(getattr(os, name)))
        done = cli("prune", tmp_path, "--recursive", "--keep", 1, "--yes")
    assert (done.code, "3 of 4 checkpoints were removed, but not" in done.err) == (2, True)
    assert (names(tmp_path / "a"), names(tmp_path / "b")) == (["epoch_1.pt", "epoch_3.pt"], ["epoch_3.pt"])
    assert going(tmp_path / "a") == ["epoch_1.pt"]


def test_what_cannot_be_read_is_neither_damaged_nor_absent(tmp_path, cli, monkeypatch):
    series(tmp_path, "epoch_{}.pt", (1, 2), val_loss=0.5)
    real = os.open

    def denied(path, *rest, **options):
        if str(path).endswith("epoch_2.pt"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *rest, **options)

    monkeypatch.setattr(os, "open", denied)
    for command in (
        ("latest", tmp_path),
        ("best", tmp_path),
        ("validate", tmp_path),
        ("inspect", f"{tmp_path}@latest"),
    ):
        error = cli(*command, "--json").json["error"]
        assert (error["cause"], error["path"]) == ("permission_denied", str(tmp_path / "epoch_2.pt"))


@pytest.mark.parametrize("link", ["wandb/run-a/files/model.pt", ".release/model.pt"])
def test_a_link_in_a_tracker_s_or_hidden_folder_beside_the_run_protects(tmp_path, link):
    series(tmp_path / "run", "epoch_{}.pt", range(3))
    (tmp_path / link).parent.mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / "run" / "epoch_0.pt")
    assert going(tmp_path / "run") == ["epoch_1.pt"]


def test_a_best_file_of_another_model_does_not_stand_in(tmp_path):
    series(tmp_path, "epoch_{}.pt", range(3))
    Walk(width=8).save(tmp_path / "best.pt")
    assert going(tmp_path, Policy(keep=0)) == ["epoch_0.pt", "epoch_1.pt"]


def test_a_long_tail_of_nan_is_decided_in_a_few_rounds(tmp_path, monkeypatch):
    walk = series(tmp_path, "epoch_{}.pt", range(3))
    series(tmp_path, "epoch_{}.pt", range(3, 15), walk, spoil=RUINS["NaN in b.weight"])
    rounds, decide = [], verify.decide
    monkeypatch.setattr(verify, "decide", lambda case: rounds.append(case) or decide(case))
    assert going(tmp_path) == sorted(f"epoch_{number}.pt" for number in range(14) if number != 2)
    assert len(rounds) == 2


def test_the_best_by_a_log_that_may_be_one_epoch_off_stays_too(tmp_path):
    losses = [3.0, 1.0, 2.0, 4.0, 5.0]
    line = [
        Entry(path=tmp_path / f"{n}.pt", run=tmp_path, metrics={"loss": loss}, shifted_metrics={"loss": after})
        for n, (loss, after) in enumerate(itertools.pairwise(losses))
    ]
    kept = rules.by_rules(line, Policy(keep=0, keep_best=1), [Objective("loss", "min")])
    assert [each.entry for each in kept] == [line[1], line[0]]
