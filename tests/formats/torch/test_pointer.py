"""The `last_checkpoint` file of detectron2 and MMEngine."""

from support.run_folders import save

import ckpttool
from ckpttool import Policy


def test_the_save_that_last_checkpoint_names_stays(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"iter_{step}.pth", step)
    (tmp_path / "last_checkpoint").write_text("/elsewhere/work/iter_1.pth\n")
    assert [each.entry.name for each in ckpttool.prune(tmp_path, Policy(keep=1)).delete] == ["iter_2.pth"]
