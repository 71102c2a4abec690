"""SpeechBrain's dated folders."""

from support import copy_of, cut_in_half
from support.trainers import TRAINERS, listed


def test_counters_and_scores_are_read_from_text():
    rows = listed(TRAINERS / "speechbrain", "epoch", "step", "metrics")
    assert (len(rows), rows[0]) == (4, (1, 2, {"WER": 31.5}))


def test_saves_that_stopped_early(tmp_path):
    saves = sorted(copy_of(TRAINERS / "speechbrain/save", tmp_path / "save").iterdir())
    cut_in_half(saves[2] / "optimizer.ckpt")
    for file in saves[3].glob("*.ckpt"):
        file.unlink()
    statuses = dict(listed(tmp_path, "path", "status"))
    assert [statuses[save] for save in saves] == ["complete", "complete", "damaged", "incomplete"]
