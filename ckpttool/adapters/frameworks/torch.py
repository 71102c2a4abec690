"""Any single file of tensors. It is asked last."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckpttool.adapters.base import Adapter, Pointer
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.common.rank_files import holds_dtensors, rank_of, rank_sets, read_ranks
from ckpttool.adapters.common.role_hints import is_optimizer, is_scheduler
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History
from ckpttool.model.notes import Note
from ckpttool.model.tree import lookup

# For the trainers that save a plain dict with marks of their own in it: just before the general rules.
PLAIN_DICT_PRIORITY = -90
# `last_checkpoint` is detectron2's and MMEngine's. A plain loop spells it in any of these ways.
_POINTER_FILES = (
    *(
        f"{word}_{noun}{ending}"
        for word in ("last", "latest")
        for noun in ("checkpoint", "ckpt")
        for ending in ("", ".txt")
    ),
    "last.txt",
    "latest.txt",
)


class Torch(Adapter):
    name = "torch"
    priority = -100
    suffixes = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".pkl", ".pickle", ".safetensors")
    pointers = tuple(map(Pointer, _POINTER_FILES))
    states_for_history = 1

    def claims(self, probe: Probe) -> bool:
        return not probe.is_folder

    def read(self, probe: Probe) -> Checkpoint:
        return draft_of(probe).finish()

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History | None:
        # timm saves its arguments, and calls the score that it ranks by `eval_<name>` in summary.csv.
        watched = lookup(checkpoints[-1].config, "eval_metric") if checkpoints else None
        if not isinstance(watched, str):
            return None
        history = general_history(folder, checkpoints)
        return replace(history, goals=tuple(dict.fromkeys((Goal(f"eval_{watched}"), *history.goals))))


def tree_of(probe: Probe) -> Any:
    """What a file holds; None for a folder, and for a file that cannot be read."""
    document = probe.document_or_none()
    return None if document is None else document.tree


def draft_of(file: Probe) -> Draft:
    """A file read by the general rules. Its format is its encoding."""
    draft = _with_other_ranks(file) if holds_dtensors(file.document()) else None
    draft = draft or Draft.of_file(file, file.document().encoding)
    if holds_dtensors(file.document()) and draft.state is file.document().tree:
        text = "its DTensors are one rank's pieces; give rank 0's file, with the other ranks' beside it, to join them"
        draft.notes.append(Note("ranks_not_joined", text))
    draft.place()
    if not is_optimizer(draft.state) and not is_scheduler(draft.state):
        draft.learn(draft.state)
    if shard := re.search(r"-0*(\d+)-of-0*(\d+)\.", file.name):
        text = f"this is shard {shard[1]} of {shard[2]}; give the folder to read the whole model"
        draft.notes.append(Note("one_shard", text))
    return draft


def _with_other_ranks(file: Probe) -> Draft | None:
    """Rank 0's file leads a set of DTensor files. None for another rank's, and for a lone file that lacks pieces."""
    rank, draft = rank_of(file.name), Draft(file, file.document().encoding)
    if rank not in (0, None):
        return None
    sets = rank_sets(file.parent.listing.files).values() if rank == 0 else ()
    others = next((names[1:] for names in sets if names[0] == file.name), [])
    try:
        draft.state = read_ranks(draft, [file, *(file.parent / name for name in others)])
    except CheckpointError:
        if others:
            raise
        return None
    return draft


ADAPTER = Torch()
