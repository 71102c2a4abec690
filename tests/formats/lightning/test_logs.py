"""Real Lightning trainings whose checkpoints lie away from their logs."""

import pytest
import torch
from support.run_folders import aged

import ckpttool
from ckpttool import Policy

pytestmark = pytest.mark.filterwarnings("ignore")
LOSSES = [0.75, 0.25, 0.5, 1.0]


def train(root, *, epochs=4, worse=0.0, width=1, logger="csv", resume=None, savers=({"dirpath": "ck"},)):
    from lightning.pytorch import LightningModule, Trainer, callbacks, loggers

    class Model(LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, width)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log("val_loss", LOSSES[self.current_epoch] + worse)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    by_name = {"csv": loggers.CSVLogger(root / "logs", "mine"), "events": loggers.TensorBoardLogger(root), None: False}
    saving = [callbacks.ModelCheckpoint(**{"save_top_k": -1, **s, "dirpath": root / s["dirpath"]}) for s in savers]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = Trainer(max_epochs=epochs, logger=by_name[logger], callbacks=saving, **quiet)
    batches = torch.utils.data.DataLoader(torch.ones(2, 1))
    trainer.fit(Model(width), batches, batches, ckpt_path=resume)


def losses(folder, **options):
    return [entry.metrics.get("val_loss") for entry in ckpttool.ls(folder, **options).checkpoints]


@pytest.mark.parametrize("logger", ["csv", "events"])
def test_the_logs_of_a_resumed_training_are_joined(tmp_path, logger):
    train(tmp_path, epochs=2, logger=logger)
    train(tmp_path, logger=logger, resume=tmp_path / "ck/epoch=1-step=4.ckpt")
    assert losses(tmp_path) == losses(tmp_path / "ck") == LOSSES
    assert "version_1" in ckpttool.ls(tmp_path).notes[0]


def test_a_log_of_other_settings_or_another_time_is_not_joined(tmp_path):
    train(tmp_path, logger=None)
    train(tmp_path, width=2, savers=[{"dirpath": "wide"}])
    assert losses(tmp_path / "ck") == [None] * 4
    train(tmp_path, savers=[{"dirpath": "later"}])
    aged(tmp_path / "ck")
    assert (losses(tmp_path / "ck"), losses(tmp_path / "wide"), losses(tmp_path / "later")) == (
        [None] * 4,
        LOSSES,
        LOSSES,
    )


@pytest.mark.parametrize("second", ["ck", "other"])
def test_of_two_logs_that_fit_the_user_names_one(tmp_path, second):
    train(tmp_path)
    train(tmp_path, worse=1.0, savers=[{"dirpath": second}])
    assert set(losses(tmp_path / "ck")) == {None}
    assert "--metrics-file" in ckpttool.ls(tmp_path / "ck").notes[0]
    assert set(losses(tmp_path / "ck", metrics_file=tmp_path / "logs/mine/version_0/metrics.csv")) == set(LOSSES)


def test_a_recorded_score_tells_the_logs_apart(tmp_path):
    train(tmp_path, savers=[{"dirpath": "ck", "monitor": "val_loss"}])
    train(tmp_path, worse=1.0, savers=[{"dirpath": "other"}])
    aged(tmp_path / "ck")
    assert ckpttool.ls(tmp_path / "ck").notes == (f"scores are taken from {tmp_path / 'logs/mine/version_0'}",)


def test_a_best_subfolder_is_part_of_the_run(tmp_path):
    train(
        tmp_path,
        logger=None,
        savers=[{"dirpath": "ck"}, {"dirpath": "ck/best", "monitor": "val_loss", "save_top_k": 2}],
    )
    assert ckpttool.latest(tmp_path).path == tmp_path / "ck/epoch=3-step=8.ckpt"
    assert [pick.entry.epoch for pick in ckpttool.best(tmp_path, top=3).checkpoints] == [1, 2]
    ckpttool.prune(tmp_path, Policy(keep=1), apply=True)
    assert len(list(tmp_path.glob("ck/best/*.ckpt"))) == 2
    assert not (tmp_path / "ck/epoch=0-step=2.ckpt").exists()
    assert (ckpttool.best(tmp_path).checkpoints[0].value, ckpttool.latest(tmp_path).checkpoints[0].entry.epoch) == (
        0.25,
        3,
    )


@pytest.mark.parametrize("save_last", [True, False])
@pytest.mark.parametrize(("template", "best"), [("{val_loss:.2f}", "val_loss=0.25.ckpt"), ("model", "model-v1.ckpt")])
def test_files_whose_names_have_no_count_are_ranked_and_never_pruned(tmp_path, template, best, save_last):
    saver = {"dirpath": "ck", "monitor": "val_loss", "filename": template, "save_last": save_last}
    train(tmp_path, logger=None, savers=[saver])
    assert ckpttool.best(tmp_path).path.name == best
    assert ckpttool.latest(tmp_path).checkpoints[0].entry.step == 8
    assert not ckpttool.prune(tmp_path, Policy(keep=1)).delete


def test_old_releases_keep_no_list_of_the_top_few(tmp_path):
    for name, step, score in (("epoch=0-step=29", 30, 0.25), ("epoch=1-step=59", 60, 0.5), ("last", 90, 0.5)):
        callback = {"monitor": "val_loss", "current_score": torch.tensor(score), "best_model_score": torch.tensor(0.25)}
        callback["best_model_path"] = "runs/epoch=0-step=29.ckpt"
        state = {"pytorch-lightning_version": "1.4.4", "global_step": step, "callbacks": {"ModelCheckpoint": callback}}
        torch.save({**state, "state_dict": {"fc.weight": torch.ones(2, 2) * step}}, tmp_path / f"{name}.ckpt")
    assert losses(tmp_path) == [0.25, 0.5, None]
