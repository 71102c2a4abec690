"""fairseq's plain dicts, made after its source."""

from support.run_folders import save
from support.trainers import listed

import ckpttool
from ckpttool import Policy


def test_fairseq_stores_bleu_as_val_loss_and_the_epoch_to_come(tmp_path):
    settings = {"checkpoint": {"best_checkpoint_metric": "bleu", "maximize_best_checkpoint_metric": True}}
    saves = {"checkpoint_1_10.pt": (10, 1, 10, 20.5), "checkpoint1.pt": (20, 2, 0, 31.0)}
    saves |= {"checkpoint_2_30.pt": (30, 2, 10, 35.5), "checkpoint_2_35.pt": (35, 2, 15, 33.0)}
    for name, (updates, epoch, batches, bleu) in saves.items():
        extra = {"train_iterator": {"epoch": epoch, "iterations_in_epoch": batches}, "val_loss": bleu}
        history = [{"num_updates": 3}, {"num_updates": updates}]
        save(tmp_path / name, updates, cfg=settings, optimizer_history=history, extra_state=extra)
    assert listed(tmp_path, "step", "epoch") == [(10, 1), (20, 1), (30, 2), (35, 2)]
    [pick] = ckpttool.best(tmp_path).checkpoints
    assert (pick.path.name, pick.metric, pick.mode) == ("checkpoint_2_30.pt", "val_bleu", "max")
    assert [each.entry.step for each in ckpttool.prune(tmp_path, Policy(keep=1, keep_best=1)).delete] == [10]
