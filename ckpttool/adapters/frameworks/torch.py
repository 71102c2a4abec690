"""Any single file of tensors, and the folders that hand-written loops make. It is asked last."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ckpttool.adapters.base import Adapter, Pointer
from ckpttool.adapters.common.filenames import has_checkpoint_ending, parse_name, stem_of
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.common.role_hints import is_optimizer, is_scheduler
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.folder import read_config, read_state_files
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import History
from ckpttool.model.tree import lookup

_WEIGHTS_FILE = re.compile(r"(model|weights|checkpoint|ckpt|state|state_dict|net)\.(pt|pth|ckpt|pth\.tar|safetensors)")
_STATE_FILE = re.compile(r"[A-Za-z_]*(optim|sched|rng|random|scaler|ema|state)[A-Za-z_]*(_\d)?\.(pt|pth|safetensors)")
_ONE_SAVE = re.compile(r"(checkpoint|ckpt|step|global_step|epoch|iter|iteration)[-_=]?\d+")
_MODEL_FILE = re.compile(r"[A-Za-z_]+\.(pt|pth|safetensors)")  # Such as actor.pt and critic.pt.


class Torch(Adapter):
    name = "torch"
    priority = -100
    suffixes = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".pkl", ".pickle", ".safetensors")
    pointers = (Pointer("last_checkpoint"),)  # detectron2's and MMEngine's.

    def claims(self, probe: Probe) -> bool:
        return not probe.is_folder or bool(parse_name(probe.name).spans and _weights_files(probe))

    def read(self, probe: Probe) -> Checkpoint:
        if probe.is_folder:
            return self._read_folder(probe)
        draft = Draft.of_file(probe, probe.document().encoding)
        draft.place()
        if not is_optimizer(draft.state) and not is_scheduler(draft.state):
            draft.learn(draft.state)
        if lookup(draft.state, "optimizer_history") or lookup(draft.state, "state", "timestamp"):
            from ckpttool.adapters import toolkits

            toolkits.read_fairseq(draft)
            toolkits.read_composer(draft)
        if shard := re.search(r"-0*(\d+)-of-0*(\d+)\.", probe.name):
            draft.notes.append(f"this is shard {shard[1]} of {shard[2]}; give the folder to read the whole model")
        return draft.finish()

    def _read_folder(self, folder: Probe) -> Checkpoint:
        """Such as `step_100/` with `model.pt` and `optimizer.pt`."""
        draft = Draft(folder, "torch-folder")
        leading = _weights_files(folder)
        for name in leading:
            draft.state[name if stem_of(name) in draft.state else stem_of(name)] = draft.read(folder / name).tree
        read_state_files(
            draft, (n for n, bare in _bare_names(folder).items() if n not in leading and _STATE_FILE.fullmatch(bare))
        )
        draft.place()
        for tree in draft.state.values():
            draft.learn(tree)
        read_config(draft, folder)
        return draft.finish()

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        from ckpttool.adapters.toolkits import fairseq_goal

        history = general_history(folder, checkpoints)
        watched = (fairseq_goal(each.config) for each in checkpoints if lookup(each.state, "optimizer_history"))
        return replace(history, goals=(*history.goals, *list(filter(None, watched))[-1:]))


def _weights_files(folder: Probe) -> list[str]:
    named = [name for name in folder.listing.files if _WEIGHTS_FILE.fullmatch(name)]
    if named or not _ONE_SAVE.fullmatch(folder.name):
        return named
    return [
        n for n, bare in _bare_names(folder).items() if _MODEL_FILE.fullmatch(bare) and not _STATE_FILE.fullmatch(bare)
    ]


def _bare_names(folder: Probe) -> dict[str, str]:
    """The files' names without the folder's own count, which `epoch_7/model_epoch_7.pt` repeats."""
    names = {name: name for name in folder.listing.files}
    if (count := re.search(r"\d+$", folder.name)) is None:
        return names
    own_count = re.compile(rf"[-_=]?(?<!\d)0*{int(count[0])}(?=\.[a-z]+$)")
    bare = {name: own_count.sub("", name) for name in names}
    # With files of other counts too, the folder is a run.
    return names if any(has_checkpoint_ending(n) and re.search(r"\d\.", n) for n in bare.values()) else bare


ADAPTER = Torch()
