"""A failure at every write, sync and rename loses nothing."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support import FIXTURES, copy_of
from support.trees import refusal, saved, snapshot

from ckpttool.compute.selection import Selection
from ckpttool.model.errors import CheckpointError
from ckpttool.model.resources import Resources
from ckpttool.ops.convert.operation import convert
from ckpttool.storage.staging import recover, staging
from ckpttool.writers import filling
from ckpttool.writers.bundle import Packaging

CALLS = ("write", "ftruncate", "fsync", "rename", "replace", "link", "mkdir", "unlink", "rmdir")


def small_model(folder):
    folder.mkdir()
    saved(folder / "pytorch_model.bin", {f"{name}.weight": torch.arange(4.0) for name in "abc"})
    (folder / "config.json").write_text('{"model_type": "toy"}')
    return folder


def one_file(root):
    small_model(root / "source")
    (root / "out.pt").write_text("old")
    return lambda at, **options: convert(at / "source", at / "out.pt", **options)


def new_file(root):
    small_model(root / "source")
    return lambda at, **options: convert(at / "source", at / "out.h5", **{**options, "force": (at / "out.h5").exists()})


def new_folder(root):
    small_model(root / "source")
    sharded = Packaging(max_shard_size=32)
    return lambda at, **options: convert(at / "source", at / "out", to="hf", packaging=sharded, **options)


def resharded_in_place(root):
    convert(small_model(root / "source"), root / "out", to="hf", packaging=Packaging(max_shard_size=16))
    (root / "out/notes.txt").write_text("mine")
    sharded = Packaging(max_shard_size=32)
    return lambda at, **options: convert(at / "out", at / "out", to="hf", packaging=sharded, **options)


def nnabla_into_a_run(root):
    (root / "out").mkdir()
    (root / "out/params_9.h5").write_text("another checkpoint's")
    (root / "out/checkpoint_9.json").write_text("old")
    source, everything = FIXTURES / "nnabla/split/checkpoint_9.json", Selection(include=["model", "optimizer"])
    return lambda at, **options: convert(source, at / "out", to="nnabla", selection=everything, **options)


CASES = [one_file, new_file, new_folder, resharded_in_place, pytest.param(nnabla_into_a_run, marks=pytest.mark.slow)]


def prepared(case, tmp_path):
    (tmp_path / "before").mkdir()
    action = case(tmp_path / "before")

    def run(at):
        return action(at, force=True, resources=Resources(jobs=1))

    run(copy_of(tmp_path / "before", tmp_path / "after"))
    return run, snapshot(tmp_path / "before"), snapshot(tmp_path / "after")


def intercept(patch, before_call):
    for name in CALLS:
        real = (lambda descriptor: None) if name == "fsync" else getattr(os, name)
        patch.setattr(os, name, lambda *args, real=real, **options: before_call() or real(*args, **options))


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=["full", "ctrl-c"])
@pytest.mark.parametrize("case", CASES)
def test_an_error_at_any_call_leaves_the_old_or_the_new(case, failure, tmp_path, monkeypatch):
    run, before, after = prepared(case, tmp_path)
    outcomes = set()
    for fail_at in itertools.count():
        work, calls = copy_of(tmp_path / "before", tmp_path / str(fail_at)), itertools.count()

        def fail(calls=calls, fail_at=fail_at):
            if next(calls) == fail_at:
                raise failure

        with monkeypatch.context() as patch:
            intercept(patch, fail)
            try:
                run(work)
                assert snapshot(work, hidden=False) == after
            except (CheckpointError, KeyboardInterrupt):
                assert snapshot(work, hidden=False) in (before, after)
        outcomes.add(snapshot(work, hidden=False) == after)
        if next(calls) <= fail_at:
            break
    assert outcomes == {False, True} and snapshot(work) == after


@pytest.mark.parametrize("case", CASES)
def test_after_a_kill_at_any_call_the_next_run_repairs_and_clears(case, tmp_path, monkeypatch):
    """A copy of the folder, taken just before a call, is what a kill at that moment would leave."""
    run, before, after = prepared(case, tmp_path)
    work, frozen, busy = copy_of(tmp_path / "before", tmp_path / "work"), [], []

    def freeze():
        if not busy:
            busy.append(True)
            frozen.append(shutil.copytree(work, tmp_path / f"killed{len(frozen)}"))
            busy.clear()

    with monkeypatch.context() as patch:
        intercept(patch, freeze)
        run(work)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    assert len(frozen) > 10
    for killed in frozen:
        left = snapshot(killed, hidden=False)
        if left not in (before, after):  # In the middle of a commit, no index may vouch for the mix.
            assert not any(name.endswith(("index.json", "checkpoint_9.json")) for name in left)
            assert recover(killed / "out") and snapshot(killed) == before
        run(killed)
        assert snapshot(killed) == after and not list(killed.rglob(".ckpttool-*"))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGKILL")
def test_a_real_kill_while_resharding_in_place(tmp_path):
    run, _, after = prepared(resharded_in_place, tmp_path)
    script = (
        "import itertools, os, sys; from ckpttool.cli.main import main; real, calls = os.rename, itertools.count();"
        "os.rename = lambda *paths: os.kill(os.getpid(), 9) if next(calls) == 6 else real(*paths); main()"
    )
    folder = tmp_path / "before/out"
    command = ["convert", folder, folder, "--to", "hf", "--max-shard-size", "32", "--force"]
    assert subprocess.run([sys.executable, "-c", script, *command]).returncode == -signal.SIGKILL
    assert "undone" in run(tmp_path / "before").notes[0]
    assert snapshot(tmp_path / "before") == after


def test_a_live_stage_is_left_alone(tmp_path):
    with staging(tmp_path) as stage:
        stage.path("a").write_text("new")
        assert recover(tmp_path) == []
        stage.commit(["a"])
    assert snapshot(tmp_path) == {"a": b"new"}


def test_recovery_never_replaces_a_file_written_since(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/index").write_text("old")
    real = os.rename

    def rename(source, target):
        if target == tmp_path / "work/index":
            shutil.copytree(tmp_path / "work", tmp_path / "killed")
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    with staging(tmp_path / "work") as stage:
        stage.path("data").write_text("new"), stage.path("index").write_text("new")
        stage.commit(["data", "index"], overwrite=True)
    (tmp_path / "killed/index").write_text("the user's")
    assert "cannot be cleared" in recover(tmp_path / "killed")[0]
    assert {b"old", b"the user's"} <= set(snapshot(tmp_path / "killed").values())


def test_free_space_is_checked_first(cli, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert refusal(cli("convert", FIXTURES / "hf/gpt2", tmp_path / "a.pt", "--json"))[0] == "no_space"
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.h5"])
def test_verify_catches_a_wrong_byte(cli, tmp_path, monkeypatch, name):
    real = filling.write_at

    def faulty(descriptor, offset, data):
        real(descriptor, offset, bytes(len(data)) if isinstance(data, memoryview) else data)

    monkeypatch.setattr(filling, "write_at", faulty)
    assert refusal(cli("convert", FIXTURES / "hf/gpt2", tmp_path / name, "--verify", "--json"))[0] == "verify_failed"
    assert os.listdir(tmp_path) == []
