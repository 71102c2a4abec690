"""Sharded saves: the stored format in one process, and trainings on gloo ranks."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import FIXTURES, ROOT, copy_of, cut_in_half, flip_bit_in, raw_bytes

import ckpttool
from ckpttool import Checkpointer


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(FIXTURES / "checkpointer/make_version_2.py")


@pytest.fixture
def run(tmp_path):
    return copy_of(FIXTURES / "checkpointer/sharded", tmp_path / "run")


@pytest.mark.filterwarnings("ignore:.*saved by 2 ranks")
@pytest.mark.parametrize("name", ["sharded", "trainable"])
def test_version_2_resumes_in_one_process(tmp_path, script, name):
    run, state = copy_of(FIXTURES / "checkpointer" / name, tmp_path / "r"), script["build"](frozen=name == "trainable")
    assert Checkpointer(run).resume(state, source=2) == state["epoch"] == 2
    for _ in range(2):
        script["train_step"](state)
    saved = ckpttool.open(run / "step_4").state_dict()
    assert len(saved) == (3 if name == "trainable" else 5)
    torch.testing.assert_close(saved, {key: state["model"].state_dict()[key] for key in saved})


def test_every_command_reads_it(tmp_path, run, cli):
    shown = cli("inspect", f"{run}@latest", "--json").json
    assert (shown["format"], shown["step"], shown["epoch"], shown["parameters"]) == ("checkpointer", 4, 4, 33)
    assert {"role": "optimizer", "shape": [5, 4]}.items() <= max(
        (each for each in shown["tensors"] if each["role"] == "optimizer"), key=lambda each: len(each["shape"])
    ).items()
    assert [(each["step"], each["status"]) for each in cli("ls", run, "--json").json["checkpoints"]] == [
        (2, "complete"),
        (4, "complete"),
    ]
    assert cli("validate", run, "--resumable").code == 0
    assert cli("diff", run / "step_2", run / "step_4").code == 1
    assert cli("average", run, "--last", 2, "-o", tmp_path / "mean.safetensors").code == 0
    assert cli("report", run, "-o", tmp_path / "run.html").code == 0
    for target in ("safetensors", "torch"):
        assert cli("convert", run / "step_2", tmp_path / target, "--to", target, "--include", "all").code == 0
        assert cli("diff", run / "step_2", tmp_path / target, "--include", "all").code == 0
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert os.listdir(run) == ["step_4"]


def flip_the_second_copy_of_a_tied_weight(folder):
    file, rows = folder / "shards/__0_0.distcp", ckpttool.open(folder).state_dict()["0.weight"][:3]
    data = bytearray(file.read_bytes())
    assert data.count(raw_bytes(rows)) == 2
    data[data.rindex(raw_bytes(rows))] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "shard cut": lambda folder: cut_in_half(folder / "shards/__1_0.distcp"),
    "no shard": lambda folder: (folder / "shards/__1_0.distcp").unlink(),
    "no metadata": lambda folder: (folder / "shards/.metadata").unlink(),
    "metadata cut": lambda folder: cut_in_half(folder / "shards/.metadata"),
    "no state": lambda folder: (folder / "training_state.pt").unlink(),
    "empty state": lambda folder: (folder / "training_state.pt").write_bytes(b""),
    "weight bit": lambda folder: flip_bit_in(
        folder / "shards/__1_0.distcp", raw_bytes(ckpttool.open(folder).state_dict()["1.weight"][2:])
    ),
    "tied bit": flip_the_second_copy_of_a_tied_weight,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_and_passed_over(run, script, damage):
    DAMAGE[damage](run / "step_4")
    assert not ckpttool.validate(run / "step_4").ok
    with pytest.warns(UserWarning) as warned:
        assert Checkpointer(run).resume(script["build"]()) == 2
    assert [each.message.args[0].code for each in warned] == ["passed_over", "ranks_changed"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on the interface lo")
def test_on_gloo_ranks(tmp_path):
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    command = [sys.executable, Path(__file__).with_name("sharded_ranks.py"), tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(results.values()) == {"passed"}, f"{json.dumps(results, indent=1)}\n{done.stderr}"
