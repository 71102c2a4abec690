import math

import numpy as np
import pytest
import torch
from support.report_pages import AWKWARD_NAMES, layers, pair, text

import ckpttool
from ckpttool.model.resources import Resources
from ckpttool.ops.report.histograms import histogram_of
from ckpttool.ops.report.layers import by_module, in_ranges, places

MAP = "Where it changed"


def test_each_kind_of_change_has_its_cell_and_its_row(page, tmp_path):
    a = layers(3) | {"old.weight": torch.ones(2), "bias": torch.zeros(3), "count": torch.tensor(1)}
    b = layers(3) | {"new.weight": torch.ones(5), "bias": torch.ones(3), "count": torch.tensor(900)}
    b["layers.0.mlp.weight"] *= 1.01
    b["layers.1.mlp.weight"] *= 1.5
    b["layers.2.attn.weight"][0, 0] = math.nan
    made = page(*pair(tmp_path, a, b))
    assert made.texts(".//h1") == ["different"]
    cells = {key[1:]: (cell.get("class"), text(cell)) for key, cell in made.heat(MAP).items()}
    assert cells["mlp.weight", "0"] == ("h0", "1%") and cells["mlp.weight", "1"] == ("h8", "50%")
    assert cells["attn.weight", "2"][0] == "nonfinite" and cells["attn.weight", "0"][0] == "same"
    assert [cells[name, ""][1] for name in ("old.weight", "new.weight")] == ["removed", "added"]
    assert [cells[name, ""][0] for name in ("bias", "count")] == ["from_zero", "differs"]
    rows = made.table("Tensors")
    assert {row["tensor"] for row in rows} == {*a, *b} and rows[0]["status"] == "changed, 1 new NaN"
    assert made.texts(".//figcaption/b")[:3] == ["layers.2.attn.weight", "layers.1.mlp.weight", "layers.0.mlp.weight"]


def test_the_verdict_is_that_of_diff_with_the_same_flags(cli, page, tmp_path):
    paths = pair(tmp_path, layers(2), layers(2) | {"layers.0.mlp.weight": torch.full((4, 4), 1.001)})
    for flags, verdict in (["--atol", "0.01"], "close"), (["--exclude", "*mlp*"], "identical"):
        found = cli("diff", *paths, *flags, "--json").json
        assert page(*paths, *flags).texts(".//header/*")[1:3] == [verdict, found["summary"]]


def test_config_differences_are_listed(page, tmp_path):
    for name, config in ("a.pt", {"lr": 0.1, "depth": 2, "gone": None}), ("b.pt", {"lr": 0.2, "depth": 2}):
        torch.save({"model": layers(1), "config": config}, tmp_path / name)
    rows = page(tmp_path / "a.pt", tmp_path / "b.pt").table("Config, step and metrics")
    assert [(row["key"], row["A"], row["B"]) for row in rows] == [("lr", "0.1", "0.2"), ("gone", "null", "")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_histograms_agree_with_numpy(tmp_path, dtype):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(200_000, generator=generator).mul(scale).to(dtype) for scale in (1, 2))
    (entry,) = ckpttool.diff(*pair(tmp_path, {"w": a}, {"w": b})).tensors
    found = histogram_of(entry, Resources())
    a, b = a.double().numpy(), b.double().numpy()
    both, reach = (min(a.min(), b.min()), max(a.max(), b.max())), np.abs(b - a).max()
    for counts, values, span in (found.before, a, both), (found.after, b, both), (found.gaps, b - a, (-reach, reach)):
        assert sum(counts) == len(values)
        assert np.abs(np.histogram(values, len(counts), span)[0] - counts).sum() <= 4  # Values on an edge.


@pytest.mark.filterwarnings("error")
def test_extreme_values_are_drawn_or_passed_over(page, tmp_path):
    values = {
        "huge": ([1.7e308, -1.7e308], [-1.7e308, 1.0]),
        "tiny": ([0.0, 5e-324], [5e-324, 5e-324]),
        "narrow": ([1.0, 1.0], [1.0, 1.0 + 2**-52]),
        "lost": ([2.0, 2.0], [math.nan, math.inf]),
        "never finite": ([math.inf], [math.nan]),
    }
    a, b = ({name: torch.tensor(each[side], dtype=torch.float64) for name, each in values.items()} for side in (0, 1))
    a["complex"], b["complex"] = torch.tensor([1j]), torch.tensor([2j])
    made = page(*pair(tmp_path, a, b))
    assert set(made.texts(".//figcaption/b")) == {"huge", "tiny", "narrow", "lost"}
    assert len(made.table("Tensors")) == 6


def test_names_stay_text(page, tmp_path):
    names = [*AWKWARD_NAMES, "line\nbreak \u202e \ud800"]
    for file, scale in ("<b>a.pt", 1), ("b.pt", 2):
        tensors = {f"{name}.{layer}.{name}": torch.ones(2) * scale for name in names for layer in (0, 1)}
        torch.save({"model": tensors, "config": {name: name * scale for name in names}}, tmp_path / file)
    made = page(tmp_path / "<b>a.pt", tmp_path / "b.pt")
    shown = [*AWKWARD_NAMES, "line\\nbreak \\u202e \\ud800"]
    assert {row["tensor"] for row in made.table("Tensors")} == {f"{n}.{i}.{n}" for n in shown for i in (0, 1)}
    assert {row for _, row, _ in made.heat(MAP)} == set(shown)
    assert [row["key"] for row in made.table("Config, step and metrics")] == shown
    assert made.texts("head/title") == ["<b>a.pt \u2192 b.pt: different"]
    assert len(made.root.findall(".//script")) == 3 and made.root.find(".//img") is None
    for element in made.root.iter():
        assert not any(name.startswith("on") or name in ("src", "href") for name in element.attrib)
        assert element.get("xlink:href", "#").startswith("#")


@pytest.mark.parametrize(
    ("names", "first"),
    [
        ("wav2vec2.layers.{}.fc1.weight", ("wav2vec2.layers.", "1", "fc1.weight")),
        ("layer2.{}.conv1.weight", ("layer", "2.1", "conv1.weight")),
        ("block.{}.layer.0.q.weight", ("block.", "1", "layer.0.q.weight")),
        ("layers/dense_{}/vars/0", ("layers/dense_", "1", "vars/0")),
        ("{}.weight", ("", "1", "weight")),
        ("gpt2.head_{}x.weight", ("", "", "gpt2.head_1x.weight")),
    ],
)
def test_layers_are_found_in_names(names, first):
    assert places([names.format(1), names.format(2)])[names.format(1)] == first


def test_too_many_names_are_grouped_and_none_is_lost():
    experts = [f"experts.{index}.{part}" for index in range(50) for part in ("up", "down")]
    assert set(by_module(experts, 10).values()) == {"experts.*.up", "experts.*.down"}
    flat = by_module([f"w{index}x" for index in range(1000)], 10)
    assert len(flat) == 1000 and len(set(flat.values())) == 10
    assert list(dict.fromkeys(in_ranges(map(str, range(12)), 3).values())) == ["0..3", "4..7", "8..11"]
