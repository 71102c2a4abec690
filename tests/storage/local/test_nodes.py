"""Several nodes on one file system, whose kernels each grant the same lock, as with `nolock` or `localflock`."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from support.trees import snapshot

from ckpttool.model.errors import CheckpointError
from ckpttool.storage.local import claims, locking
from ckpttool.storage.staging import recover, staging

pytest.importorskip("fcntl")

ON_ANOTHER_NODE = """
import fcntl, os, sys
from pathlib import Path
from ckpttool.storage.local import claims, locking, staging
fcntl.flock = lambda *_: None
claims.BEAT_SECONDS = 0.02
if sys.argv[2] == "elsewhere":
    claims._kernel = lambda: "0" * 8
folder = Path(sys.argv[1])
"""
HOLDING = """
with locking.locked(folder), staging.staging(folder) as stage:
    stage.path("a").write_text("theirs")
    print(flush=True)
    input()
    stage.commit(["a"])
"""
COUNTING = """
for _ in range(15):
    with locking.locked(folder):
        count = int((folder / "count").read_text())
        os.sched_yield()
        (folder / "count").write_text(str(count + 1))
"""


@contextmanager
def holder(folder, where):
    command = [sys.executable, "-c", ON_ANOTHER_NODE + HOLDING, folder, where]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (then := time.time() - claims.SILENCE_SECONDS - 5, then))


def can_lock(folder):
    try:
        with locking.locked(folder):
            return True
    except CheckpointError as error:
        assert error.cause == "locked"
        return False


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(locking, "_PATIENCE_SECONDS", 0)


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_live_holder_keeps_its_stage_and_lock_however_old(tmp_path, where):
    with holder(tmp_path, where) as process:
        for lock in tmp_path.glob("*/lock"):
            os.utime(lock, (0, 0))
        while len(list(tmp_path.glob("*/beat*"))) < 4:
            time.sleep(0.01)
        assert (recover(tmp_path), can_lock(tmp_path)) == ([], False)
        process.communicate(b"\n")
    assert snapshot(tmp_path) == {"a": b"theirs"}


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_dead_holder_is_cleared_at_once_here_and_after_a_silence_elsewhere(tmp_path, where):
    with holder(tmp_path, where):
        pass
    if where == "elsewhere":
        assert (recover(tmp_path), can_lock(tmp_path), len(os.listdir(tmp_path))) == ([], False, 2)
        age(tmp_path)
    recover(tmp_path)
    assert can_lock(tmp_path) and not os.listdir(tmp_path)


def test_a_clock_that_runs_ahead_kills_no_stage(tmp_path, monkeypatch):
    with holder(tmp_path, "elsewhere"):
        tomorrow = time.time() + 86400
        monkeypatch.setattr(time, "time", lambda: tomorrow)
        recover(tmp_path)
        assert b"theirs" in snapshot(tmp_path).values()


def test_a_writer_that_was_taken_for_dead_commits_nothing(tmp_path, monkeypatch):
    with pytest.raises(CheckpointError) as caught, staging(tmp_path / "out") as stage:
        stage.path("a").write_text("first")
        monkeypatch.setattr(claims, "take_lock", lambda *_, **__: True)
        monkeypatch.setattr(claims, "_kernel", lambda: "0" * 8)
        age(tmp_path)
        recover(tmp_path)
        stage.path("mark").write_text("last")
        stage.commit(["a", "mark"])
    assert (caught.value.cause, os.listdir(tmp_path)) == ("stage_lost", [])


def test_nodes_take_turns(tmp_path):
    (tmp_path / "count").write_text("0")
    nodes = [subprocess.Popen([sys.executable, "-c", ON_ANOTHER_NODE + COUNTING, tmp_path, "elsewhere"]) for _ in "abc"]
    assert [node.wait() for node in nodes] == [0] * 3
    assert snapshot(tmp_path) == {"count": b"45"}
