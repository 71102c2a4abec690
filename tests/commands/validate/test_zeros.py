"""Holes of zeros fail, zeros that a model has by design pass, and `prune` and `latest --valid` agree."""

import os
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny_llama import failures, llama, note_codes

import ckpttool
from ckpttool import validate
from ckpttool.compute.zero_runs import zero_runs

ZEROED = [("zeros", "zeroed")]


@pytest.fixture(scope="module")
def weights():
    return llama().state_dict()


def punch(path, start, size):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(min(size, path.stat().st_size - start)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hole_that_the_loader_reads_without_a_word_fails(weights, tmp_path, dtype):
    path, rng, caught = tmp_path / "model.safetensors", random.Random(0), 0
    for _ in range(20):
        save_file({name: tensor.to(dtype) for name, tensor in weights.items()}, path)
        punch(path, rng.randrange(4096, path.stat().st_size - 8192), 8192)
        changed = [name for name, t in load_file(path).items() if not torch.equal(t, weights[name].to(dtype))]
        result = validate(path)
        caught += failures(result) == ZEROED and any(name in result.failures[0].message for name in changed)
        assert result.failures or "zero_rows" in note_codes(result)  # Both ends can fall between rows by chance.
    assert caught >= 18


def test_a_hole_is_followed_across_chunks_and_a_lost_page_is_found_inside_one_row(tmp_path):
    for start, size in [(1_000_003, 1_200_000), (8 * 4096, 4096)]:
        save_file({"fc.weight": torch.randn(64, 10_000)}, path := tmp_path / "a.safetensors")
        punch(path, start, size)
        count = int((load_file(path)["fc.weight"] == 0).sum())
        assert validate(path).failures[0].details == (f"fc.weight: zeros in {count:,} of 640,000 values",)


@pytest.mark.parametrize("prefix", ["model.layers.1", "model.layers.2.self_attn", ""])
def test_a_block_of_zeros_fails(weights, tmp_path, prefix):
    state = {name: torch.zeros_like(t) if name.startswith(prefix) else t for name, t in weights.items()}
    torch.save(state, tmp_path / "a.pt")
    result = validate(tmp_path / "a.pt")
    assert failures(result) == ZEROED and f"every matrix of {prefix or 'the model'} is" in result.failures[0].message


def sines(positions, width):
    angles = positions[:, None] * torch.logspace(0, -4, width // 2)
    return torch.cat([angles.sin(), angles.cos()], 1)


def by_design():
    torch.manual_seed(0)
    dense, grid = torch.randn(300, 300), torch.arange(64.0)
    keep = torch.rand(300, 1) > 0.5
    return {
        "padding": torch.nn.functional.pad(dense, (0, 5, 0, 84)),
        "pruned rows": dense * keep,
        "pruned rows and columns": dense * keep * keep.T,
        "pruned rows and values": dense * keep * (dense.abs() > 0.3),
        "nearly all pruned": dense * (dense.abs() > 3.3),
        "blocks": torch.randn(512, 1024) * (torch.rand(4, 8) > 0.3).repeat_interleave(128, 0).repeat_interleave(128, 1),
        "a triangle": dense.tril(),
        "the identity": torch.eye(300),
        "sines on a grid": torch.cat([sines(grid // 8, 1024), sines(grid % 8, 1024)], 1),
        "pruned filters": torch.randn(64, 64, 3, 3) * keep[:64, :, None, None] * keep[64:128, :, None],
        "a layer that starts at zero": torch.zeros(300, 300),
    }


@pytest.mark.parametrize("kind", by_design())
def test_zeros_by_design_pass(tmp_path, kind):
    state = {"a.bias": torch.zeros(300), "b.weight": by_design()[kind], "c.bias": torch.zeros(300)}
    save_file(state | {"d.weight": torch.randn(8, 8)}, tmp_path / "a.safetensors")
    assert validate(tmp_path / "a.safetensors")


def test_added_layers_that_start_as_the_identity_get_a_note(weights, tmp_path):
    new = ("model.layers.2.self_attn.o_proj.weight", "model.layers.2.mlp.down_proj.weight")
    save_file(weights | {name: torch.zeros_like(weights[name]) for name in new}, tmp_path / "a.safetensors")
    result = validate(tmp_path / "a.safetensors")
    assert result and note_codes(result) == ["zero_matrix"]


def test_the_ends_of_a_stretch_are_exact():
    rng = random.Random(0)
    for _ in range(300):
        words = np.ones(rng.randrange(600, 5000), "<u4")
        start = rng.choice([0, rng.randrange(len(words) - 256)])
        stop = rng.choice([len(words), rng.randrange(start + 256, len(words) + 1)])
        words[start:stop] = rng.choice([0, 1 << 31])
        assert zero_runs(words) == [(start, stop)]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("fault", ["hole", "strided", "jagged"])
def test_a_save_that_fails_validate_is_not_the_only_one_kept(cli, tmp_path, fault):
    torch.manual_seed(0)
    matrix, ending = torch.randn(64, 100), ".safetensors" if fault == "hole" else ".pt"
    for step in (1, 2, 3):
        state = {"fc.weight": matrix + step / 100, "fc.input_max": torch.tensor(torch.inf)}
        path = tmp_path / f"step_{step}{ending}"
        if fault == "hole":
            save_file(state, path)
        else:
            parts = [torch.ones(2), torch.full((3,), torch.nan if step == 3 else 1.0)]
            nested = torch.nested.nested_tensor(parts, layout=getattr(torch, fault))
            torch.save({"model": state | {"table": nested}, "step": step}, path)
        os.utime(path, (step, step))
    if fault == "hole":
        punch(path, 5001, 9000)
    assert failures(validate(path)) == (ZEROED if fault == "hole" else [("nonfinite", "nonfinite")])
    (health,) = validate(tmp_path).runs
    assert (health.last_sound.step, health.first_bad.step) == (2, 3)
    assert ckpttool.latest(tmp_path, valid=True).path.stem == "step_2"
    cli("prune", tmp_path, "--keep", "1", "--yes")
    assert (tmp_path / f"step_2{ending}").exists()
