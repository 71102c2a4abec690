"""`du`: its totals, its shares, what it says could be freed, and duplicates."""

import os
import shlex
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES
from support.run_folders import aged, contents
from support.trainings import Walk, series, write

from ckpttool import Resources
from ckpttool.ops.du import sizes
from ckpttool.ops.du.operation import du
from ckpttool.storage.failures import from_os_error

WEIGHTS = (2 * 16 * 16 + 16) * 4


def size_of(folder):
    return sum(map(len, contents(folder).values()))


@pytest.fixture
def tree(tmp_path):
    series(tmp_path / "small", "epoch_{}.pt", range(2))
    series(tmp_path / "large", "epoch_{}.pt", range(5), ema={"a.weight": torch.ones(16, 16)})
    (tmp_path / "large" / "train.log").write_text("text\n" * 100)
    (tmp_path / "notes.md").write_text("notes")
    return tmp_path


def test_every_file_counts_once_and_each_run_is_split_by_role(tree, cli):
    total = size_of(tree)
    os.link(tree / "notes.md", tree / "again.md")
    (tree / "link").symlink_to(tree / "small")
    found = cli("du", tree, tree / "small", tree, "--json").json
    large, small = found["runs"]
    assert found["bytes"] == total and found["bytes_outside_runs"] == len("notes")
    assert (large["path"], large["checkpoints"], large["bytes"]) == (str(tree / "large"), 5, size_of(tree / "large"))
    assert small["bytes_by_role"] == {
        "model": 2 * WEIGHTS, "optimizer": 2 * WEIGHTS, "ema": 0, "other": small["bytes"] - 4 * WEIGHTS,
    }  # fmt: skip
    assert large["bytes_by_role"]["ema"] == 5 * 16 * 16 * 4
    assert cli("du", tree / "small" / "epoch_0.pt", "--json").json["runs"][0]["bytes_by_role"]["model"] == WEIGHTS


@pytest.mark.parametrize("number", range(3))
def test_each_command_frees_what_is_said(tree, cli, number):
    saving, before = du(tree).policies[number], size_of(tree)
    assert cli(*shlex.split(saving.commands[0])[1:], "--yes").code == 0
    assert before - size_of(tree) == pytest.approx(saving.bytes, rel=0.01)


def test_broken_saves_and_closed_folders_do_not_stop_it(tree, cli, monkeypatch):
    cut = tree / "large" / "epoch_5.pt"
    cut.write_bytes((tree / "large" / "epoch_4.pt").read_bytes()[:1000])
    aged(cut)
    (tree / "closed").mkdir()
    list_folder = sizes.list_folder

    def listing(folder):
        if folder.name == "closed":
            raise from_os_error(folder, PermissionError())
        return list_folder(folder)

    monkeypatch.setattr(sizes, "list_folder", listing)
    outcome = cli("du", tree)
    assert outcome.code == 0 and "damaged: 1 kB in 1 save" in outcome.out and "--delete-broken" in outcome.out
    assert "closed: permission denied" in outcome.err
    assert cli("du", tree / "absent").code == 2


def test_many_runs_fit_one_screen_and_progress_is_told(tmp_path, cli):
    for number in range(20):
        Walk().save(tmp_path / f"run-{chr(97 + number)}" / "epoch_1.pt")
    assert len(cli("du", tmp_path).out.splitlines()) <= 24
    assert cli("du", tmp_path, "--all").out.count("run-") == 20
    told = []
    du(tmp_path, resources=Resources(progress=lambda *report: told.append(report)))
    assert {label for label, done, total in told if 0 < done < total} == {"finding checkpoints", "reading headers"}


@pytest.mark.parametrize("name", ["orbax", "tensorflow", "flax", "onnx", "numpy", "keras", "deepspeed", "dcp"])
def test_the_shares_of_other_formats_add_up(name):
    usage = du(FIXTURES / name)
    assert usage.bytes == size_of(FIXTURES / name)
    assert all(min(run.bytes_by_role.values()) >= 0 < run.bytes_by_role["model"] for run in usage.runs[:1])


def test_duplicates_are_found_across_formats_and_ties_and_confirmed_in_full(tmp_path):
    weights = Walk(width=64).advance()
    write(tmp_path / "a" / "epoch_1.pt", {"model": {**weights, "head.weight": weights["a.weight"]}, "epoch": 1})
    save_file(weights, tmp_path / "export.safetensors")
    nearly = {**weights, "b.weight": weights["b.weight"].clone()}
    nearly["b.weight"][0, 0] += 1  # Where no sample looks.
    write(tmp_path / "b" / "epoch_1.pt", nearly)
    write(tmp_path / "c" / "epoch_1.pt", {**weights, "a.weight": weights["b.weight"], "b.weight": weights["a.weight"]})
    shutil.copy(tmp_path / "export.safetensors", tmp_path / "a" / "best.safetensors")
    before = contents(tmp_path)

    (group,) = du(tmp_path, duplicates=True).duplicates

    assert sorted(path.name for path in group.paths) == ["best.safetensors", "epoch_1.pt", "export.safetensors"]
    assert tmp_path / "a" / "epoch_1.pt" in group.paths
    assert group.bytes == 2 * len(before["export.safetensors"]) and contents(tmp_path) == before
