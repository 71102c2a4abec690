"""What one save of each trainer records by itself."""

import shutil

import pytest
from support.trainers import TRAINERS

import ckpttool


@pytest.mark.parametrize(
    ("path", "step", "epoch"),
    [
        ("vits/G_0.pth", 0, 1),
        ("vits/D_3000.pth", 3000, 2),
        ("mmengine/best_accuracy_top1_epoch_2.pth", 4, 2),
        ("detectron2/model_0004999.pth", 4999, None),
        ("torchtitan/checkpoint/step-500", 500, None),
        ("ultralytics_finished/weights/best.pt", None, None),
        ("kohya/inkstyle-000006-state", 900, 6),
    ],
)
def test_counters(path, step, epoch):
    checkpoint = ckpttool.open(TRAINERS / path)
    assert (checkpoint.step, checkpoint.epoch) == (step, epoch)


@pytest.mark.parametrize(
    ("name", "step", "epoch"), [("G_latest.pth", None, 2), ("G_2.pth", None, 2), ("waveglow_2.pt", 2, None)]
)
def test_an_iteration_is_an_epoch_only_under_the_names_of_vits(tmp_path, name, step, epoch):
    checkpoint = ckpttool.open(shutil.copy(TRAINERS / "vits/G_3000.pth", tmp_path / name))
    assert (checkpoint.step, checkpoint.epoch) == (step, epoch)


def test_ultralytics_is_ranked_by_its_fitness():
    [pick] = ckpttool.best(TRAINERS / "ultralytics_finished").checkpoints
    assert (pick.path.name, pick.metric, pick.value) == ("best.pt", "fitness", 0.348)


def test_kohyas_settings_are_its_config():
    config = ckpttool.open(TRAINERS / "kohya/inkstyle-000006.safetensors").config
    assert config == {"num_epochs": 10, "network_module": "networks.lora", "network_dim": 2}
