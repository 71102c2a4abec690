"""What the folded table blames and shows, and that its names can be given back."""

import pytest
import torch

import ckpttool
from ckpttool.compute.selection import matches


def test_only_the_layer_with_nan_is_blamed_and_each_printed_name_selects_its_tensors(cli, tmp_path):
    state = {f"layers.{number}.weight": torch.full((2, 2), float(number)) for number in range(12)}
    state["layers.2.weight"][0, 0] = torch.nan
    torch.save(state, path := tmp_path / "a.pt")
    assert "NaN or Inf  layers.2.weight\n" in cli("inspect", path, "--stats").out
    groups = ckpttool.inspect(path, stats=True, folded=True).groups
    found = [(group.name, group.statistics.nan, group.statistics.max) for group in groups]
    assert found == [("layers.{0..1,3..11}.weight", 0, 11), ("layers.2.weight", 1, 2)]
    for group in groups:
        selected = cli("inspect", path, "--select", group.name, "--json").json["tensors"]
        assert [tensor["name"] for tensor in selected] == [tensor.name for tensor in group.tensors]


@pytest.mark.parametrize(
    "name, glob, expected",
    [
        ("a.1.fc2.weight", "a.{0,1}.fc{1..2}.*", True),
        ("a.11.weight", "a.{0..1}.*", False),
        ("a.11.weight", "*{0..1}.weight", False),
        ("a.9.b.2.w", "*.{1..2}.w", True),
        ("a[0].2", "a[0].{1..2}", True),
    ],
)
def test_folded_numbers_work_inside_globs(name, glob, expected):
    assert matches(name, glob) is expected


def test_a_convolutional_network_shows_its_convolutions(cli, tmp_path):
    layers = [(torch.nn.Conv2d(n, n + 1, 3), torch.nn.BatchNorm2d(n + 1)) for n in range(1, 9)]
    torch.save(torch.nn.Sequential(*(layer for pair in layers for layer in pair)).state_dict(), tmp_path / "a.pt")
    out = cli("inspect", tmp_path / "a.pt").out
    assert all(f"[{n + 1}, {n}, 3, 3]" in out for n in range(1, 9)) and "num_batches_tracked" not in out
    assert "Not shown: 48 biases, norms and counters" in out


def test_what_latest_and_best_return_is_true_when_the_command_exits_0(cli, tmp_path):
    for _ in range(2):
        assert bool(ckpttool.latest(tmp_path)) is (cli("latest", tmp_path).code == 0)
        assert bool(ckpttool.best(tmp_path)) is (cli("best", tmp_path).code == 0)
        assert ckpttool.ls(tmp_path)
        torch.save({"model": {"fc.weight": torch.ones(2, 2)}, "val_loss": 1.0}, tmp_path / "step_1.pt")
