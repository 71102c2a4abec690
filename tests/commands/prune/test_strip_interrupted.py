"""A kill or a full disk at any step of stripping leaves the old save or the new one."""

import errno
import functools
import itertools
import os
import shutil

import pytest
from support.stripping import at_step, is_killed_at, listed
from support.trainings import Walk, series, write

import ckpttool
from ckpttool import Policy

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def one_file(run):
    series(run, "epoch_{}.pt", range(2))


def several_files(run):
    """One is written again, and two are removed."""
    walk = Walk()
    for step in (10, 20):
        walk.save(run / f"step_{step}" / "model.pt", step=step)
        write(run / f"step_{step}" / "optimizer.pt", walk.optimizer())
        write(run / f"step_{step}" / "optimizer_1.pt", walk.optimizer())


def planned(run, trash):
    return ckpttool.prune(run, Policy(keep_optimizer=1), trash=run.parent / "trash" if trash else None)


def copies(tmp_path, make):
    make(tmp_path / "original")
    for number in itertools.count():
        yield number, shutil.copytree(tmp_path / "original", tmp_path / str(number) / "run")


@functools.cache
def as_it_was(original):
    return listed(original), ckpttool.ls(original).checkpoints[0].files


def require_whole_and_finishable(run, original, trash):
    listing, originals = as_it_was(original)
    oldest, newest = ckpttool.ls(run).checkpoints
    assert listed(run) == listing and newest.resumable
    if oldest.resumable:  # Then it is the old save in every byte.
        files = (file for file in oldest.files if file.name[0] != ".")
        assert [file.read_bytes() for file in files] == [file.read_bytes() for file in originals]
    planned(run, trash).apply()
    assert listed(run) == listing and not ckpttool.open(oldest.path).by_role("optimizer")
    assert not [path for path in run.rglob(".*") if path.name != ".ckpttool-stripped"]
    for file in originals if trash else ():
        assert (run.parent / "trash" / file.relative_to(original)).read_bytes() == file.read_bytes()


SLOW = pytest.mark.slow
CASES = [(one_file, False), pytest.param(one_file, True, marks=SLOW), pytest.param(several_files, False, marks=SLOW)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize(("make", "trash"), CASES)
def test_a_kill_at_any_step(tmp_path, make, trash):
    for number, run in copies(tmp_path, make):
        was_killed = is_killed_at(number, planned(run, trash))
        require_whole_and_finishable(run, tmp_path / "original", trash)
        if not was_killed:
            break
    assert number > 8


@pytest.mark.parametrize(("make", "trash"), CASES)
def test_a_full_disk_at_any_step(tmp_path, monkeypatch, make, trash):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    causes = set()
    for number, run in copies(tmp_path, make):
        plan = planned(run, trash)
        with monkeypatch.context() as patch:
            counter = at_step(number, fill, patch.setattr)
            try:
                plan.apply()
            except ckpttool.CheckpointError as error:
                causes.add(error.cause)
        require_whole_and_finishable(run, tmp_path / "original", trash)
        if next(counter) <= number:
            break
    assert "no_space" in causes
