"""What Lightning and Trainer add when they save through a sharded format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.frameworks import trainer
from ckpttool.adapters.frameworks.lightning import adapter as lightning
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import Document
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import History
from ckpttool.model.tree import lookup

_LIGHTNING_MARK = "pytorch-lightning_version"
_LIGHTNING_FACTS = ("global_step", "epoch", "hyper_parameters", "callbacks")


class _AsOneFile(Probe):
    """A folder's state, shown to an adapter as the one file that it would be without sharding."""

    def __init__(self, checkpoint: Checkpoint, tree: Any) -> None:
        super().__init__(checkpoint.path, 0)
        self._tree = tree

    def document(self) -> Document:
        return Document(self.path, "torch", self._tree)


def with_lightning_facts(checkpoint: Checkpoint) -> Checkpoint:
    """The step, epoch, scores and config by Lightning's rules, if it wrote the checkpoint."""
    if lookup(checkpoint.state, _LIGHTNING_MARK) is None:
        return checkpoint
    tree = {key: checkpoint.state[key] for key in _LIGHTNING_FACTS if key in checkpoint.state}
    facts = lightning.ADAPTER.read(_AsOneFile(checkpoint, {**tree, "state_dict": {}}))
    return replace(
        checkpoint,
        step=facts.step,
        epoch=facts.epoch,
        metrics=facts.metrics,
        config=facts.config,
        named_counters=facts.named_counters,
    )


def host_history(folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
    """The logs of whichever trainer made the run."""
    if any(lookup(each.state, _LIGHTNING_MARK) is not None for each in checkpoints):
        return lightning.ADAPTER.history(folder, checkpoints)
    if any(each.format == trainer.ADAPTER.name for each in checkpoints):
        return trainer.ADAPTER.history(folder, checkpoints)
    return general_history(folder, checkpoints)
