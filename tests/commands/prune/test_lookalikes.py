"""Folders that look like a plain series, and in which pruning as if they were one would lose something."""

import shutil

import pytest
import torch
from support import FIXTURES, copy_of
from support.run_folders import DAY, names, save
from support.trainings import going

import ckpttool
from ckpttool import Policy


@pytest.mark.parametrize(
    "files",
    [
        {"warmup_step100.pt": {"step": 5000}, "warmup_step200.pt": {"step": 5000}},
        {"resnet_10epochs.pt": {}, "resnet_20epochs.pt": {}},
        {"epoch12_lr0.1.pt": {}, "epoch31_lr0.01.pt": {}},
        {"epoch12_wd0.1.pt": {}, "epoch31_wd0.01.pt": {}},
        {"warmup_epoch1.pt": {"epoch": 90}, "warmup_epoch5.pt": {"epoch": 90}},
        {"checkpoint_0.91.pt": {}, "checkpoint_0.52.pt": {}},
        {f"step_{step}-0000{shard}-of-00002.pt": {} for step in (1, 2) for shard in (1, 2)},
    ],
    ids=lambda files: next(iter(files)),
)
def test_numbers_that_count_no_saves(tmp_path, files):
    for seed, (name, facts) in enumerate(files.items()):
        save(tmp_path / name, seed, **facts)
    assert going(tmp_path) == []


def test_mere_copies_of_one_checkpoint_go_by_their_names(tmp_path):
    shutil.copy(save(tmp_path / "epoch_1.pt", step=7), tmp_path / "epoch_2.pt")
    assert going(tmp_path) == ["epoch_1.pt"]


def test_predictions_that_record_their_epoch(tmp_path):
    for epoch in (1, 2):
        torch.save({"epoch": epoch, "y_true": torch.ones(3)}, tmp_path / f"preds_val_epoch_{epoch}.pt")
    assert going(tmp_path, Policy(delete_all=True)) == []


def test_a_star_in_a_pattern_joins_dates_but_not_models(tmp_path):
    for epoch in (1, 2):
        for name in (f"{epoch}_net_G.pth", f"{epoch}_net_D.pth", f"run-{epoch}-2026010{epoch}.pt"):
            save(tmp_path / name)
    patterns = ["{epoch}_net_*.pth", "run-{epoch}-*.pt"]
    assert going(tmp_path, patterns=patterns) == ["1_net_D.pth", "1_net_G.pth", "run-1-20260101.pt"]


def test_names_with_a_date_get_a_pattern_suggested(tmp_path):
    for epoch in (1, 2, 3):
        save(tmp_path / f"epoch{epoch}_2026010{epoch}.pt")
    assert "--pattern 'epoch{epoch}_*.pt'" in ckpttool.prune(tmp_path, Policy(keep=1)).notes[0]


def test_the_last_whole_set_stays_when_a_job_died_between_its_files(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"pair/model_step{step}.pt", step, resumable=False)
        save(tmp_path / f"ranks/step{step}_rank0.pt", step)
    for step in (1, 2):
        torch.save({"state": {}, "param_groups": []}, tmp_path / f"pair/optimizer_step{step}.pt")
        save(tmp_path / f"ranks/step{step}_rank1.pt", step)
    assert going(tmp_path / "pair") == ["model_step1.pt", "optimizer_step1.pt"]
    assert going(tmp_path / "ranks") == ["step1_rank0.pt", "step1_rank1.pt"]


def test_the_other_half_of_a_gan_stays_with_the_last_good_generator(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"G_step{step}.pt", step, nan=step == 3)
        save(tmp_path / f"D_step{step}.pt", step)
    assert going(tmp_path) == ["D_step1.pt", "G_step1.pt"]
    assert "same point" in ckpttool.latest(tmp_path).notes[0]
    with pytest.raises(ckpttool.RefusedError, match="both the latest"):
        ckpttool.open(f"{tmp_path}@latest")


@pytest.mark.parametrize("inner", ["best/model.pt", "best_model/pytorch_model.bin"])
def test_a_best_model_inside_a_checkpoint(tmp_path, inner):
    for step in (1, 2, 3):
        save(tmp_path / f"step_{step}/model.pt", step)
    save(tmp_path / "step_1" / inner)
    assert going(tmp_path) == ["step_2"]


def test_folders_of_several_models(tmp_path):
    for step in (1, 2):
        for name in ("actor", "critic"):
            save(tmp_path / f"step_{step}/{name}.pt", step, resumable=False)
        (tmp_path / f"epoch_{step}").mkdir()
        torch.save({"x": torch.ones(2)}, tmp_path / f"epoch_{step}/embedded.pt")
    assert going(tmp_path) == ["step_1"]


def test_delete_broken_with_a_pin_deletes_nothing_whole(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"step_{step}.pt")
    assert going(tmp_path, Policy(delete_broken=True, pin="step_1.pt")) == []


def test_keep_0_leaves_more_than_a_base_model_with_a_higher_epoch(tmp_path):
    save(tmp_path / "pretrained_epoch_90.pt", age=DAY)
    for epoch in (1, 2):
        save(tmp_path / f"epoch_{epoch}.pt", age=10 - epoch)
    assert going(tmp_path, Policy(keep=0)) == ["epoch_1.pt"]


def test_milestones_go_by_the_name_where_it_outruns_the_epoch(tmp_path):
    for step in (500, 1000, 1500, 2000):
        save(tmp_path / f"checkpoint_{step}.pt", step, epoch=step // 1200)
    assert going(tmp_path, Policy(keep_every=1000)) == ["checkpoint_1500.pt", "checkpoint_500.pt"]


def test_a_best_file_stands_for_no_milestone(tmp_path):
    for step in (900, 1200, 1500, 1800):
        save(tmp_path / f"step_{step}.pt", step, step=step)
    save(tmp_path / "best.pt", step=1050)
    assert going(tmp_path, Policy(keep_every=1000)) == ["step_1500.pt", "step_900.pt"]


def test_a_later_stage_with_lower_epochs_is_the_latest(tmp_path):
    save(tmp_path / "stage1_epoch20.pt", age=DAY)
    save(tmp_path / "stage2_epoch2.pt", age=0)
    assert ckpttool.latest(tmp_path).path.name == "stage2_epoch2.pt"


@pytest.mark.parametrize("first", [0, 1])
def test_a_name_one_above_the_recorded_epoch(tmp_path, first):
    for epoch in range(3):
        save(tmp_path / f"epoch_{epoch + 1}.pt", epoch=epoch)
    (tmp_path / "metrics.csv").write_text(f"epoch,val_loss\n{first},0.5\n{first + 1},0.1\n{first + 2},0.9\n")
    assert ckpttool.best(tmp_path).path.name == "epoch_2.pt"


def test_lightnings_own_log_keeps_its_offset_as_a_metrics_file():
    run = FIXTURES / "lightning/version_0"
    assert ckpttool.best(run, metric="val_acc", metrics_file=run / "metrics.csv").path.name.startswith("epoch=8")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mid_batch", [False, True])
def test_lightning_with_two_optimizers_logs_batches_and_not_steps(tmp_path, mid_batch):
    from lightning.pytorch import LightningModule, Trainer, callbacks, loggers

    class Pair(LightningModule):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.automatic_optimization = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.step()

        def validation_step(self, batch):
            self.log("val_loss", float(self.current_epoch))

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.a, self.b)]

    saver = callbacks.ModelCheckpoint(save_top_k=-1, save_on_train_epoch_end=not mid_batch)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    batches = torch.utils.data.DataLoader(torch.ones(4, 1))
    Trainer(max_epochs=3, logger=loggers.CSVLogger(tmp_path), callbacks=[saver], **quiet).fit(Pair(), batches, batches)
    found = [(entry.step, entry.metrics["val_loss"]) for entry in ckpttool.ls(tmp_path).checkpoints]
    assert found == [(8, 0), (16, 1), (24, 2)]


def test_trainer_with_a_named_adapter(tmp_path):
    for step in (6, 12):
        folder = copy_of(FIXTURES / f"hf/trainer/checkpoint-{step}", tmp_path / f"checkpoint-{step}")
        (folder / "model.safetensors").unlink()
        (folder / "config.json").unlink()
        copy_of(FIXTURES / "hf/lora", folder / "mine")
    assert ckpttool.open(f"{tmp_path}@latest").config["r"] == 2
    ckpttool.prune(tmp_path, Policy(keep=1), apply=True)
    assert names(tmp_path) == ["checkpoint-12"]


def test_the_best_generator_keeps_its_unscored_discriminator(tmp_path):
    for step, fid in enumerate((9.0, 2.0, 5.0, 7.0), start=1):
        save(tmp_path / f"G_step{step}.pt", step, fid=fid)
        save(tmp_path / f"D_step{step}.pt", step)
    policy = Policy(keep=1, keep_best=1, drop_unscored=True)
    assert going(tmp_path, policy) == ["D_step1.pt", "D_step3.pt", "G_step1.pt", "G_step3.pt"]


@pytest.mark.parametrize(
    ("prefix", "is_best"),
    [("bestrq", False), ("bestiary", False), ("best", True), ("bestmodel", True), ("bestvalloss", True),
     ("bestdice", True), ("bestf1", True), ("bestsofar", True)],
)  # fmt: skip
def test_a_word_that_only_starts_with_best(tmp_path, prefix, is_best):
    for step in (1, 2):
        save(tmp_path / f"{prefix}_step_{step}.pt", step)
    assert going(tmp_path) == ([] if is_best else [f"{prefix}_step_1.pt"])


def test_an_experiment_called_final_gets_a_pattern_suggested(tmp_path):
    for step in range(4):
        save(tmp_path / f"final_run_step{step}.pt", step)
    assert going(tmp_path) == []
    assert "--pattern 'final_run_step{step}.pt'" in ckpttool.ls(tmp_path).notes[0]
    assert len(going(tmp_path, patterns=["final_run_step{step}.pt"])) == 3


def test_a_second_number_counts_only_if_it_is_the_recorded_step(tmp_path):
    for epoch, step in ((1, 50), (1, 90), (2, 130)):
        save(tmp_path / f"checkpoint_{epoch}_{step}.pt", step, step=step)
        save(tmp_path / f"epoch{epoch}_{step}.pt", step, step=step + 1)
    assert going(tmp_path) == ["checkpoint_1_50.pt", "checkpoint_1_90.pt"]


def test_saves_in_an_unknown_format_are_mentioned(tmp_path):
    for step in (1, 2):
        (tmp_path / f"step_{step}.caffemodel").write_bytes(b"\x82\xa6params\x00")
    listing = ckpttool.ls(tmp_path)
    assert (listing.checkpoints, "step_N.caffemodel: the 2 files cannot be read" in listing.notes[0]) == ([], True)
    assert [doubt.cause for doubt in ckpttool.prune(tmp_path, Policy(keep=1)).skipped] == ["unknown_format"]


def test_files_that_repeat_their_folders_count(tmp_path):
    for epoch in (9, 10):
        save(tmp_path / f"saves/epoch_{epoch}/model_epoch_{epoch}.pt", epoch, resumable=False)
        torch.save({"state": {}, "param_groups": []}, tmp_path / f"saves/epoch_{epoch}/optimizer_{epoch}.pt")
        save(tmp_path / f"run/epoch_10/model_epoch_{epoch}.pt", epoch)
    assert (going(tmp_path / "saves"), going(tmp_path / "run")) == (["epoch_9"], ["model_epoch_9.pt"])
    assert ckpttool.open(f"{tmp_path}/saves@latest").resume_obstacle is None


@pytest.mark.parametrize(("inner", "runs"), [("best", 1), ("best_val_loss", 1), ("best_lr", 2)])
def test_a_subfolder_named_best_never_takes_the_runs_slots(tmp_path, inner, runs):
    for step in (1, 2):
        save(tmp_path / f"step_{step}.pt", step, step=step)
        save(tmp_path / inner / f"step_{step + 7}.pt", step + 7, step=step + 7)
    assert len(ckpttool.ls(tmp_path).runs) == runs
    assert going(tmp_path, recursive=True) == ["step_1.pt", "step_8.pt"][:runs]
