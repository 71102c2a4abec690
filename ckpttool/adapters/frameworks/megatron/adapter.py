"""Megatron's `iter_N/` folders, which have a subfolder for each model-parallel rank."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.frameworks.megatron.tracker import TRACKER, why_unfinished
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint, Problem
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import number_in
from ckpttool.model.ranks import InPieces
from ckpttool.model.tree import lookup

_RANK = re.compile(r"mp_rank(_\d+)+")
_MODEL_FILES = ("model_optim_rng.pt", "model_rng.pt")
_OPTIMIZER_FILES = ("distrib_optim.pt", "optim.pt")
_DEGREES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")

_NOT_JOINED = Note(
    "ranks_not_joined", "each rank's piece of the model is listed under its name; --join-ranks joins them"
)


class _Ranks(InPieces):
    def joined(self) -> Checkpoint:
        from ckpttool.adapters.frameworks.megatron.joining import joined

        notes = tuple(note for note in self.notes if getattr(note, "code", None) != _NOT_JOINED.code)
        return joined(replace(Checkpoint(**_fields_of(self)), notes=notes))


class Megatron(Adapter):
    name = "megatron"
    priority = -4
    markers = _MODEL_FILES
    own_files = ("mp_rank_*/*optim*.pt", "mp_rank_*/model_rng.pt", "mp_rank_*/train_dataloader_dprank*.pt")
    pointers = (TRACKER,)

    def claims(self, probe: Probe) -> bool:
        for rank in _ranks(probe) if probe.is_folder else ():
            with suppress(CheckpointError):
                if not (probe / rank).files.isdisjoint(_MODEL_FILES):
                    return True
        return False

    def read(self, probe: Probe) -> Checkpoint:
        draft, ranks = Draft(probe, self.name), _ranks(probe)
        trees = {rank: _read_rank(draft, probe / rank) for rank in ranks}
        draft.state = trees if len(ranks) > 1 else trees[ranks[0]]
        draft.place()
        draft.learn(trees[ranks[0]])
        if len(ranks) > 1:
            draft.notes.append(_NOT_JOINED)
        wanted = math.prod(number_in(lookup(draft.config, name)) or 1 for name in _DEGREES)
        if len(ranks) < wanted:
            detail = f"it was saved by {wanted:,} model-parallel ranks, and has the folders of {len(ranks):,}"
            remedy = "Wait if it is still being saved; otherwise gather the files of every node in this folder"
            draft.problems.append(Problem(DamagedError(probe.path, "missing_shard", detail, remedy)))
        draft.unfinished = why_unfinished(probe)
        checkpoint = draft.finish()
        return _Ranks(**_fields_of(checkpoint)) if len(ranks) > 1 else checkpoint


def _fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return {each.name: getattr(checkpoint, each.name) for each in fields(checkpoint)}


def _ranks(folder: Probe) -> list[str]:
    return sorted(filter(_RANK.fullmatch, folder.listing.folders))


def _read_rank(draft: Draft, rank: Probe) -> dict[str, object]:
    state: dict[str, object] = {}
    with draft.part("model", "optimizer", "scheduler", "rng"):
        name = next((name for name in _MODEL_FILES if name in rank.files), None)
        if name is None:
            raise missing_file(rank.path / _MODEL_FILES[0], "the model")
        tree = draft.read(rank / name).tree
        state.update(tree if isinstance(tree, dict) else {"model": tree})
    for name in filter(rank.files.__contains__, _OPTIMIZER_FILES):
        with draft.part("optimizer"):
            state[name.removesuffix(".pt")] = draft.read(rank / name).tree
    return state


ADAPTER = Megatron()
