"""fairseq's plain dicts, which keep their progress in `optimizer_history` and `extra_state`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.frameworks.torch import PLAIN_DICT_PRIORITY, draft_of, tree_of
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import Goal, History
from ckpttool.model.plain_values import number_in
from ckpttool.model.tree import children, lookup


class Fairseq(Adapter):
    name = "fairseq"
    priority = PLAIN_DICT_PRIORITY

    def claims(self, probe: Probe) -> bool:
        return bool(_optimizers(tree_of(probe)))

    def read(self, probe: Probe) -> Checkpoint:
        draft = draft_of(probe)
        if (updates := number_in(lookup(_optimizers(draft.state)[-1], "num_updates"))) is not None:
            draft.step = updates
        iterator = lookup(draft.state, "extra_state", "train_iterator")
        epoch, batches = number_in(lookup(iterator, "epoch")), number_in(lookup(iterator, "iterations_in_epoch"))
        if epoch and batches == 0:  # Saved at an epoch's end, it records the epoch to come.
            draft.epoch = epoch - 1
        # Whichever metric is watched, BLEU included, is stored as `val_loss`, and its best so far as `best`.
        if (goal := _goal(draft.config)) is not None and goal.metric is not None:
            names = {"val_loss": goal.metric, "best": f"best_{goal.metric}"}
            draft.metrics = {names.get(name, name): value for name, value in draft.metrics.items()}
        return draft.finish()

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        history = general_history(folder, checkpoints)
        watched = [goal for each in checkpoints if (goal := _goal(each.config))]
        return replace(history, goals=(*history.goals, *watched[-1:]))


def _optimizers(tree: Any) -> list[Any]:
    return [each for _, each in children(lookup(tree, "optimizer_history"))]


def _goal(config: Mapping[str, Any] | None) -> Goal | None:
    settings = lookup(config, "checkpoint") or config  # Older versions have one flat list of arguments.
    metric = lookup(settings, "best_checkpoint_metric")
    if not isinstance(metric, str):
        return None
    return Goal(f"val_{metric}", "max" if lookup(settings, "maximize_best_checkpoint_metric") is True else "min")


ADAPTER = Fairseq()
