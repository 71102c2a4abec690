"""Where fairseq and Composer, which save a plain dict, keep their progress."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapters.draft import Draft
from ckpttool.model.history import Goal
from ckpttool.model.plain_values import number_in
from ckpttool.model.tree import children, lookup


def read_fairseq(draft: Draft) -> None:
    optimizers = [each for _, each in children(lookup(draft.state, "optimizer_history"))]
    if not optimizers:
        return
    if (updates := number_in(lookup(optimizers[-1], "num_updates"))) is not None:
        draft.step = updates
    iterator = lookup(draft.state, "extra_state", "train_iterator")
    epoch, batches = number_in(lookup(iterator, "epoch")), number_in(lookup(iterator, "iterations_in_epoch"))
    if epoch and batches == 0:  # Saved at an epoch's end, it records the epoch to come.
        draft.epoch = epoch - 1
    # Whichever metric is watched, BLEU included, is stored as `val_loss`, and its best so far as `best`.
    if (goal := fairseq_goal(draft.config)) is not None and goal.metric is not None:
        names = {"val_loss": goal.metric, "best": f"best_{goal.metric}"}
        draft.metrics = {names.get(name, name): value for name, value in draft.metrics.items()}


def fairseq_goal(config: Mapping[str, Any] | None) -> Goal | None:
    settings = lookup(config, "checkpoint") or config  # Older versions have one flat list of arguments.
    metric = lookup(settings, "best_checkpoint_metric")
    if not isinstance(metric, str):
        return None
    return Goal(f"val_{metric}", "max" if lookup(settings, "maximize_best_checkpoint_metric") is True else "min")


def read_composer(draft: Draft) -> None:
    clock = lookup(draft.state, "state", "timestamp")
    clock = lookup(clock, "Timestamp") or clock
    if (batch := number_in(lookup(clock, "batch"))) is not None:  # Its `iteration` is a group of epochs, and no step.
        draft.step, draft.epoch = batch, number_in(lookup(clock, "epoch"))
