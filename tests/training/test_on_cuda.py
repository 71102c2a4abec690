"""State on a GPU, whole and under FSDP2 with NCCL. One GPU allows only one rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckpttool
from ckpttool import Checkpointer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.fixture(params=["whole", "sharded"])
def shard(request, tmp_path, monkeypatch):
    if request.param == "whole":
        yield lambda model: model
        return
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield fully_shard
    dist.destroy_process_group()


@pytest.mark.parametrize("options", [{}, {"background": False}, {"trainable_only": True}], ids=str)
def test_a_resumed_training_ends_as_an_unbroken_one(tmp_path, shard, options):
    def train(folder, last):
        torch.manual_seed(0)
        layers = nn.Linear(301, 300).requires_grad_(False), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 99)
        model = shard(nn.Sequential(*layers).cuda())
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        state = {"model": model, "optimizer": optimizer, "data": torch.Generator("cuda").manual_seed(1)}
        with Checkpointer(folder, keep=2, **options) as checkpoints:
            for step in range(checkpoints.resume(state) + 1, last + 1):
                optimizer.zero_grad()
                model(torch.randn(8, 301, device="cuda", generator=state["data"])).square().mean().backward()
                optimizer.step()
                checkpoints.save(step, state)
        return {key: getattr(each, "_local_tensor", each).cpu() for key, each in model.state_dict().items()}

    expected = train(tmp_path / "unbroken", 6)
    train(tmp_path / "resumed", 3)
    torch.testing.assert_close(train(tmp_path / "resumed", 6), expected, rtol=0, atol=0)
    saved = ckpttool.open(tmp_path / "resumed/step_6").state_dict()
    assert ("0.weight" in saved) != ("trainable_only" in options)
    torch.testing.assert_close(saved, {key: expected[key] for key in saved}, rtol=0, atol=0)
    assert ckpttool.validate(tmp_path / "resumed").ok
