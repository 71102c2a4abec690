"""Formats that other packages add."""

import json
import os
import struct
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, copy_of, cut_in_half

import ckpttool
from ckpttool import plugin
from ckpttool.adapters import registry

# As the first release's docs/architecture.md printed it. Packages were written after it.
FIRST_EXAMPLE = """
from ckpttool.adapters.base import Adapter
from ckpttool.adapters.draft import Draft


class Toy(Adapter):
    name = "toy"

    def claims(self, probe):  # Asked of every file in a run, so keep it cheap.
        return probe.name.endswith(".toy") and probe.document_or_none() is not None

    def read(self, probe):
        draft = Draft.of_file(probe, self.name)
        draft.place({("net",): ""})  # The weights are under "net", and their names get no prefix.
        draft.learn(draft.state)  # Step, epoch, metrics and config, by the general rules.
        return draft.finish()
"""
MISSES = {100: 0.5, 200: 0.4, 300: 0.1, 400: 0.2, 500: 0.3}


@pytest.fixture
def add_adapter(tmp_path, monkeypatch):
    def add(source):
        info = tmp_path / "toy-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[ckpttool.adapters]\ntoy = toy_adapter:Toy\n")
        (tmp_path / "toy_adapter.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        registry.all_adapters.cache_clear()

    yield add
    registry.all_adapters.cache_clear()
    sys.modules.pop("toy_adapter", None)


def weights_at(step):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(0)) + step / 10_000


def test_the_first_releases_example_still_works(add_adapter, tmp_path):
    add_adapter(FIRST_EXAMPLE)
    (run := tmp_path / "run").mkdir()
    for step in (1, 2, 3):
        torch.save(
            {"net": {"w": weights_at(step)}, "step": step, "val_loss": abs(step - 2.1)}, run / f"step_{step}.toy"
        )
    checkpoint = ckpttool.open(run / "step_3.toy")
    assert (checkpoint.format, checkpoint.step, list(checkpoint.by_role())) == ("toy", 3, ["w"])
    assert ckpttool.best(run).path.name == "step_2.toy"


def test_a_package_that_fails_to_load_stops_the_command(add_adapter, tmp_path):
    add_adapter("raise RuntimeError('broken')")
    with pytest.raises(ckpttool.UnreadableError, match=r"toy_adapter:Toy.*broken"):
        ckpttool.ls(tmp_path)


def write_slab(path, step, version=1):
    arrays = {"fc.weight": {"dtype": "float32", "shape": [8, 8], "offset": 0}}
    header = json.dumps({"version": version, "ticks": step, "arrays": arrays}).encode()
    path.write_bytes(struct.pack("<4sI", b"SLAB", len(header)) + header + weights_at(step).numpy().tobytes())
    os.utime(path, (1e9 + step, 1e9 + step))


@pytest.fixture(scope="module")
def with_slab(tmp_path_factory):
    """Runs a command where pip has installed the example."""
    pytest.importorskip("setuptools", reason="the example is built with setuptools")
    place = tmp_path_factory.mktemp("slab")
    source = copy_of(ROOT / "examples/ckpttool-slab", place / "source")
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", place / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True, capture_output=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (place / "site", ROOT)))}

    def run(*arguments, exits=0):
        command = [sys.executable, "-m", "ckpttool", *arguments, "--json"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == exits, done.stdout + done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for step in MISSES:
        write_slab(folder / f"step_{step}.db", step)
    (folder / "scores.txt").write_text("".join(f"{step} {rate}\n" for step, rate in MISSES.items()))
    (folder / "RESUME").write_text("step_200.db\n")
    (folder / "notes.db").write_bytes(b"SQLite format 3\0" + bytes(100))
    return folder


def test_the_example_is_inspected_compared_and_converted(with_slab, run, tmp_path):
    shown = with_slab("inspect", run / "step_100.db")
    assert (shown["format"], shown["step"], shown["parameters"]) == ("slab", 100, 64)
    assert with_slab("diff", run / "step_100.db", run / "step_200.db", exits=1)["verdict"] == "different"
    with_slab("convert", f"{run}@latest", tmp_path / "out.safetensors")
    assert torch.equal(load_file(tmp_path / "out.safetensors")["fc.weight"], weights_at(500))


def test_the_examples_run_is_listed_ranked_and_pruned(with_slab, run):
    assert not ckpttool.ls(run).checkpoints  # Without the package, such names are never looked at.
    assert {row["step"]: row["metrics"]["misses"] for row in with_slab("ls", run)["checkpoints"]} == MISSES
    assert [(row["step"], row["mode"]) for row in with_slab("best", run)["checkpoints"]] == [(300, "min")]
    with_slab("prune", run, "--keep", "1", "--keep-best", "1", "--yes")
    kept = {file.name for file in run.iterdir() if file.name[0] != "."}
    assert kept == {"step_200.db", "step_300.db", "step_500.db", "scores.txt", "RESUME", "notes.db"}


def test_the_example_refuses_what_it_cannot_read(with_slab, run):
    cut_in_half(run / "step_500.db")
    write_slab(run / "step_400.db", 400, version=2)
    causes = [with_slab("inspect", run / f"step_{step}.db", exits=2)["error"]["cause"] for step in (500, 400)]
    assert causes == ["truncated", "unsupported"]


def test_the_manual_names_all_that_is_public():
    page = (ROOT / "docs/architecture.md").read_text()
    assert [name for name in plugin.__all__ if f"`{name}" not in page] == []
