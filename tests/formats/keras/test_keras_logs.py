"""Joining Keras's logs to its files, which record no epoch."""

import h5py
import numpy as np
import pytest
from support.log_files import events, table

import ckpttool

LOSSES = [0.75, 0.5, 0.25, 0.625, 0.875]


def legacy(path, version="2.2.4"):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = [b"dense"]
        if version:
            file.attrs["keras_version"] = version
        file["dense/kernel"] = np.arange(4.0) + len(list(path.parent.iterdir())) / 100
        file["dense"].attrs["weight_names"] = [b"kernel"]


def losses(folder):
    return [entry.metrics.get("val_loss") for entry in ckpttool.ls(folder).checkpoints]


@pytest.mark.parametrize(
    ("version", "numbers", "wanted"),
    [
        ("2.0.5", (0, 1, 2), LOSSES[:3]), ("2.0.5", (2, 3), LOSSES[2:4]), ("2.2.4", (2, 3), LOSSES[1:3]),
        ("2.2.4", (0, 1, 2), LOSSES[:3]), (None, (1, 2, 3, 4, 5), LOSSES), (None, (2, 3), [None, None]),
    ],
)  # fmt: skip
def test_names_count_from_0_in_old_releases(tmp_path, version, numbers, wanted):
    for number in numbers:
        legacy(tmp_path / f"weights.{number:02}.hdf5", version)
    table(tmp_path / "training.csv", dict(enumerate(LOSSES)), "epoch")
    assert losses(tmp_path) == wanted


@pytest.mark.parametrize("logged", [2, 5])
def test_a_log_that_lacks_the_scores_in_the_names_is_another_trainings(tmp_path, logged):
    for name in ("02-0.58", "04-0.66", "05-0.71"):
        legacy(tmp_path / f"faces.{name}.hdf5")
    table(tmp_path / "digits.log", dict(enumerate(LOSSES[:logged])), "epoch")
    assert losses(tmp_path) == [None] * 3
    assert "log_foreign" in [note.code for note in ckpttool.ls(tmp_path).notes]


def test_a_second_fit_does_not_score_the_first_ones_files(tmp_path):
    for name in ("01-0.75", "02-0.50", "03-0.11", "04-0.62"):
        legacy(tmp_path / f"weights.{name}.hdf5")
    table(tmp_path / "training.csv", dict(enumerate(LOSSES)), "epoch")
    assert losses(tmp_path) == [0.75, 0.5, None, 0.625]


def test_the_tensorboard_callbacks_folders(tmp_path):
    for number in (2, 3):
        legacy(tmp_path / f"models/weights.{number:02}.hdf5")
    logs = tmp_path / "logs/fit/20260105-093000"
    events(logs / "train", {"epoch_loss": dict.fromkeys(range(5), 9.0)})
    events(logs / "validation", {"epoch_loss": dict(enumerate(LOSSES)), "evaluation_loss_vs_iterations": {2: 0.1}})
    assert ckpttool.ls(tmp_path).checkpoints[0].metrics == {"loss": 9, "val_loss": 0.5}
