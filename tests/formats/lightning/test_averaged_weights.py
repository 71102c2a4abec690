"""Lightning's weight averaging."""

import torch
from support import FIXTURES

import ckpttool


def test_lightning_with_averaged_weights(tmp_path):
    state = torch.load(FIXTURES / "lightning/version_0/checkpoints/last.ckpt")
    torch.save({**state, "current_model_state": dict(state["state_dict"])}, tmp_path / "averaged.ckpt")
    checkpoint = ckpttool.open(tmp_path / "averaged.ckpt")
    assert list(checkpoint.by_role("model")) == list(state["state_dict"])
    assert "current_model_state/net.0.weight" in checkpoint.by_role("other")
    assert "averaged" in checkpoint.notes[0]
