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


@pytest.mark.parametrize("run", ["one-file", "folders", "companions"])
def test_the_mark_of_a_stripped_save(cli, run):
    saves = cli("ls", STORED / "stripped-v1" / run, "--json").json["checkpoints"]
    found = [(save["step"], save["status"], save["stripped"], save["resumable"]) for save in saves]
    assert found == [(1, "complete", True, False), (2, "complete", False, True)]


def test_the_fingerprint():
    recorded = "v1:450d6b733fb99921748869b1787326de739a19dd52aabdf6b0250fef32276b44"
    assert ckpttool.inspect(FIXTURES / "hf/lora", hash=True).fingerprint == recorded
