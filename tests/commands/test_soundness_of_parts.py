"""What makes a save unsound outside its model's own weights, and what only looks as if it did."""

import os

import pytest
import torch

import ckpttool


def weights(step, seed=0):
    torch.manual_seed(seed)
    return {f"layers.{n}.{kind}": torch.randn(8, 8)[rows] + step / 100 for n in (0, 1) for kind, rows in KINDS}


KINDS = ("weight", slice(None)), ("bias", 0)


def half(state, step):
    return dict(list(state.items())[:2]) if step == 3 else state


def masked(state):
    state["layers.1.bias"][0] = -torch.inf
    return state


RUNS = {
    "half a companion": (lambda s: {"G": {"model": weights(s)}, "D": {"model": half(weights(s, 1), s)}}, 2),
    "half an average": (lambda s: {"G": {"model": weights(s), "ema": half(weights(s), s)}}, 2),
    "a cache that is reset": (lambda s: {"G": {"model": weights(s) | {"rnn.hidden": torch.ones(4, 4) * (s < 2)}}}, 3),
    "a weight that is lost": (lambda s: {"G": {"model": weights(s) | {"fc.weight": torch.ones(4, 4) * (s < 3)}}}, 2),
    "a bias that masks a class": (lambda s: {"G": {"model": masked(weights(s))}}, 3),
}


@pytest.mark.parametrize("files_at, last_sound", RUNS.values(), ids=RUNS)
def test_validate_and_latest_agree_on_the_last_sound_save(tmp_path, files_at, last_sound):
    for step in (1, 2, 3):
        for name, state in files_at(step).items():
            torch.save(state | {"iteration": step * 100}, path := tmp_path / f"{name}_{step}00.pth")
            os.utime(path, (step, step))
    result = ckpttool.validate(tmp_path)
    assert result.ok is (last_sound == 3) and result.runs[0].last_sound.step == last_sound * 100
    assert ckpttool.latest(tmp_path, valid=True).checkpoints[0].entry.step == last_sound * 100
