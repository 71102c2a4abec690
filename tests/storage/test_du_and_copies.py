"""`du`, `diff --files` and stripped runs on a store."""

import shutil

from support import FIXTURES

import ckpttool
from ckpttool.ops.diff_files import diff_files
from ckpttool.ops.du.operation import du


def test_a_stripped_run_is_the_same_in_a_bucket(s3, tmp_path):
    run = shutil.copytree(FIXTURES / "emmental" / "three-files", tmp_path / "run")
    assert ckpttool.prune(run, ckpttool.Policy(keep_optimizer=2), apply=True).strip
    s3.upload(run, "run")
    url = s3.url("run")

    here, there = ({e.name: (e.status, e.resumable) for e in ckpttool.ls(each).checkpoints} for each in (run, url))
    assert there == here
    assert du(url).bytes == du(run).bytes and du(url).runs[0].bytes_by_role == du(run).runs[0].bytes_by_role
    plan = ckpttool.prune(url, ckpttool.Policy(keep_optimizer=1, order="step"))
    assert not plan.strip and {each.cause for each in plan.skipped} == {"on_a_store"}

    assert diff_files(run, url).ok
    s3.put("run/checkpoint_1.scheduler.pth", b"other")
    assert [each.checkpoint for each in diff_files(run, url).files] == ["checkpoint_1.model.pth"]
