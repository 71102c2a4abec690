"""Reading the files that DeepSpeed's ranks write into one checkpoint."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.deepspeed.zero_weights import merge_weights, mismatch, placeholders, stored_weights
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import parsing
from ckpttool.model.errors import DamagedError, UnreadableError, corrupt
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.model.plain_values import number_in, to_plain
from ckpttool.model.tree import OrderedState, children, lookup

_RANK = re.compile(r"zero_pp_rank_(\d{1,9})_?mp_rank")
_LATER_MODEL_RANK = re.compile(r"mp_rank_0*[1-9]")
_MODEL_STATES, _OPTIM_STATES = "model_states.pt", "optim_states.pt"
# The engine's own counters and tables, which are not what the script recorded of its progress.
_ENGINE_KEYS = frozenset({
    "module", "optimizer", "param_shapes", "frozen_param_shapes", "shared_params", "data_sampler", "skipped_steps",
    "global_steps", "global_samples", "ds_config", "universal_checkpoint_info",
})  # fmt: skip


def read_zero(draft: Draft, files: list[Probe]) -> None:
    """`files` are those of one tag's folder, or one model-states file that was given by itself."""
    files = sorted(files, key=_rank_of)
    models = [file for file in files if not file.name.endswith(_OPTIM_STATES)]
    optimizers = [file for file in files if file.name.endswith(_OPTIM_STATES)]
    if draft.probe.is_folder:
        _refuse_by_names(draft.probe)
    if not models or (draft.probe.is_folder and _rank_of(models[0])):
        raise _missing(draft.probe.path, "it has no model_states file of rank 0")
    first = _read(draft, models[0])
    if not isinstance(first, dict) or "module" not in first:
        raise corrupt(models[0].path, "it is not DeepSpeed's model states")
    _refuse_by_state(draft.probe.path, first)
    draft.state = {key: value for key, value in first.items() if key != "frozen_param_fragments"}
    draft.state["module"] = OrderedState()
    with draft.part("model", "optimizer"), parsing(draft.probe.path, "the ZeRO state"):
        (_read_merged if optimizers else _read_stored)(draft, first, models, optimizers)
    draft.place({("module",): ""})
    if optimizers:  # Each rank has its share of the same one.
        draft.optimizers = [replace(each, name="optimizer") for each in draft.optimizers[:1]]
    draft.step = number_in(first.get("global_steps"))
    draft.learn({key: value for key, value in draft.state.items() if key not in _ENGINE_KEYS})
    if draft.config is None and isinstance(config := to_plain(first.get("ds_config")), dict):
        draft.config = config


def _rank_of(file: Probe) -> int:
    return int(match[1]) if (match := _RANK.search(file.name)) else 0


def _read(draft: Draft, file: Probe) -> Any:
    """The tree is not kept with the draft or the probe: there can be thousands of ranks."""
    document = draft.read(file if file is draft.probe else Probe(file.path, file.max_memory))
    draft.documents[-1] = replace(document, tree=None)
    return document.tree


def _read_stored(draft: Draft, first: Any, models: list[Probe], _optimizers: list[Probe]) -> None:
    stage = number_in(lookup(first, "ds_config", "zero_optimization", "stage"))
    if empty := placeholders(draft.probe.path, first, stage == 3 or _RANK.search(models[0].name) is not None):
        detail = f"under ZeRO-3 the weights are in the optim_states files: {empty[0]} here is an empty placeholder"
        if draft.probe.is_folder:
            raise DamagedError(draft.probe.path, "missing_shard", detail, "Restore the optim_states file of every rank")
        raise UnreadableError(draft.probe.path, "no_data", detail, f"Give the folder, {draft.probe.parent.path}")
    draft.state["module"] = first["module"]
    if first.get("param_shapes"):
        why = "there are no optim_states files" if draft.probe.is_folder else "give the folder to get those"
        text = f"these are the stored weights, not the float32 ones that ZeRO trains: {why}"
        draft.notes.append(Note("stored_weights", text))


def _read_merged(draft: Draft, first: Any, models: list[Probe], optimizers: list[Probe]) -> None:
    folder = draft.probe.path
    saved = [_read(draft, file) for file in optimizers]
    shares = [lookup(tree, "optimizer_state_dict") for tree in saved]
    counts = {max(c) if isinstance(c := lookup(share, "partition_count"), list) else c for share in shares}
    if len(counts) > 1:
        raise mismatch(folder, "the optim_states files were saved by different numbers of ranks")
    ranks = int(counts.pop())
    _require_ranks(folder, optimizers, ranks, _OPTIM_STATES)
    if len(steps := {step for step in map(_steps_taken, shares) if step is not None}) > 1:
        detail = f"the optim_states files are from different steps, {min(steps):.0f} and {max(steps):.0f}"
        raise mismatch(folder, detail)
    draft.state["optimizer"] = {f"rank_{rank}": share for rank, share in enumerate(shares)}
    is_sliced = lookup(shares[0], "fp32_flat_groups") is not None
    _require_ranks(folder, models, ranks if is_sliced else 1, _MODEL_STATES)
    states = [first if first.get("param_shapes") else {**first, "param_shapes": lookup(saved[0], "param_shapes")}]
    for file in models[1:]:
        tree = _read(draft, file)
        if lookup(tree, "global_steps") != first.get("global_steps"):
            raise mismatch(file.path, f"it is from step {lookup(tree, 'global_steps')}, and rank 0's is not")
        states.append({"frozen_param_fragments": lookup(tree, "frozen_param_fragments")})
    weights = merge_weights(folder, states, shares)
    draft.state["module"] = OrderedState(weights)
    text = f"the trained weights are merged in float32 from {plural(ranks, 'rank')}"
    draft.notes.append(Note("merged_from_ranks", text))
    _keep_the_rest(draft, first, set(placeholders(folder, states[0], is_sliced)))


def _steps_taken(share: Any) -> int | float | None:
    """The inner optimizer's count, which the ranks keep in step. Nothing else in their files tells two saves apart."""
    inner = lookup(share, "base_optimizer_state") or lookup(share, "optimizer_state_dict")
    counts = (
        lookup(inner, "state", 0, "step"),
        lookup(dict(children(lookup(inner, "param_groups"))), 0, "step"),
        lookup(share, "base_optimizer_state_step"),
    )
    return next((step for step in map(number_in, counts) if step is not None), None)


def _keep_the_rest(draft: Draft, first: Any, empty: set[str]) -> None:
    """What `zero_to_fp32` leaves out: stage 1's frozen parameters, and those that no optimizer was given."""
    rest = {name: value for name, value in children(first["module"]) if name not in draft.state["module"]}
    if lost := [name for name in rest if name in empty]:
        text = f"no values were saved for {some(lost, 1)}, so the model lacks them"
        draft.notes.append(Note("weights_not_saved", text))
    if kept := {name: value for name, value in rest.items() if name not in empty}:
        draft.state["unmerged"] = {"module": kept}
    if names := [name for name in stored_weights(first) if name in kept]:
        draft.notes.append(
            Note(
                "untrained_left_out",
                f"as with zero_to_fp32, the model lacks the untrained {some(names, 1)} (role other); "
                "give the model_states file's own path to get all the weights as stored",
            )
        )


def _require_ranks(folder: Path, files: list[Probe], ranks: int, kind: str) -> None:
    present = {_rank_of(file) for file in files}
    if (absent := next((rank for rank in range(ranks) if rank not in present), None)) is not None:
        raise _missing(folder, f"it was saved by {ranks:,} ranks, and the {kind} of rank {absent} is missing")
    if len(files) != ranks:
        raise mismatch(folder, f"it has {len(files):,} {kind} files, and should have {ranks:,}")


def _missing(folder: Path, detail: str) -> DamagedError:
    remedy = "Wait if it is still being saved; otherwise gather the files of every node in this folder"
    return DamagedError(folder, "missing_shard", detail, remedy)


def _refusal(path: Path, layout: str) -> UnreadableError:
    detail = f"this DeepSpeed checkpoint uses {layout}, whose pieces cannot be put together here"
    return UnreadableError(path, "unsupported", detail, "Export one whole model with the code that trained it")


def _refuse_by_names(folder: Probe) -> None:
    names = [name for name in folder.listing.files if name.endswith((_MODEL_STATES, _OPTIM_STATES))]
    if any("expert_" in name or name.startswith("expp_") for name in names):
        raise _refusal(folder.path, "expert parallelism (MoE)")
    if any(name.startswith("layer_") for name in names):
        raise _refusal(folder.path, "pipeline parallelism")
    if any(map(_LATER_MODEL_RANK.search, names)):
        raise _refusal(folder.path, "tensor parallelism")
    if "offloaded_tensors" in folder.listing.folders:
        raise _refusal(folder.path, "NVMe offload")
    is_sliced = any(_RANK.search(name) for name in names)  # At the other stages, the stored weights are whole.
    if "zero" in folder.listing.folders and is_sliced and not any(name.endswith(_OPTIM_STATES) for name in names):
        raise _refusal(folder.path, "the universal layout")


def _refuse_by_state(path: Path, state: dict[Any, Any]) -> None:
    degrees = state.get("checkpoint_parallel_dimensions")
    if state["module"] is None or lookup(degrees, "pp_degree") not in (None, 1):
        raise _refusal(path, "pipeline parallelism")
    # Sequence parallelism raises mp_world_size and splits no weight, which only the newer record tells.
    if (lookup(degrees, "tp_degree") or state.get("mp_world_size")) not in (None, 1):
        raise _refusal(path, "tensor parallelism")
    if state.get("num_experts") or state.get("ds_autoep_layers") or state.get("autoep_layers"):
        raise _refusal(path, "expert parallelism (MoE)")
