import errno
import itertools
import json
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import FIXTURES
from support.mounts import MOUNTS
from support.trees import snapshot

from ckpttool.model.errors import CheckpointError
from ckpttool.storage import removal
from ckpttool.storage.store import store_of


@pytest.mark.parametrize("name", ["step_1/inner/weights", "step_1"], ids=["folder", "file"])
def test_the_source_stays_unless_its_copy_on_another_disk_is_synced(tmp_path, monkeypatch, name):
    rename = os.rename

    def across_disks(source, target):
        if source.name == target.name:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    def fsync(descriptor):
        in_trash = {path.stat().st_ino: path for path in (trash, *trash.rglob("*"))}
        if path := in_trash.get(os.fstat(descriptor).st_ino):
            synced.append(path)
            if len(synced) == fail_at:
                raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "rename", across_disks)
    monkeypatch.setattr(os, "fsync", fsync)
    for fail_at in itertools.count(1):
        run, trash, synced = tmp_path / f"run{fail_at}", tmp_path / f"trash{fail_at}", []
        (run / name).parent.mkdir(parents=True)
        (run / name).write_text("values")
        trash.mkdir()
        try:
            removal.remove(run, [run / "step_1"], trash / "new")
            break
        except CheckpointError as error:
            assert error.path == trash / "new/step_1" and (run / name).read_text() == "values"
    assert len(synced) == fail_at - 1 == 1 + len(list(trash.rglob("*")))
    assert (trash / "new" / name).read_text() == "values" and not os.listdir(run)


def test_a_save_that_takes_the_name_of_a_trashed_file_stays(tmp_path, monkeypatch):
    rename, file = os.rename, tmp_path / "step_1.pt"

    def then_saved_again(source, target):
        rename(source, target)
        if source == file:
            file.write_text("new")

    file.write_text("old")
    monkeypatch.setattr(os, "rename", then_saved_again)
    removal.remove(tmp_path, [file], tmp_path / "trash")
    assert (file.read_text(), (tmp_path / "trash/step_1.pt").read_text()) == ("new", "old")


SAVE = ("models/net_5.pth", "states/5/mark", "states/5/deep/moments")
PATHS = ("models/net_5.pth", "states/5")
CALLS = ("rename", "unlink", "rmdir", "mkdir", "write", "fsync")


def make_run(run):
    for name in (*SAVE, "models/net_6.pth", "states/6/mark"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(name)
    return run


def remove_the_save(run, trash=None):
    files = [run / name for name in SAVE]
    store_of(run).remove(run, [run / name for name in PATHS], files, list(map(removal.stamp, files)), trash)


def listed(run):
    """The parts of the save that are seen, each by a listing of its own folder alone."""
    parts = [run / name for name in PATHS if (run / name).exists()]
    return [part for part in parts if part.name not in removal.condemned(part.parent, os.listdir(part.parent))]


def intercept(patch, before_call, calls=CALLS):
    for name in calls:
        real = (lambda _: None) if name == "fsync" else getattr(os, name)
        patch.setattr(os, name, lambda *args, real=real, **options: before_call(*args) or real(*args, **options))


@pytest.mark.parametrize("trash", [None, "bin"])
@pytest.mark.parametrize("mount", [None, "gcsfuse", "mountpoint"])
def test_killed_at_any_call_a_save_is_listed_whole_or_not_at_all(tmp_path, monkeypatch, mount, trash):
    run, killed, busy = make_run(tmp_path / "work/run"), [], []
    before = snapshot(run)

    def freeze(*_):
        if not busy:
            busy.append(True)
            killed.append(shutil.copytree(run, tmp_path / f"killed{len(killed)}"))
            busy.clear()

    with monkeypatch.context() as patch:
        if mount:
            MOUNTS[mount](patch, run.parent)
        intercept(patch, freeze)
        remove_the_save(run, trash and run.parent / trash)
    after = snapshot(run)
    assert sorted(after) == ["models/net_6.pth", "states/6/mark"]
    assert {len(listed(each)) for each in killed} == {0, 2}
    for each in killed:
        is_listed = bool(listed(each))
        assert not is_listed or before.items() <= snapshot(each).items()
        for folder in (each / "models", each, each / "states"):
            assert removal.finish_removals(folder) == []
            assert bool(listed(each)) == is_listed
        assert snapshot(each) == (before if is_listed else after)


@pytest.mark.parametrize("trash", [None, "bin", "other disk"])
def test_a_failure_at_any_step_before_the_erasing_is_undone(tmp_path, monkeypatch, trash):
    outcomes = []
    while True not in outcomes:
        top, calls = tmp_path / str(len(outcomes)), itertools.count()
        before = snapshot(run := make_run(top / "run"))

        def fail(*paths, calls=calls, top=top):
            if next(calls) == len(outcomes):
                raise OSError(errno.ENOSPC, "No space left on device")
            if trash == "other disk" and [str(top / trash) in str(path) for path in paths] == [False, True]:
                raise OSError(errno.EXDEV, "Invalid cross-device link")

        with monkeypatch.context() as patch, suppress(CheckpointError):
            intercept(patch, fail, ("rename", "write", "fsync"))
            remove_the_save(run, trash and top / trash)
        if listed(run):
            assert (snapshot(run), len(snapshot(top))) == (before, len(before))
        else:
            assert len(snapshot(run)) == 2 and len(snapshot(top)) == (5 if trash else 2)
        outcomes.append(next(calls) <= len(outcomes))
    assert len(outcomes) > 8


@pytest.fixture
def as_a_user():
    """A folder of our own, for a test that is not run with root's rights."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as undo:
        if os.geteuid() == 0:
            os.chown(folder, 65534, 65534)
            os.seteuid(65534)
            undo.callback(os.seteuid, 0)
        yield Path(folder)


@pytest.mark.parametrize("unwritable", ["run/states/5/deep", "run/states/5", "run/states", "run", "bin"])
def test_an_unwritable_folder_leaves_the_save_whole(as_a_user, unwritable):
    before = snapshot(run := make_run(as_a_user / "run"))
    (as_a_user / unwritable).mkdir(exist_ok=True)
    (as_a_user / unwritable).chmod(0o555)
    with pytest.raises(CheckpointError) as caught:
        remove_the_save(run, as_a_user / "bin" if unwritable == "bin" else None)
    assert caught.value.cause == "permission_denied" and ".ckpttool" not in str(caught.value)
    assert (snapshot(run), len(listed(run))) == (before, 2)


def test_a_leftover_that_cannot_be_finished_blocks_nothing(as_a_user):
    run = make_run(as_a_user / "run")
    stuck = make_run(run / ".ckpttool-deleting-0")
    (stuck / "models").chmod(0o555)
    (as_a_user / "bin").mkdir(0o555)
    file = removal.stamp(run / "models/net_6.pth")
    item = {"name": "models/net_6.pth", "size": file.size, "modified_ns": file.modified_ns}
    journal = {"version": 1, "items": [item | {"destination": str(as_a_user / "bin/models/net_6.pth")}]}
    (run / ".ckpttool-prune-0.json").write_text(json.dumps(journal))
    assert [error.cause for error in removal.finish_removals(run)] == ["permission_denied"] * 2
    assert file.path.exists() and not removal.condemned(run, os.listdir(run))
    remove_the_save(run)
    assert not listed(run)


@pytest.mark.parametrize("journals_go", [True, False])
@pytest.mark.parametrize("mount", [None, "mountpoint"])
def test_a_denied_delete_leaves_the_save_whole(tmp_path, monkeypatch, mount, journals_go):
    def deny(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    before = snapshot(run := make_run(tmp_path / "run"))
    if mount:
        MOUNTS[mount](monkeypatch, tmp_path)
    real = os.unlink
    monkeypatch.setattr(os, "unlink", lambda path: real(path) if journals_go and "-prune-" in path.name else deny())
    with pytest.raises(CheckpointError) as caught:
        remove_the_save(run)
    assert (caught.value.cause, len(listed(run))) == ("permission_denied", 2)
    assert before.items() <= snapshot(run).items()


def test_a_mounts_journal_and_its_pointer_are_finished(tmp_path):
    run = make_run(tmp_path)
    shutil.copy(FIXTURES / "stored/prune-journal-mount-1.json", run / ".ckpttool-prune-0.json")
    shutil.copy(FIXTURES / "stored/prune-journal-pointer-1.json", run / "states/.ckpttool-prune-0.json")
    for name in SAVE:
        os.utime(run / name, (1, 1))
    assert len(listed(run)) == 2
    (run / SAVE[0]).unlink()
    assert (listed(run), removal.finish_removals(run)) == ([], [])
    assert sorted(snapshot(run)) == ["models/net_6.pth", "states/6/mark"]
