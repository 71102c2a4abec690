"""Which files are checkpoints, in what order and state."""

import os
import shutil

import pytest
import torch
from support import FIXTURES, copy_of, cut_in_half
from support.run_folders import loop, save

import ckpttool


def listed(folder, field="kind", **options):
    return {entry.name: getattr(entry, field) for entry in ckpttool.ls(folder, **options).checkpoints}


def latest(folder):
    path = ckpttool.latest(folder).path
    return path and path.relative_to(folder).as_posix()


@pytest.mark.parametrize(
    ("folder", "first", "newest", "own"),
    [
        ("torch/epochs", "epoch_1.pt", "epoch_12.pt", 12),
        ("torch/timm", "checkpoint-6.pth.tar", "last.pth.tar", 5),
        ("hf/trainer", "checkpoint-6", "checkpoint-18", 3),
        ("hf/accelerate", "checkpoint_9", "checkpoint_10", 2),
        ("nnabla/adam", "checkpoint_5.json", "checkpoint_100.json", 3),
        ("emmental/one-file", "checkpoint_4.pth", "checkpoint_12.pth", 3),
        ("emmental/three-files", "checkpoint_0.5.model.pth", "checkpoint_3.model.pth", 6),
        ("graphcore/run", "step_8", "step_16", 2),
    ],
)
def test_real_runs(folder, first, newest, own):
    entries = [entry for entry in ckpttool.ls(FIXTURES / folder).checkpoints if entry.is_own]
    assert (entries[0].name, latest(FIXTURES / folder), len(entries)) == (first, newest, own)


def test_order_is_by_recorded_step_then_by_number_and_never_by_text_or_time(tmp_path):
    for age, step in enumerate([900, 9900, 10000]):
        save(tmp_path / "named" / f"gpt2-step{step}.pth", age=age * 100)
    assert list(listed(tmp_path / "named")) == ["gpt2-step900.pth", "gpt2-step9900.pth", "gpt2-step10000.pth"]
    save(tmp_path / "recorded/checkpoint_1.pt", step=500)
    save(tmp_path / "recorded/checkpoint_2.pt", step=20)
    assert latest(tmp_path / "recorded") == "checkpoint_1.pt"


def test_a_step_that_restarts_each_epoch(tmp_path):
    for epoch, step in [(1, 500), (2, 100), (2, 300)]:
        save(tmp_path / f"epoch{epoch}_step{step}.pt")
    assert latest(tmp_path) == "epoch2_step300.pt"


@pytest.mark.parametrize("is_copied", [False, True])
def test_an_epoch_that_restarts_when_training_resumes(tmp_path, is_copied):
    for step, epoch in [(100, 1), (200, 2), (300, 0), (400, 1)]:
        for name in ("step", "ema_step"):
            age = step if is_copied else 500 - step
            save(tmp_path / f"{name}_{step}.pt", step=step, epoch=epoch, resumable=name == "step", age=age)
    assert latest(tmp_path) == "step_400.pt"


def test_batch_numbers_that_each_epoch_writes_over(tmp_path):
    for age, (step, epoch) in enumerate([(100, 4), (300, 3), (200, 3)]):
        save(tmp_path / f"step_{step}.pt", step=step, epoch=epoch, age=age)
    assert latest(tmp_path) == "step_100.pt"


@pytest.mark.parametrize("name", ["gpt2-step{}.pth", "checkpoint_{}.pt"])
def test_steps_within_one_epoch_are_a_series(tmp_path, name):
    save(tmp_path / "best.pt", epoch=0, age=100)
    for step in (900, 1000):
        save(tmp_path / name.format(step), step, epoch=0, age=0)
    assert listed(tmp_path)[name.format(900)] == "numbered"
    assert latest(tmp_path) == name.format(1000)


def test_each_name_pattern_is_a_series(tmp_path):
    for name in (
        "epoch_{}.pt",
        "disc_step_{}.pt",
        "fold1_epoch{}.pt",
        "fold2_epoch{}.pt",
        "lr0.1_ep{}.pt",
        "lr0.2_ep{}.pt",
    ):
        for number in (1, 2):
            save(tmp_path / name.format(number))
    for name in ("net-ep1-0.52.pt", "net-ep2-0.41.pt", "ep1_0.5.pt", "ep1_0.7.pt"):
        save(tmp_path / name)
    series = listed(tmp_path, "series")
    assert len(set(series.values())) == 9
    assert series["net-ep1-0.52.pt"] == series["net-ep2-0.41.pt"]


def test_a_bare_number_counts_only_if_every_file_agrees(tmp_path, cli):
    for number in (1, 2, 3):
        save(tmp_path / f"agrees_{number}.pt", step=number)
        save(tmp_path / f"fold_{number}.pt", epoch=number)
        save(tmp_path / f"consolidated.0{number}.pth")
        save(tmp_path / f"model_{number}.pt", step=min(number, 2))
    save(tmp_path / "resnet50.pt")
    kinds = listed(tmp_path)
    assert {name for name in kinds if kinds[name] == "numbered"} == {"agrees_1.pt", "agrees_2.pt", "agrees_3.pt"}
    assert "--pattern 'model_{step}.pt'" in cli("ls", tmp_path).err
    assert listed(tmp_path, patterns=["model_{step}.pt"])["model_3.pt"] == "numbered"


def test_unrelated_tensor_files_are_not_checkpoints(tmp_path):
    loop(tmp_path, [1.0])
    torch.save({"logits": torch.ones(3), "step": 5}, tmp_path / "preds_step5.pt")
    torch.save({"fc.weight": torch.ones(3)}, tmp_path / "grads_step5.pt")
    torch.save({"x": torch.ones(3)}, tmp_path / "probe_epoch_5.pt")
    torch.save(torch.ones(3), tmp_path / "epoch_5.pt")
    (tmp_path / "step_5.txt").write_text("notes")
    (tmp_path / "samples_epoch_5").mkdir()
    (tmp_path / "samples_epoch_5/a.png").write_bytes(b"\x89PNG")
    assert list(listed(tmp_path)) == ["step_100.pt"]


def test_best_and_last_files_count_only_when_they_match_no_other(tmp_path):
    loop(tmp_path, [3.0, 2.0, 2.5])
    save(tmp_path / "best_weights.pt", 2, resumable=False)
    (tmp_path / "last.pt").symlink_to("step_300.pt")
    save(tmp_path / "best_ema.pt", 77, step=200)
    copies = {name: path and path.name for name, path in listed(tmp_path, "copy_of").items() if name[0] != "s"}
    assert copies == {"best_weights.pt": "step_200.pt", "last.pt": "step_300.pt", "best_ema.pt": None}


def test_one_rolling_checkpoint_beside_its_best(tmp_path):
    save(tmp_path / "checkpoint.pth.tar", 2, epoch=9)
    save(tmp_path / "model_best.pth.tar", 1, epoch=4, age=0)
    assert latest(tmp_path) == "checkpoint.pth.tar"


def test_latest_passes_over_what_is_not_whole_or_cannot_be_resumed_from(tmp_path, cli):
    loop(tmp_path, [1.0, 1.0, 1.0])
    cut_in_half(tmp_path / "step_300.pt")
    save(tmp_path / "step_400.pt", resumable=False, step=400)
    save(tmp_path / "step_500.pt.tmp", step=500)
    save(tmp_path / "model_final.pt", 9, step=900)
    found = cli("latest", tmp_path)
    assert (found.code, found.out) == (0, f"{tmp_path / 'step_200.pt'}\n")
    assert "step_300.pt, which is damaged" in found.err
    assert list(listed(tmp_path, "status").values()) == ["complete"] * 2 + [
        "damaged",
        "complete",
        "incomplete",
        "complete",
    ]


@pytest.mark.parametrize(
    ("fixture", "last_written", "previous"),
    [
        ("hf/trainer", "checkpoint-18/trainer_state.json", "checkpoint-12"),
        ("hf/accelerate", "checkpoint_10/random_states_0.pkl", "checkpoint_9"),
        ("graphcore/run", "step_16/training_state.pt", "step_8"),
        ("nnabla/adam", "checkpoint_100.json", "checkpoint_10.json"),
        ("emmental/three-files", "checkpoint_3.scheduler.pth", "checkpoint_2.5.model.pth"),
    ],
)
def test_unfinished_saves(tmp_path, fixture, last_written, previous):
    run = copy_of(FIXTURES / fixture, tmp_path / "run")
    (run / last_written).unlink()
    assert latest(run) == previous
    assert list(listed(run, "status").values()).count("incomplete") == 1


def test_what_merely_cannot_be_read_is_not_called_damaged(tmp_path, cli):
    loop(tmp_path, [1.0])
    (tmp_path / "step_200.pt").write_bytes(b"some format that is not known")
    assert "step_200.pt, which is unreadable" in cli("latest", tmp_path).err
    assert "damaged" not in cli("ls", tmp_path).out.replace(str(tmp_path), "")


def test_folders_of_a_plain_loop(tmp_path):
    for step in (9, 10):
        save(tmp_path / f"step_{step}/model.pt", step, resumable=False)
        torch.save({"state": {}, "param_groups": []}, tmp_path / f"step_{step}/optimizer.pt")
    (tmp_path / "step_11").mkdir()
    assert listed(tmp_path, "status") == {"step_9": "complete", "step_10": "complete", "step_11": "incomplete"}
    assert listed(tmp_path, "resumable")["step_10"]


def test_nothing_to_resume_is_exit_1_and_several_runs_exit_2(tmp_path, cli):
    for folder in (tmp_path, tmp_path / "missing"):
        assert (cli("latest", folder).code, cli("latest", folder).out) == (1, "")
    assert cli("ls", tmp_path, "--json").json["checkpoints"] == []
    loop(tmp_path / "a/checkpoints", [1.0])
    save(tmp_path / "a/export/model.pt")
    assert latest(tmp_path) == "a/checkpoints/step_100.pt"
    loop(tmp_path / "b", [1.0])
    refused = cli("latest", tmp_path)
    assert (refused.code, "a/checkpoints" in refused.err, f"{tmp_path / 'b'}" in refused.err) == (2, True, True)


def test_runs_whose_own_names_look_like_checkpoints_stay_runs(tmp_path):
    for name in ("epochs_10", "epochs_20"):
        shutil.copytree(FIXTURES / "hf/trainer", tmp_path / name)
    assert [run.path.name for run in ckpttool.ls(tmp_path).runs] == ["epochs_10", "epochs_20"]


def test_lightning_names_cut_at_a_slash(tmp_path):
    for old in (FIXTURES / "lightning/version_0/checkpoints").glob("epoch*"):
        new = tmp_path / old.name.replace("val_loss", "val/loss")
        new.parent.mkdir()
        shutil.copy(old, new)
    assert latest(tmp_path) == "epoch=11-step=48-val/loss=0.48.ckpt"
    ckpttool.prune(tmp_path, ckpttool.Policy(keep=1), apply=True)
    assert os.listdir(tmp_path) == ["epoch=11-step=48-val"]


def test_at_forms(cli, tmp_path):
    run = FIXTURES / "torch/epochs"
    forms = {"latest": 12, "best": 7, "best:val_acc": 10, "best:val_acc:min": 1, "50": 2, "epoch:3": 3}
    assert {form: ckpttool.open(f"{run}@{form}").epoch for form in forms} == forms
    assert "nearest are 25, 50, 75" in cli("inspect", f"{run}@51").err
    assert cli("inspect", f"{run}@newest").code == 2
    with pytest.raises(ckpttool.RefusedError, match="epochs@latest"):
        ckpttool.open(run)
    loop(tmp_path / "run", [1.0])
    assert ckpttool.open(save(tmp_path / "run@latest", step=7)).step == 7


def test_inspect_on_a_run_is_ls_and_its_final_model_is_what_opens(cli):
    run = FIXTURES / "hf/trainer"
    assert cli("inspect", run, "--json").json == cli("ls", run, "--json").json
    assert ckpttool.open(run).path == run
    shown = cli("ls", run).out
    assert all(mark in shown for mark in ("latest", "best eval_loss", "final model = checkpoint-12", "█▁▆"))


def test_a_subfolder_that_cannot_be_listed_is_mentioned(tmp_path, cli, monkeypatch):
    loop(tmp_path / "open", [1.0])
    loop(tmp_path / "closed", [1.0])
    real = os.scandir

    def scandir(path):
        if os.path.basename(path) == "closed":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    for command in ("ls", "validate"):
        done = cli(command, tmp_path)
        assert "closed: permission denied" in done.out + done.err


def test_a_fractional_epoch_is_shown_short_and_can_be_typed_as_shown(tmp_path, cli):
    for step in (100, 200):
        save(tmp_path / f"step_{step}.pt", step=step, epoch=step / 3)
    assert " 33.3333 " in cli("ls", tmp_path).out
    assert ckpttool.open(f"{tmp_path}@epoch:33.3333").step == 100
    assert ckpttool.open(f"{tmp_path}@epoch:{200 / 3}").step == 200
