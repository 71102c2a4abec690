"""DTensors that each rank saved with torch.save."""

import pytest
import torch
from support import copy_of
from support.trainers import TRAINERS

import ckpttool

MESH = TRAINERS / "mesh"


@pytest.mark.parametrize("path", ["step_3", "step_3/model_rank0.pt"])
def test_a_two_by_two_mesh_joins_to_what_was_distributed(path):
    assert ckpttool.diff(MESH / path, MESH / "whole.safetensors").verdict == "identical"


def test_another_ranks_file_gives_no_values():
    checkpoint = ckpttool.open(MESH / "step_3/model_rank1.pt")
    assert ({tensor.layout for tensor in checkpoint.tensors}, checkpoint.notes[0].code) == (
        {"opaque"},
        "ranks_not_joined",
    )


@pytest.mark.parametrize("lost", [[0], [3], [2, 3], [1, 2, 3]])
def test_missing_ranks_are_noticed(tmp_path, lost):
    folder = copy_of(MESH / "step_3", tmp_path / "step_3")
    for rank in lost:
        (folder / f"model_rank{rank}.pt").unlink()
    with pytest.raises(ckpttool.DamagedError) as raised:
        ckpttool.open(folder)
    assert raised.value.cause == "missing_shard"


def test_plain_pieces_stay_apart(tmp_path):
    for rank in range(2):
        torch.save({"fc.weight": torch.ones(2, 2)}, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    checkpoint = ckpttool.open(tmp_path)
    assert list(checkpoint.by_role()) == ["rank_0.fc.weight", "rank_1.fc.weight"]
    assert checkpoint.notes[0].code == "ranks_not_joined"
