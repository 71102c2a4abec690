"""`save_pretrained` folders and PEFT adapters, and a shard index given by itself."""

from __future__ import annotations

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.cache import current_snapshot
from ckpttool.adapters.frameworks.hf.folder import PRETRAINED_FILES, read_config, read_pretrained
from ckpttool.adapters.frameworks.hf.shards import read_shards, weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import adapter_for, read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note


class HuggingFace(Adapter):
    name = "hf"
    priority = -10  # Trainer, accelerate and Graphcore folders are this and more.
    # It writes no marker, so these are the files that a loader misses soonest.
    markers = ("*.index.json", "*.index.*.json", "model.safetensors", "*_model.safetensors", "*_model.bin")
    own_files = PRETRAINED_FILES

    def claims(self, probe: Probe) -> bool:
        if probe.is_folder:
            snapshot = probe.once(current_snapshot)
            return bool(weight_sets(probe)) if snapshot is None else adapter_for(snapshot) is not None
        is_json = probe.head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        if probe.name.endswith(".msgpack.index.json"):  # Flax's.
            return False
        return is_json and (b'"weight_map"' in probe.head or ".index." in probe.name)

    def read(self, probe: Probe) -> Checkpoint:
        if not probe.is_folder:
            return self._read_index(probe)
        if snapshot := probe.once(current_snapshot):
            return read_checkpoint(snapshot)
        draft = Draft(probe, "peft" if weight_sets(probe)[0].base == "adapter_model" else "hf")
        read_pretrained(draft)
        for key in ("training_state", "trainer_state"):
            draft.learn(draft.state.get(key))
        if inner := [name for name in probe.listing.folders if _holds_weights(probe / name)]:
            text = f"the weights in the subfolders {', '.join(inner)} are not read; give each one's path"
            draft.notes.append(Note("subfolders_not_read", text))
        return draft.finish()

    def _read_index(self, index: Probe) -> Checkpoint:
        draft = Draft(index, "hf", loads_every_name=True)
        draft.state["model"] = read_shards(draft, index)
        if read_config(draft, index.parent):
            draft.state["config"] = draft.config
        draft.place({("model",): ""})
        return draft.finish()


def _holds_weights(folder: Probe) -> bool:
    """Such as the dense layer of a sentence-transformers model, but not a run's numbered checkpoints."""
    try:
        return not parse_name(folder.name).spans and bool(weight_sets(folder))
    except CheckpointError:
        return False


ADAPTER = HuggingFace()
