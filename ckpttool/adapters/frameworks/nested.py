"""Folders that keep one checkpoint's sharded state a level down, as Trainer, accelerate and Lightning make them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks import accelerate, trainer
from ckpttool.adapters.frameworks.dcp import adapter as dcp
from ckpttool.adapters.frameworks.deepspeed import adapter as deepspeed
from ckpttool.adapters.frameworks.hf.folder import ACCELERATE_MARK, PLACEHOLDERS, read_pretrained, role_named
from ckpttool.adapters.hosts import host_history, with_lightning_facts
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint, Finding, Problem
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.history import History
from ckpttool.model.tensor import ROLES, Tensor

_TRAINER_FILES = frozenset({trainer.STATE_FILE, "training_args.bin"})
# All of the name must say that it is one save: `resnet_ep90` may be a run that has only one so far.
_SAVE_NAME = re.compile(r"((checkpoint|ckpt|global_step|step|epoch|iter|iteration)s?[-_=]?\d+[-_]?)+|.*\.ckpt")
_ACCELERATE_PART = re.compile(r"pytorch_model(_fsdp)?(_\d+)?|optimizer_\d+")
_TAG = re.compile(r"global_step\d+")
_DEEPSPEED_FILES = (deepspeed.LATEST, "zero_to_fp32.py", "zero_to_torch.py")
_MAX_PARTS = 16


class Nested(Adapter):
    name = "nested"
    priority = 3  # Before the trainers' own adapters, which would not look inside.
    own_files = (*trainer.ADAPTER.own_files, *accelerate.ADAPTER.own_files)

    def claims(self, probe: Probe) -> bool:
        return is_wrapper(probe)

    def read(self, probe: Probe) -> Checkpoint:
        outer, parts, failures = _read_outer(probe), {}, []
        for name, adapter in _parts(probe).items():
            try:
                parts[name] = _with_role_of(name, adapter.read(probe / name))
            except CheckpointError as error:
                failures.append(Problem(error, (role,) if (role := role_named(name)) else ROLES))
        whole = _combine(outer, parts, failures)
        files = (probe.path / name for name in _DEEPSPEED_FILES if name in probe.files)
        return with_lightning_facts(replace(whole, files=(*whole.files, *files)))

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        return host_history(folder, checkpoints)

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        if any(file.suffix == ".distcp" for file in checkpoint.files):
            yield from dcp.ADAPTER.checks(checkpoint)
        for state in checkpoint.state.values():
            yield from deepspeed.ADAPTER.checks(replace(checkpoint, state=state))


def is_wrapper(folder: Probe) -> bool:
    return folder.is_folder and bool(_parts(folder))


def _parts(folder: Probe) -> dict[str, Adapter]:
    """The subfolders that hold this folder's own state, and their adapters."""
    names = [name for name in folder.listing.folders if _ACCELERATE_PART.fullmatch(name)]
    if ACCELERATE_MARK not in folder.files and "pytorch_model_fsdp_0" not in names:
        if _TRAINER_FILES & folder.files:  # Each save_model() into one folder adds a tag.
            tags = [name for name in folder.listing.folders if _TAG.fullmatch(name)]
            names += [name for name in tags if len(tags) == 1 or name == deepspeed.latest_tag(folder)]
        else:
            names = list(folder.listing.folders) if _SAVE_NAME.fullmatch(folder.name) else []
    found = {name: adapter for name in names[: _MAX_PARTS + 1] if (adapter := _adapter_for(folder / name))}
    # Several tags, or several numbered folders, are the saves of a run.
    saves = [n for n in found if found[n] is deepspeed.ADAPTER or any(map(str.isdigit, n))]
    is_run = sum(not _ACCELERATE_PART.fullmatch(name) for name in saves) > 1 or len(names) > _MAX_PARTS
    return {} if is_run else found


def _adapter_for(folder: Probe) -> Adapter | None:
    try:
        return next((each for each in (dcp.ADAPTER, deepspeed.ADAPTER) if each.claims(folder)), None)
    except CheckpointError:
        return None


def _read_outer(folder: Probe) -> Checkpoint:
    if _TRAINER_FILES & folder.files:
        return trainer.ADAPTER.read(folder)
    if ACCELERATE_MARK in folder.files:
        return accelerate.ADAPTER.read(folder)
    draft = Draft(folder, "")
    read_pretrained(draft)
    return draft.finish()


def _with_role_of(name: str, part: Checkpoint) -> Checkpoint:
    """A bare state dict in a folder called `ema` or `optim` is no model."""
    role = role_named(name)
    if role is None or part.format != dcp.ADAPTER.name:
        return part
    tensors = tuple(replace(tensor, role=role) if tensor.role == "model" else tensor for tensor in part.tensors)
    problems = tuple(replace(problem, roles=(role,)) for problem in part.problems)
    return replace(part, tensors=tensors, problems=problems)


def _combine(outer: Checkpoint, parts: Mapping[str, Checkpoint], failures: list[Problem]) -> Checkpoint:
    own, notes = outer.by_role("model"), list(outer.notes)
    # Saved under ZeRO-3 without gathering, the folder's own file holds empty placeholders.
    only_dcp = not failures and all(part.format == dcp.ADAPTER.name for part in parts.values())
    has_own = bool(own) and (only_dcp or not any(tensor.shape == (0,) for tensor in own.values()))
    models = [name for name, part in parts.items() if part.by_role("model")]
    tensors = [tensor for tensor in outer.tensors if has_own or tensor.role != "model"]
    problems = [*failures, *(problem for part in parts.values() for problem in part.problems)]
    if has_own:  # Such a folder is a whole model even where its training state is in a layout that is refused.
        notes += [f"not read: {p.error}" for p in problems if p.error.cause == "unsupported"]
        problems = [p for p in problems if p.error.cause != "unsupported"]
        problems = [replace(p, roles=tuple(r for r in p.roles if r != "model") or ("other",)) for p in problems]
        notes += [f"the model is the folder's own weights; give {outer.path / n} for the sharded ones" for n in models]
    elif own:
        notes.append("the folder's own weights file holds empty placeholders, and is not used")
    if not has_own and not models and not problems:
        detail = f"it holds {', '.join(parts)}, and no model weights"
        problems.append(Problem(DamagedError(outer.path, "missing_file", detail, "Copy all of it again"), ("model",)))
    for name, part in parts.items():
        notes += () if has_own else part.notes
        moved = (_moved(tensor, name, len(models) > 1) for tensor in part.tensors)
        tensors += [tensor for tensor in moved if not (has_own and tensor.role == "model")]
    every = (outer, *parts.values())
    inner = next(iter(parts.values()), outer)
    step, step_named = _counter(every, "step")
    epoch, epoch_named = _counter(every, "epoch")
    # Lightning's own keys stay at the top, where its rules look for them.
    lightning = inner.state if "pytorch-lightning_version" in inner.state else {}
    return replace(
        outer,
        format=outer.format or inner.format or "sharded",
        files=tuple(file for each in every for file in each.files),
        tensors=tuple(sorted(tensors, key=lambda tensor: ROLES.index(tensor.role))),
        step=step,
        epoch=epoch,
        named_counters=frozenset(name for name, named in (("step", step_named), ("epoch", epoch_named)) if named),
        metrics={key: value for each in reversed(every) for key, value in each.metrics.items()},
        config=outer.config or (None if outer.format else inner.config),
        state={**lightning, **outer.state, **{name: part.state for name, part in parts.items()}},
        parts=outer.parts if has_own or not models else tuple(models) if models[1:] else parts[models[0]].parts,
        optimizers=tuple(info for each in every for info in each.optimizers),
        pickles=tuple(use for each in every for use in each.pickles),
        checksummed=tuple(blob for each in every for blob in each.checksummed),
        notes=tuple(dict.fromkeys(notes)),
        problems=(*(each for each in outer.problems if each.error.cause != PLACEHOLDERS), *problems),
        unfinished=outer.unfinished or next((f"{n}: {p.unfinished}" for n, p in parts.items() if p.unfinished), None),
        loose=False,
    )


def _moved(tensor: Tensor, folder: str, among_models: bool) -> Tensor:
    if tensor.role in ("model", "ema"):
        name = f"{folder}.{tensor.name}" if among_models else tensor.name
    else:
        name = f"{folder}/{tensor.name}"
    return tensor.placed(tensor.role, name, (folder, *tensor.where))


def _counter(checkpoints: Sequence[Checkpoint], name: str) -> tuple[int | float | None, bool]:
    """The first value that is recorded, else the first in a name, and which of the two it is."""
    known = [(getattr(c, name), name in c.named_counters) for c in checkpoints if getattr(c, name) is not None]
    return min(known, key=lambda entry: entry[1], default=(None, False))


ADAPTER = Nested()
