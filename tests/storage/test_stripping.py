"""`prune --keep-optimizer` on a disk, and on mounts that cannot rename a file or keep its time."""

import os

import pytest
from support import FIXTURES, copy_of
from support.mounts import without_renames
from support.stripping import listed, resumable
from support.trees import snapshot

import ckpttool


@pytest.mark.parametrize("run", ["hf/trainer", "torch/timm"], ids=["files removed", "files written again"])
def test_saves_are_stripped_or_left_exactly_as_they_were(file_system, run, request):
    originals = snapshot(FIXTURES / run)
    for name, data in originals.items():
        file_system.put(f"run/{name}", data)
    folder = file_system.top / "run"
    before = listed(folder)
    plan = ckpttool.prune(folder, ckpttool.Policy(keep_optimizer=1, order="step"))
    assert snapshot(folder) == originals
    kind = request.node.callspec.params["file_system"]

    try:
        plan.apply()
    except ckpttool.CheckpointError:  # A real mount may pass the trial, and refuse a later step.
        assert kind == "rclone_mount" and snapshot(folder) == originals
        return
    if plan.strip:
        assert not kind.startswith("mountpoint") and len(resumable(folder)) == 1 and listed(folder) == before
    else:
        assert kind not in ("disk", "gcsfuse") and snapshot(folder) == originals
        assert {each.cause for each in plan.skipped} == {"on_a_mount"}


def test_a_mount_that_cannot_rename_still_has_saves_deleted(cli, tmp_path, monkeypatch):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    without_renames(monkeypatch, tmp_path)
    outcome = cli("prune", run, "--keep", "2", "--keep-optimizer", "1", "--order", "step", "--yes", "--json")
    assert outcome.code == 0 and not (run / "checkpoint-6").exists() and (run / "checkpoint-12/optimizer.pt").exists()
    (skipped,) = outcome.json["skipped"]
    assert skipped["cause"] == "on_a_mount" and "cannot rename a file" in skipped["why"]


def test_a_plan_on_a_disk_writes_nothing(tmp_path):
    run = copy_of(FIXTURES / "torch/timm", tmp_path / "run")
    os.utime(run, (1, 1))
    assert ckpttool.prune(run, ckpttool.Policy(keep_optimizer=1, order="step")).strip
    assert run.stat().st_mtime == 1


def test_du_promises_no_stripping_on_a_mount(tmp_path, monkeypatch):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    assert "--keep-optimizer 1" in [saving.rules for saving in ckpttool.du(run).policies]
    without_renames(monkeypatch, tmp_path)
    left = [saving.rules for saving in ckpttool.du(run).policies]
    assert left and "--keep-optimizer 1" not in left
