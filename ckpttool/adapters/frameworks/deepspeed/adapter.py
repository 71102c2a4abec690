"""DeepSpeed: one folder for each tag, such as `global_step100/`, beside a `latest` file that names the newest."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from ckpttool.adapters.base import Pointer, Save
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.common.subfolders import ShardedFormat, has_sharded_subfolders, host_history, with_host_facts
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_text
from ckpttool.model.checkpoint import Checkpoint, Finding, Problem
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History
from ckpttool.model.tree import lookup

LATEST = "latest"
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_TAG = re.compile(r"global_step(\d{1,18})")
_RANK_FILE = re.compile(r"(\w*mp_rank_\d+_(model|optim)|layer_\d+(-model_\d+)?-model)_states\.pt")


class DeepSpeed(ShardedFormat):
    name = "deepspeed"
    priority = 5
    holds_whole_saves = True
    markers = ("*model_states.pt",)
    own_files = ("*_states.pt", "zero_to_fp32.py")
    pointers = (Pointer(LATEST),)  # load_checkpoint() goes to the tag that it names, newest or not.

    def claims(self, probe: Probe) -> bool:
        if probe.is_folder:
            return any(map(_RANK_FILE.fullmatch, probe.listing.files))
        document = probe.document_or_none()  # As any other torch file, its placeholders would pass for weights.
        tree = document.tree if document else None
        return isinstance(tree, dict) and {"module", "dp_world_size", "mp_world_size"} <= tree.keys()

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.adapters.frameworks.deepspeed.zero_state import read_zero

        draft = Draft(probe, self.name, expects_placeholders=True)
        files = [probe / name for name in probe.listing.files if _RANK_FILE.fullmatch(name)] or [probe]
        draft.files += [file.path for file in files]
        try:
            read_zero(draft, files)
        except CheckpointError as error:
            if error.cause != "missing_shard":
                raise
            draft.problems.append(Problem(error))
        # Below stage 3, this file has all the weights as stored, whatever became of the ranks' shares.
        stored = tuple(file.path for file in files if file.name == _WHOLE_MODEL)
        draft.problems = [replace(problem, spare=stored) for problem in draft.problems]
        lacks_files = any(problem.error.cause == "missing_shard" for problem in draft.problems)
        lacks_shares = bool(draft.state.get("param_shapes")) and not draft.state.get("optimizer")
        if probe.is_folder and (lacks_files or lacks_shares) and _is_past_latest(probe):
            draft.unfinished = (
                f"some ranks' files are missing, and {LATEST}, which is written last, names an older save"
            )
        return with_host_facts(draft.finish())

    def saves(self, folder: Probe) -> Iterable[Save]:
        tags = [match for name in folder.listing.folders if (match := _TAG.fullmatch(name))]
        if tags and not has_sharded_subfolders(folder) and any(is_tag(folder / match[0]) for match in tags):
            for match in tags:
                unfinished = "it is empty" if _is_empty(folder / match[0]) else None
                yield Save(folder.path / match[0], "global_stepN", step=int(match[1]), unfinished=unfinished)

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        history, tag = host_history(folder, checkpoints) or general_history(folder, checkpoints), latest_tag(folder)
        # load_checkpoint() goes to the tag that this file names, newest or not.
        return history if tag is None else replace(history, goals=(*history.goals, Goal(best=tag)))

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        if lookup(checkpoint.state, "optimizer", "rank_0") is not None and not checkpoint.problems:
            yield Finding("zero_partitions", "pass", "every rank's piece is present, and they add up to the parameters")

    def checks_within(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        for state in checkpoint.state.values():
            yield from self.checks(replace(checkpoint, state=state))


def is_tag(folder: Probe) -> bool:
    try:
        return any(map(_RANK_FILE.fullmatch, folder.listing.files))
    except CheckpointError:
        return False


def _is_empty(folder: Probe) -> bool:
    try:
        return not folder.listing.files and not folder.listing.folders
    except CheckpointError:  # Unknown. Reading the folder will say why.
        return False


def latest_tag(folder: Probe) -> str | None:
    with suppress(CheckpointError):
        return read_text(folder.path / LATEST).strip() or None
    return None


def _is_past_latest(folder: Probe) -> bool:
    own, latest = _TAG.fullmatch(folder.name), _TAG.fullmatch(latest_tag(folder.parent) or "")
    return own is not None and latest is not None and int(own[1]) > int(latest[1])


ADAPTER = DeepSpeed()
