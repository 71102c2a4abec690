"""accelerate's `save_state` folders."""

import torch

import ckpttool


def test_accelerate_with_two_models(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    accelerator.save_state(tmp_path)
    checkpoint = ckpttool.open(tmp_path)
    assert checkpoint.parts == ("model", "model_1")
    assert checkpoint.by_role()["model_1.weight"].shape == (1, 3)
