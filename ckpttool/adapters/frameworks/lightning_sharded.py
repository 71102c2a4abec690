"""What Lightning saves through DeepSpeed or a distributed checkpoint. Its `.ckpt` is then a folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.subfolders import Host, sharded_parts, with_subfolders
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.folder import read_pretrained
from ckpttool.adapters.frameworks.lightning import adapter as lightning
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import Document
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import History
from ckpttool.model.tree import lookup

_MARK = "pytorch-lightning_version"
_FACTS = ("global_step", "epoch", "hyper_parameters", "callbacks")


class _AsOneFile(Probe):
    """A folder's state, shown to Lightning's adapter as the one file that it would be without sharding."""

    def __init__(self, checkpoint: Checkpoint, tree: Any) -> None:
        super().__init__(checkpoint.path, 0)
        self._tree = tree

    def document(self) -> Document:
        return Document(self.path, "torch", self._tree)


class ShardedLightning(Host):
    name = "lightning-sharded"
    priority = -3
    own_files = ("latest", "zero_to_fp32.py", "*/*_states.pt")

    def claims(self, probe: Probe) -> bool:
        return bool(self.subfolders(probe))

    def subfolders(self, folder: Probe) -> Mapping[str, Adapter]:
        return sharded_parts(folder) if folder.name.endswith(".ckpt") else {}

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, "")
        read_pretrained(draft)
        return with_subfolders(draft.finish(), probe, self.subfolders(probe))

    def wrote(self, checkpoint: Checkpoint) -> bool:
        return lookup(checkpoint.state, _MARK) is not None

    def with_own_facts(self, checkpoint: Checkpoint) -> Checkpoint:
        tree = {key: checkpoint.state[key] for key in (_MARK, *_FACTS) if key in checkpoint.state}
        facts = lightning.ADAPTER.read(_AsOneFile(checkpoint, {**tree, "state_dict": {}}))
        return replace(
            checkpoint,
            step=facts.step,
            epoch=facts.epoch,
            metrics=facts.metrics,
            config=facts.config,
            named_counters=facts.named_counters,
        )

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History | None:
        return lightning.ADAPTER.history(folder, checkpoints) if any(map(self.wrote, checkpoints)) else None


ADAPTER = ShardedLightning()
