"""Ultralytics: a whole module, with the scores that it had and the `fitness` that picks `best.pt`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.frameworks.torch import PLAIN_DICT_PRIORITY, draft_of, tree_of
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import Goal, History
from ckpttool.model.plain_values import number_in
from ckpttool.model.tree import lookup

_FITNESS = "fitness"


class Ultralytics(Adapter):
    name = "ultralytics"
    priority = PLAIN_DICT_PRIORITY

    def claims(self, probe: Probe) -> bool:
        tree = tree_of(probe)
        return isinstance(tree, dict) and {"train_args", "train_metrics", "best_fitness", "ema"} <= tree.keys()

    def read(self, probe: Probe) -> Checkpoint:
        draft = draft_of(probe)
        # It is measured on the validation set, though it is stored under `train_metrics`.
        if (fitness := number_in(lookup(draft.state, "train_metrics", _FITNESS))) is not None:
            draft.metrics[_FITNESS] = float(fitness)
        return draft.finish()

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        history = general_history(folder, checkpoints)
        return replace(history, goals=(Goal(_FITNESS, "max"), *history.goals))


ADAPTER = Ultralytics()
