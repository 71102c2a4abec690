import errno
import itertools
import os

import pytest

from ckpttool.model.errors import CheckpointError
from ckpttool.storage import removal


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
