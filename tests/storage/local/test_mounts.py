"""Writing where a folder, or anything at all, cannot be renamed."""

import os
import shutil

import pytest
from support import FIXTURES, copy_of
from support.mounts import MOUNTS, mountpoint
from support.trees import refusal, snapshot

from ckpttool.storage.staging import recover, staging

FILES = {"a": b"first", "sub/b": b"second", "mark": b"last"}


def states_after_a_kill(mount, tmp_path, monkeypatch):
    """A copy of the folder, taken just before a call, is what a kill at that moment would leave."""
    (top := tmp_path / "top").mkdir()
    killed, busy = [], []

    def freeze():
        if not busy:
            busy.append(True)
            killed.append(shutil.copytree(top, tmp_path / f"killed{len(killed)}"))
            busy.clear()

    with monkeypatch.context() as patch:
        mount(patch, top)
        for name in ("rename", "unlink", "mkdir", "rmdir", "fsync"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda *args, real=real, **options: freeze() or real(*args, **options))
        with staging(top / "out", list(FILES)) as stage:
            for name, data in FILES.items():
                stage.path(name).write_bytes(data)
                stage.send(name)
            stage.commit(list(FILES))
    return killed


@pytest.mark.parametrize("mount", MOUNTS)
def test_after_a_kill_the_marker_means_whole_and_the_rest_is_cleared(mount, tmp_path, monkeypatch):
    killed = states_after_a_kill(MOUNTS[mount], tmp_path, monkeypatch)
    assert {len(snapshot(each / "out")) for each in killed} == {0, 1, 2, 3}
    for each in killed:
        is_whole = (each / "out/mark").exists()
        recover(each / "out"), recover(each)
        assert os.listdir(each) == (["out"] if is_whole else [])
        assert snapshot(each / "out") == (FILES if is_whole else {})


@pytest.mark.parametrize("since", ["mark", "a"])
def test_what_another_has_written_since_the_kill_stays(since, tmp_path, monkeypatch):
    killed = states_after_a_kill(mountpoint, tmp_path, monkeypatch)
    folder = next(each for each in killed if len(snapshot(each / "out")) == 1)
    (file := folder / "out" / since).write_bytes(b"another's")
    os.utime(file, (later := file.stat().st_mtime + 120, later))
    before = snapshot(folder / "out")
    recover(folder)
    assert (os.listdir(folder), snapshot(folder / "out")) == (["out"], before)


def test_a_source_is_not_replaced_where_it_could_not_be_put_back(cli, tmp_path, monkeypatch):
    before = snapshot(model := copy_of(FIXTURES / "hf/gpt2", tmp_path / "top/model"))
    mountpoint(monkeypatch, tmp_path / "top")
    outcome = cli("convert", model, model, "--to", "hf", "--max-shard-size", "5kB", "--force", "--json")
    assert (refusal(outcome)[0], snapshot(model)) == ("would_lose_source", before)


def test_the_first_version_of_the_copying_journal(tmp_path):
    folder = copy_of(FIXTURES / "stored/copying-journal-v1", tmp_path / "folder")
    for path in folder.rglob("*"):
        os.utime(path, (1, 1))
    assert [note.code for note in recover(folder)] == ["write_undone"]
    assert os.listdir(folder) == []
