"""What earlier releases wrote is still read."""

import runpy

import pytest
import torch
from support import FIXTURES, copy_of
from support.trees import assert_same_tree, snapshot

import ckpttool
from ckpttool.storage.staging import recover

STORED = FIXTURES / "stored"


@pytest.mark.parametrize("name", ["manifest-v1.safetensors", "manifest-v1.pt"])
def test_roles_ties_and_facts(name):
    checkpoint = ckpttool.open(STORED / name)
    assert checkpoint.adapter == "converted"
    assert list(checkpoint.by_role("optimizer")) == ["optimizer/state/0/momentum_buffer"]
    assert (checkpoint.config, checkpoint.optimizers[0].learning_rates) == ({"betas": [0.9, 0.99]}, (0.1,))
    state = checkpoint.state_dict()
    assert state["1.weight"] is state["0.weight"] and state["0.weight"].tolist() == [[0, 1], [2, 3]]


def test_every_tag_of_the_tree(cli, tmp_path):
    cli("convert", STORED / "manifest-v1.safetensors", tmp_path / "a.pt", "--include", "all", "--keep-objects")
    assert_same_tree(torch.load(tmp_path / "a.pt", weights_only=False), runpy.run_path(STORED / "make.py")["state"]())


def test_the_journal(tmp_path):
    folder = copy_of(STORED / "journal-v1", tmp_path / "folder")
    assert "undone" in recover(folder)[0]
    assert snapshot(folder) == {"index.txt": b"old index\n"}
