"""Signals, kills, ranks and whole scripts."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import ROOT

import ckpttool
from ckpttool import Checkpointer


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_stop_from_another_thread(tmp_path):
    checkpoints = Checkpointer(tmp_path)
    assert (checkpoints.stop_requested, checkpoints.stop_reason) == (False, None)
    thread = threading.Thread(target=checkpoints.request_stop, args=("out of time",))
    thread.start()
    thread.join()
    checkpoints.request_stop("later")
    assert (checkpoints.stop_requested, checkpoints.stop_reason) == (True, "out of time")
    checkpoints.reset_stop()
    assert (checkpoints.stop_requested, checkpoints.stop_reason) == (False, None)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_asks_for_a_stop(tmp_path, number):
    before = signal.getsignal(number)
    with Checkpointer(tmp_path):
        assert signal.getsignal(number) == before
    with Checkpointer(tmp_path, handle_signals=True) as checkpoints:
        assert signal.getsignal(number) != before
        for _ in range(2):
            checkpoints.reset_stop()
            signal.raise_signal(number)
            assert checkpoints.stop_reason == number.name
    assert signal.getsignal(number) == before


def test_a_second_ctrl_c_interrupts(tmp_path):
    with Checkpointer(tmp_path, handle_signals=True):
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_missing_torch_names_the_extra(tmp_path):
    script = """
import sys; sys.modules["torch"] = None
import ckpttool
try:
    ckpttool.Checkpointer("run")
except ckpttool.CheckpointError as error:
    print(error)
"""
    assert " torch`" in python("-c", script, cwd=tmp_path).stdout


NEVER_CLOSED = """
import multiprocessing, os, sys, threading, torch, ckpttool
from ckpttool.training import saving

def train(outcome):
    checkpoints = ckpttool.Checkpointer("run", keep=1)
    checkpoints.save(1, {"model": torch.nn.Linear(2, 2)})
    checkpoints.wait()
    write = saving.write if outcome == "writes" else lambda *arguments: 1 / 0
    saving.write = lambda *arguments: (threading.main_thread().join(), write(*arguments))
    checkpoints.save(2, {"model": torch.nn.Linear(2, 2)})

for case in sys.argv[1:]:  # A plain fork ends as any script does, and need not import torch again.
    if not os.fork():
        os.mkdir(case)
        os.chdir(case)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
        process, outcome = case.split()
        if process == "forked":
            multiprocessing.get_context("fork").Process(target=train, args=(outcome,)).start()
        else:
            train(outcome)
        break
    assert os.wait()[1] == 0, open(f"{case}/stderr").read()
"""
PROCESSES = ["main", "forked"]


@pytest.fixture(scope="module")
def never_closed(tmp_path_factory):
    """A folder for each way to run the script, with its run and what it printed."""
    if not hasattr(os, "fork"):
        pytest.skip("it needs fork")
    top = tmp_path_factory.mktemp("never_closed")
    python("-c", NEVER_CLOSED, *(f"{each} {outcome}" for each in PROCESSES for outcome in ("writes", "fails")), cwd=top)
    return top


@pytest.mark.parametrize("process", PROCESSES)
def test_a_script_that_never_closes_still_saves_and_rotates(never_closed, steps_in, process):
    run = never_closed / f"{process} writes/run"
    assert steps_in(run) == [2]
    assert ckpttool.validate(run / "step_2").ok


@pytest.mark.parametrize("process", PROCESSES)
def test_a_script_that_never_closes_prints_a_failure(never_closed, steps_in, process):
    folder = never_closed / f"{process} fails"
    assert "ZeroDivisionError" in (folder / "stderr").read_text()
    assert steps_in(folder / "run") == [1]


def test_the_example_in_the_docs(tmp_path, monkeypatch, steps_in):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(encoding="utf-8"), re.S)[1]
    monkeypatch.chdir(tmp_path)
    first, again = {}, {}
    exec(example, first)
    assert steps_in(tmp_path / "runs/a")[-3:] == [160, 180, 200]
    exec(example, again)
    assert "step" not in again  # It had nothing left to do.
    assert torch.equal(first["model"].weight, again["model"].weight)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_killed_and_rerun_it_ends_as_an_unbroken_run():
    output = python(ROOT / "benchmarks/kill_and_resume.py", "--kills", 6, "--seed", 6).stdout
    assert "23 of 23 tensors are equal" in output


@pytest.mark.skipif(sys.platform == "win32", reason="the loopback interface is chosen by its Unix name")
def test_two_gloo_ranks(tmp_path):
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    python(Path(__file__).with_name("two_ranks.py"), tmp_path, env=loopback)
    model = torch.nn.Linear(3, 2)
    with pytest.warns(UserWarning, match="saved by 2 ranks and there are now 1"):
        assert Checkpointer(tmp_path / "run").resume({"model": model}) == 3
