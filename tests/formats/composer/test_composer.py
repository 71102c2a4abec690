"""Composer's plain dicts, made after its source."""

import shutil

import torch

import ckpttool
from ckpttool import Policy


def test_composer_counts_batches(tmp_path):
    for epoch, batch in ((0, 90), (0, 100), (1, 200)):
        clock = {"Timestamp": {"iteration": 0, "epoch": epoch, "batch": batch}}
        state = {"model": {"fc.weight": torch.full((2,), float(batch))}, "timestamp": clock}
        torch.save({"state": state, "rng": []}, tmp_path / f"ep{epoch}-ba{batch}-rank0.pt")
    assert [each.entry.step for each in ckpttool.prune(tmp_path, Policy(keep=1)).delete] == [90, 100]
    renamed = ckpttool.open(shutil.copy(tmp_path / "ep1-ba200-rank0.pt", tmp_path / "copy.pt"))
    assert (renamed.step, renamed.epoch) == (200, 1)
