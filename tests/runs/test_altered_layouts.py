"""The frameworks' own runs, after people and restarts have been at them."""

import json
import math
import shutil

import pytest
import torch
from support import FIXTURES, copy_of, cut_in_half
from support.run_folders import aged, loop, names, save

import ckpttool
from ckpttool import Policy
from ckpttool.adapters.common.filenames import parse_name


def run_of(fixture, tmp_path):
    return copy_of(FIXTURES / fixture, tmp_path / "run")


def listed(run):
    return {entry.name: entry for entry in ckpttool.ls(run).checkpoints}


def prune(run, **rules):
    return ckpttool.prune(aged(run), Policy(**rules), apply=True)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("name", ["best.json", "checkpoint_best.json", "release.json"])
def test_a_copied_nnabla_index_keeps_its_files(tmp_path, name):
    run = run_of("nnabla/adam", tmp_path)
    shutil.copy(run / "checkpoint_5.json", run / name)
    (run / "settings.json").write_text('{"params_path": "params_10.h5"}')
    prune(run, keep=1, delete_broken=True)
    assert {n: entry.status for n, entry in listed(run).items()} == {
        name: "complete",
        "checkpoint_100.json": "complete",
    }


@pytest.mark.parametrize(("name", "stays"), [("pretrained.h5", True), ("resnet50.h5", True), ("net_iter5.h5", False)])
def test_an_nnabla_index_takes_only_numbered_files_with_it(tmp_path, name, stays):
    run = run_of("nnabla/adam", tmp_path)
    (run / "params_5.h5").rename(run / name)
    edit_json(run / "checkpoint_5.json", params_path=f"/elsewhere/{name}")
    prune(run, keep=1)
    assert ("checkpoint_5.json" in names(run), name in names(run)) == (False, stays)


@pytest.mark.parametrize(("stage", "stays"), [(2, True), (3, False)])
@pytest.mark.parametrize("damage", [lambda file: file.unlink(), cut_in_half])
def test_deepspeeds_stored_weights_are_spared_where_they_are_whole(tmp_path, stage, stays, damage):
    run = copy_of(FIXTURES / f"deepspeed/zero{stage}/global_step2", tmp_path / "global_step2").parent
    damage(next(run.glob("*/*rank_1*optim*")))
    prune(run, delete_broken=True)
    assert (run / "global_step2").exists() == stays


def test_a_universal_deepspeed_checkpoint_is_not_taken_for_a_broken_one(tmp_path):
    folder = copy_of(FIXTURES / "deepspeed/zero3/global_step2", tmp_path / "global_step2_universal")
    (folder / "zero").mkdir()
    for file in folder.glob("*optim*"):
        file.unlink()
    assert not prune(tmp_path, delete_broken=True).delete
    assert listed(tmp_path)[folder.name].error.cause == "unsupported"


def test_a_second_keras_fit_does_not_score_the_firsts_files(tmp_path):
    run = run_of("keras/run", tmp_path)
    with (run / "training.log").open("a") as log:
        log.write("0;0.2;0.1\n")
    assert [bool(entry.metrics) for entry in listed(run).values()] == [False, True, True]
    assert ckpttool.best(run).path.name == "model.03-0.72.keras"


@pytest.mark.parametrize("template", ["net0.35-{0:02}.keras", "model.{0:02}-lr0.00{0}.keras"])
def test_a_setting_in_a_keras_name_need_not_be_in_the_log(tmp_path, template):
    run = run_of("keras/run", tmp_path)
    for epoch, file in enumerate(sorted(run.glob("*.keras")), start=1):
        file.rename(run / template.format(epoch))
    assert [round(entry.metrics["val_loss"], 2) for entry in listed(run).values()] == [0.86, 0.74, 0.72]


def test_emmentals_best_file_still_wins_once_its_original_is_gone(tmp_path):
    run, metric = run_of("emmental/three-files", tmp_path), "sentiment/toy/valid/loss"
    assert ckpttool.best(run, metric=metric).path.name == "checkpoint_2.model.pth"
    prune(run, keep=1)
    assert ckpttool.best(run, metric=metric).path.name == "best_model_sentiment_toy_valid_loss.model.pth"


def test_a_best_file_wins_over_a_metric_that_was_only_guessed(tmp_path):
    loop(tmp_path, [0.5, 0.6])
    save(tmp_path / "best.pt", 9)
    picks = ckpttool.best(tmp_path)
    assert (picks.path.name, "by --metric val_loss, it would be step_100.pt" in picks.notes[0]) == ("best.pt", True)
    assert list(ckpttool.ls(tmp_path).best) == [tmp_path / "best.pt"]
    assert ckpttool.best(tmp_path, metric="val_loss").path.name == "step_100.pt"


def test_timms_recovery_file_does_not_get_its_epochs_score(tmp_path):
    run = run_of("torch/timm", tmp_path)
    state = torch.load(run / "checkpoint-6.pth.tar", weights_only=False) | {"epoch": 9}
    del state["metric"]
    torch.save(state, run / "recovery-9-100.pth.tar")
    assert listed(run)["recovery-9-100.pth.tar"].metrics == {}


def test_a_renamed_trainer_folder_can_be_best_and_a_copy_is_no_second_one(tmp_path):
    run = run_of("hf/trainer", tmp_path)
    (run / "checkpoint-12").rename(run / "release")
    shutil.copytree(run / "checkpoint-18", run / "spare")
    assert [pick.path.name for pick in ckpttool.best(run, top=9).checkpoints][:1] == ["release"]
    assert len(ckpttool.best(run, top=9).checkpoints) == 3
    assert ckpttool.latest(run).path.name == "checkpoint-18"


def test_a_trainer_run_that_went_on_after_its_end_keeps_its_scores(tmp_path):
    run = run_of("hf/trainer", tmp_path)
    (run / "trainer_state.json").unlink()
    history = [{"step": 12, "train_runtime": 1.0}, {"step": 18, "eval_loss": 0.25}]
    history += [{"step": 18, "train_runtime": 1.0}, {"step": 18, "eval_loss": 0.125}]
    edit_json(run / "checkpoint-18/trainer_state.json", log_history=history)
    assert listed(run)["checkpoint-18"].metrics == {"eval_loss": 0.25}


def test_a_hidden_file_does_not_unmake_a_lightning_name_with_a_slash(tmp_path):
    source = FIXTURES / "lightning/version_0/checkpoints/epoch=2-step=12-val_loss=0.51.ckpt"
    (tmp_path / "epoch=2-val").mkdir()
    shutil.copy(source, tmp_path / "epoch=2-val/loss=0.51.ckpt")
    (tmp_path / "epoch=2-val/.DS_Store").touch()
    assert listed(tmp_path)["epoch=2-val/loss=0.51.ckpt"].kind == "numbered"


def test_nan_weights_with_a_good_score_do_not_cost_the_best_good_one(tmp_path):
    loop(tmp_path, [0.2, 0.1, 0.3, 0.4])
    save(tmp_path / "step_200.pt", nan=True, step=200, val_loss=0.1)
    prune(tmp_path, keep=1, keep_best=1)
    assert names(tmp_path) == ["step_100.pt", "step_200.pt", "step_400.pt"]


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("val_loss=12", {"val_loss": 12}),
        ("val_loss=12-v1", {"val_loss": 12}),
        ("val_loss=inf", {"val_loss": math.inf}),
        ("reward=-inf", {"reward": -math.inf}),
        ("precision=16", {}),
        ("val_fold=2", {}),
        ("loss=infonce", {}),
    ],
)
def test_whole_and_infinite_scores_in_a_name(text, scores):
    assert parse_name(f"epoch=3-{text}.ckpt").metrics == scores
