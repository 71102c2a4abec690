import math
import os

import pytest
import torch
from support import FIXTURES, cut_in_half, flip_bit_in, raw_bytes
from support.report_pages import AWKWARD_NAMES, layers, text
from support.run_folders import loop, save

import ckpttool
from ckpttool.ops.report.html.plots import _thinned

DRIFT = "How the weights moved"


def disk(made):
    items = made.section("Disk use by role").iter("li")
    return {item.find("b").text: int(item.get("title").split()[0].replace(",", "")) for item in items}


def growing(folder, steps):
    """Layer 0 is frozen, and layer 1 grows by a tenth at each save."""
    folder.mkdir()
    for index, step in enumerate(steps):
        weights = layers(2) | {
            "layers.1.mlp.weight": torch.full((4, 4), 1.1**index),
            "layers.1.seen": torch.tensor(step),
        }
        torch.save({"model": weights, "step": step}, folder / f"step_{step}.pt")
    return folder


def test_the_best_and_the_broken_are_marked_on_the_curve(page, tmp_path):
    run = loop(tmp_path / "run", [0.9, 0.4, 0.1, 0.6, None])
    cut_in_half(run / "step_300.pt")
    made = page(run)
    assert made.texts(".//h1") == ["5 checkpoints, 1 broken"] and "best is step_200.pt, with" in made.result["summary"]
    legend = [text(item)[2:].strip() for item in made.section("Metrics").iter("li")]
    assert legend == ["checkpoint", "checkpoint with no score", "best", "broken"]
    saved = made.marks("val_loss", "saved")
    assert len(saved) == 4 and made.marks("val_loss", "best") == [saved[1]]
    assert made.marks("val_loss", "broken") == [pytest.approx((saved[1] + saved[2]) / 2)]
    assert [row["status"] for row in made.table("Checkpoints")].index("damaged") == 2
    assert "best is step_100.pt" in page(run, "--metric", "val_loss:max").result["summary"]


def test_logged_metrics_are_drawn_under_their_own_names(page, tmp_path):
    run = loop(tmp_path / "run", [None, None])
    names = [AWKWARD_NAMES[0], AWKWARD_NAMES[4]]
    rows = [f"{step},{1e308 / step},{'nan' if step == 150 else step}" for step in range(50, 300, 50)]
    (run / "metrics.csv").write_text("\n".join([f"step,{','.join(names)}", *rows]))
    made = page(run)
    assert made.texts(".//figcaption/b") == names and len(made.marks(names[1], "nonfinite")) == 1
    assert any(note.startswith("none is marked best") for note in made.texts(".//dd"))


def test_a_long_curve_keeps_its_spikes_and_gaps():
    points = [(x, {777: 50.0, 8888: -3.0, 9999: math.nan}.get(x, 1.0)) for x in range(100_000)]
    kept = [x for x, _ in _thinned(points)]
    assert len(kept) < 2000 and {0, 777, 8888, 9999, 99_999} <= set(kept)


def test_disk_use_adds_up_to_the_files_with_links_counted_once(page, tmp_path):
    run = loop(tmp_path / "run", [None] * 3)
    cut_in_half(run / "step_300.pt")
    total = sum(file.stat().st_size for file in run.iterdir())
    os.link(run / "step_200.pt", run / "last.pt")
    sizes = disk(page(run))
    assert sizes["model"] == sizes["optimizer"] == 2 * 8 * 8 * 4 and sum(sizes.values()) == total
    assert sizes["unreadable"] == (run / "step_300.pt").stat().st_size


def test_drift_is_measured_from_the_last_sound_checkpoint(page, tmp_path):
    run = growing(tmp_path / "run", range(1, 8))
    flip_bit_in(run / "step_3.pt", raw_bytes(torch.full((4, 4), 1.1**2)))
    state = torch.load(run / "step_5.pt")
    state["model"]["layers.1.mlp.weight"][0, 0] = math.nan
    torch.save(state, run / "step_5.pt")
    made = page(run, "--drift")
    cells = made.heat(DRIFT)
    moved = {column: text(cell) for (_, row, column), cell in cells.items() if row == "layers.1"}
    assert moved == {"2": "10%", "2-4": "21%", "5": "!", "4-6": "21%", "7": "10%"}
    assert {cell.get("class") for (_, row, _), cell in cells.items() if row == "layers.0"} == {"same"}
    assert made.texts(".//h1") == ["7 checkpoints, 2 broken"]
    assert made.result["omitted"] == [{"kind": "checkpoint", "name": str(run / "step_3.pt"), "reason": "crc_mismatch"}]


def test_damage_to_the_first_checkpoint_is_not_blamed_on_the_second(page, tmp_path):
    run = growing(tmp_path / "run", [1, 2, 3])
    flip_bit_in(run / "step_1.pt", raw_bytes(torch.ones(4, 4)))
    made = page(run, "--drift")
    assert [row["status"] for row in made.table("Checkpoints")] == ["broken", "complete", "complete"]
    assert {column for _, _, column in made.heat(DRIFT)} == {"3"}


def test_what_does_not_fit_is_listed_as_omitted(page, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpttool.ops.report.run_page._MOST_CURVES", 2)
    run = growing(tmp_path / "run", range(1, 61))
    (run / "metrics.csv").write_text("step,a_loss,b_loss,c_loss\n1,1,1,1\n")
    made = page(run, "--drift")
    omitted = [(each["kind"], each["reason"]) for each in made.result["omitted"]]
    assert omitted == [("metric", "limit"), *[("checkpoint", "limit")] * 11]
    assert "c_loss" in text(made.section("Metrics").find("p"))
    assert sum("not in the drift map" in row["remarks"] for row in made.table("Checkpoints")) == 11


def test_a_sweep_has_an_overview_and_a_part_for_each_run(page, tmp_path):
    loop(tmp_path / "sweep/a", [0.5, 0.3])
    save(tmp_path / "sweep/b/step_100.pt", step=100, val_loss=0.2)
    made = page(tmp_path / "sweep", "--drift")
    assert made.texts(".//h1") == ["2 runs", "2 checkpoints", "1 checkpoint"]
    assert [(row["run"], row["score"][1]) for row in made.table("Runs")] == [("a", 0.3), ("b", 0.2)]


def test_an_empty_folder_is_reported_as_such(page, tmp_path):
    assert page(tmp_path).result["summary"] == "no checkpoints"


@pytest.mark.parametrize("run", ["hf/trainer", "lightning/version_0", "keras/run", "burn/run", "luz/run", "dcp/run"])
def test_real_runs_agree_with_ls(cli, page, run):
    listed = cli("ls", FIXTURES / run, "--json").json["checkpoints"]
    made = page(FIXTURES / run, "--drift")
    rows = made.table("Checkpoints")
    if run == "burn/run":  # Its final model lies above the folder of its checkpoints.
        assert [row["bytes"][1] for row in made.table("Other models")] == [listed.pop(0)["bytes"]]
    assert [row["bytes"][1] for row in rows] == [each["bytes"] for each in listed]
    assert [row["remarks"].startswith("best") for row in rows] == [each["best"] for each in listed]
    assert disk(made)["model"] > 0


@pytest.mark.parametrize("log", ["step,val_loss\n50,0.1\n100,0.5\n200,0.4\n", None])
def test_a_best_file_that_wins_by_its_name_is_marked(page, tmp_path, log):
    run = loop(tmp_path / "run", [None, None])
    save(run / "best.pt", 9)
    if log:
        (run / "metrics.csv").write_text(log)
    made = page(run)
    assert ckpttool.best(run).path == run / "best.pt"
    assert made.result["summary"].endswith("the best is best.pt, going by its name")
    marked = [row["checkpoint"] for row in made.table("Checkpoints") if "best" in row["remarks"].split("; ")]
    assert marked == ["best.pt"]


def test_a_mode_alone_ranks_a_sweep_by_one_metric(page, tmp_path):
    loop(tmp_path / "sweep/a", [0.5, 0.4])
    for step in (100, 200):
        save(tmp_path / f"sweep/b/step_{step}.pt", step, step=step, train_loss=1 / step)
    rows = page(tmp_path / "sweep", "--mode", "min").table("Runs")
    assert [row["run"] for row in rows if row["best"].startswith("step_")] == ["a"]
