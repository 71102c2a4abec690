"""`--resumable`, with a real optimizer's next step as the referee."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.tiny_llama import failures

from ckpttool import validate

MISMATCH = [("resumable", "optimizer_mismatch")]


def trained(make_optimizer):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 80), torch.nn.Linear(80, 3))
    optimizer = make_optimizer(model.parameters())
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 64)).square().sum().mul(1e-2).backward()
    optimizer.step()


def resumes(path, make_optimizer):
    model, optimizer = trained(make_optimizer)
    try:
        optimizer.load_state_dict(torch.load(path)["optimizer"])
        step(model, optimizer)
    except (KeyError, RuntimeError):
        return False
    return all(weight.isfinite().all() for weight in model.parameters())


def saved(tmp_path, make_optimizer, edit=lambda state: None):
    model, optimizer = trained(make_optimizer)
    state = optimizer.state_dict()
    edit(state["state"])
    torch.save({"model": model.state_dict(), "optimizer": state}, tmp_path / "a.pt")
    return tmp_path / "a.pt"


EDITS = {
    "one second moment is missing": lambda state: state[2].pop("exp_avg_sq"),
    "every first moment is missing": lambda state: [each.pop("exp_avg") for each in state.values()],
    "only the steps are left": lambda state: state.update({key: {"step": s["step"]} for key, s in state.items()}),
    "the moments are swapped": lambda s: s[0].update(exp_avg=s[0]["exp_avg_sq"], exp_avg_sq=s[0]["exp_avg"]),
    "two parameters are swapped": lambda state: state.update({0: state[2], 2: state[0]}),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_moments_that_are_missing_or_swapped_fail(tmp_path, edit):
    path = saved(tmp_path, torch.optim.AdamW, edit)
    assert not resumes(path, torch.optim.AdamW)
    assert failures(validate(path, resumable=True)) == MISMATCH


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW32bit", "Lion8bit", "AdEMAMix8bit"])
def test_the_optimizers_of_bitsandbytes_pass(tmp_path, name):
    make = getattr(pytest.importorskip("bitsandbytes").optim, name)
    path = saved(tmp_path, make)
    assert resumes(path, make) and validate(path, resumable=True)
    state = torch.load(path)
    state["model"]["0.weight"] = torch.ones(80, 65)
    torch.save(state, path)
    assert failures(validate(path, resumable=True)) == MISMATCH


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lost", [None, "bucket_idx_1.exp_avg_sq"])
def test_megatrons_padded_buckets_pass_while_each_has_every_slot(tmp_path, lost):
    prefix = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)"
    slots = [(f"bucket_idx_{i}.{s}", n) for i, n in enumerate((256, 128)) for s in ("param", "exp_avg", "exp_avg_sq")]
    state = {f"{prefix}.{name}": torch.rand(size) for name, size in slots if name != lost}
    dcp.save(state | {"a.weight": torch.rand(10, 20), "b.weight": torch.rand(7, 10)}, checkpoint_id=tmp_path)
    assert failures(validate(tmp_path, resumable=True)) == (MISMATCH if lost else [])
