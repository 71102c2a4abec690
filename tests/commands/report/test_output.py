import os
import sys

import pytest
import torch
from support import FIXTURES, copy_of
from support.report_pages import layers, pair
from support.run_folders import contents, loop, names

from ckpttool.ops.report import report


@pytest.fixture
def run(tmp_path):
    return loop(tmp_path / "run", [None, None])


def test_nothing_is_replaced_without_force(cli, run, tmp_path):
    (out := tmp_path / "page.html").write_text("mine")
    assert cli("report", run, "-o", out, "--json").json["error"]["cause"] == "exists" and out.read_text() == "mine"
    assert cli("report", run, "-o", out, "--force", "--json").json["outputs"] == [str(out)]
    assert out.read_text().startswith("<!DOCTYPE html>") and names(tmp_path) == ["page.html", "run"]


def test_force_never_replaces_a_file_of_a_checkpoint(cli, tmp_path):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    inside = next(run.glob("checkpoint-*"))
    (inside / "card.html").write_text("saved with the model")
    torch.save(layers(1), odd := tmp_path / "weights.html")
    before = contents(tmp_path)
    for sources, out, cause in (
        ([run], inside / "card.html", "would_lose_source"),
        ([run], inside / "model.safetensors", "usage"),
        ([odd, inside], odd, "would_lose_source"),
    ):
        assert cli("report", *sources, "-o", out, "--force", "--json").json["error"]["cause"] == cause
    assert contents(tmp_path) == before
    assert [cli("report", run, "-o", inside / "page.html", "--force").code for _ in range(2)] == [0, 0]


def test_a_failed_write_leaves_the_old_page(cli, run, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (out := tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert cli("report", run, "-o", out, "--force", "--json").json["error"]["cause"] == "no_space"
    assert out.read_text() == "old" and names(tmp_path) == ["page.html", "run"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run/step_100.pt", "usage"),
        ("run@latest", "usage"),
        ("run --atol 1", "usage"),
        ("run --select fc.*", "usage"),
        ("run@100 run@200 --drift", "usage"),
        ("run --drift --select nothing", "no_match"),
        ("run run", "is_a_run"),
        ("absent", "not_found"),
    ],
)
def test_bad_requests_write_nothing(cli, run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    outcome = cli("report", *arguments.split(), "-o", "page.html", "--json")
    assert (outcome.code, outcome.json["error"]["cause"], names(tmp_path)) == (2, cause, ["run"])


@pytest.mark.parametrize("module", ["jinja2", "matplotlib"])
def test_a_missing_extra_is_named(cli, run, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    outcome = cli("report", run, "-o", tmp_path / "page.html")
    assert outcome.code == 2 and " jinja2 matplotlib`" in outcome.err


def test_the_page_is_the_same_each_time_whatever_the_users_plot_settings(tmp_path):
    import matplotlib

    paths = pair(tmp_path, {"w": torch.ones(3)}, {"w": torch.arange(3.0)})
    first = report(*paths, destination=tmp_path / "new/folder/first.html")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 40}):
        second = report(*paths, destination=tmp_path / "second.html")
        assert matplotlib.rcParams["font.size"] == 40
    assert first.path.read_bytes() == second.path.read_bytes() and first.bytes == first.path.stat().st_size
