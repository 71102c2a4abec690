"""Making one checkpoint of a folder's own files and the checkpoints in its subfolders."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckpttool.adapters.common.placeholders import PLACEHOLDERS
from ckpttool.adapters.common.role_hints import role_named
from ckpttool.model.checkpoint import Checkpoint, Problem
from ckpttool.model.errors import DamagedError
from ckpttool.model.notes import Note
from ckpttool.model.tensor import ROLES, Role, Tensor

_EMA_WORD = re.compile(r"(?i)[-_]ema$|^ema[-_]")


@dataclass(frozen=True)
class Part:
    name: str
    checkpoint: Checkpoint
    is_sharded: bool = False
    has_trainer_state: bool = False  # Its keys are a trainer's, whose rules look for them at the top.

    def has(self, role: Role) -> bool:
        return any(tensor.role == role for tensor in self.checkpoint.tensors)


def combine(outer: Checkpoint, parts: Sequence[Part], failures: Sequence[Problem]) -> Checkpoint:
    """`failures` are those of the subfolders that could not be read at all."""
    parts = [_with_role_of_its_name(part) for part in parts]
    models = [part for part in parts if part.has("model")]
    has_own = _has_own_weights(outer, models, failures)
    every = (outer, *(part.checkpoint for part in parts))
    inner = next((part.checkpoint for part in (*models, *parts)), outer)
    problems = [*failures, *(problem for part in parts for problem in part.checkpoint.problems)]
    notes = [*outer.notes, *_notes(outer, parts, problems, has_own)]
    return replace(
        _pooled(every),
        format=outer.format or inner.format or "sharded",
        tensors=tuple(sorted(_tensors(outer, parts, has_own), key=lambda tensor: ROLES.index(tensor.role))),
        config=outer.config or (inner.config if _speaks_for_the_whole(outer, models, has_own) else None),
        state=_state(outer, parts),
        parts=outer.parts if has_own or not models else _model_keys(models),
        notes=tuple(dict.fromkeys(notes)),
        problems=_problems(outer, parts, problems, has_own),
        unfinished=outer.unfinished or _first_unfinished(parts),
        loose=False,
    )


def _pooled(every: Sequence[Checkpoint]) -> Checkpoint:
    """The first, with the files, counters and scores of all."""
    step, epoch, named = _counters(every)
    return replace(
        every[0],
        files=tuple(dict.fromkeys(file for each in every for file in each.files)),
        step=step,
        epoch=epoch,
        named_counters=named,
        metrics={key: value for each in reversed(every) for key, value in each.metrics.items()},
        optimizers=tuple(info for each in every for info in each.optimizers),
        pickles=tuple(use for each in every for use in each.pickles),
        checksummed=tuple(blob for each in every for blob in each.checksummed),
    )


def _with_role_of_its_name(part: Part) -> Part:
    """A bare state dict in a folder called `ema` or `optim` is no model, but a configured one in `opt` is."""
    role, inner = role_named(part.name), part.checkpoint
    if role is None or (role != "ema" and inner.config and not part.is_sharded):
        return part
    tensors = tuple(replace(tensor, role=role) if tensor.role == "model" else tensor for tensor in inner.tensors)
    problems = tuple(replace(problem, roles=(role,)) for problem in inner.problems)
    return replace(part, checkpoint=replace(inner, tensors=tensors, problems=problems))


def _has_own_weights(outer: Checkpoint, models: Sequence[Part], failures: Sequence[Problem]) -> bool:
    """Saved under ZeRO-3 without gathering, the folder's own file holds empty placeholders."""
    own = outer.by_role("model")
    empty = {name for name, tensor in own.items() if tensor.shape == (0,)}
    is_filled_elsewhere = any(t.numel and t.name in empty for part in models for t in part.checkpoint.tensors)
    is_hollow = any(problem.error.cause == PLACEHOLDERS for problem in outer.problems)
    return bool(own) and not (is_hollow or is_filled_elsewhere or (empty and (failures or not models)))


def _speaks_for_the_whole(outer: Checkpoint, models: Sequence[Part], has_own: bool) -> bool:
    """Whether a subfolder's config is the checkpoint's."""
    if all(part.is_sharded for part in models):
        return not outer.format
    return len(models) == 1 and not has_own


def _model_keys(models: Sequence[Part]) -> tuple[str, ...]:
    return tuple(part.name for part in models) if len(models) > 1 else models[0].checkpoint.parts


def _first_unfinished(parts: Sequence[Part]) -> str | None:
    return next((f"{part.name}: {part.checkpoint.unfinished}" for part in parts if part.checkpoint.unfinished), None)


def _state(outer: Checkpoint, parts: Sequence[Part]) -> dict[object, object]:
    lifted: dict[object, object] = next((part.checkpoint.state for part in parts if part.has_trainer_state), {})
    return {**lifted, **outer.state, **{part.name: part.checkpoint.state for part in parts}}


def _notes(outer: Checkpoint, parts: Sequence[Part], problems: Sequence[Problem], has_own: bool) -> Iterator[str]:
    if not has_own:
        if outer.by_role("model"):
            yield Note("placeholders_unused", "the folder's own weights file holds empty placeholders, and is not used")
        yield from (note for part in parts for note in part.checkpoint.notes)
        return
    yield from (Note("part_not_read", f"not read: {p.error}") for p in problems if p.error.cause == "unsupported")
    for part in (part for part in parts if part.has("model")):
        which = "the sharded ones" if part.is_sharded else "the ones there"
        text = f"the model is the folder's own weights; give {outer.path / part.name} for {which}"
        yield Note("other_weights", text)


def _problems(outer: Checkpoint, parts: Sequence[Part], inner: Sequence[Problem], has_own: bool) -> tuple[Problem, ...]:
    own = [problem for problem in outer.problems if problem.error.cause != PLACEHOLDERS]
    if has_own:  # Such a folder is a whole model even where its training state is in a layout that is refused.
        inner = [_beside_the_model(problem) for problem in inner if problem.error.cause != "unsupported"]
    elif not inner and not any(part.has("model") for part in parts):
        detail = f"it holds {', '.join(part.name for part in parts)}, and no model weights"
        inner = [Problem(DamagedError(outer.path, "missing_file", detail, "Copy the whole folder again"), ("model",))]
    return (*own, *inner)


def _beside_the_model(problem: Problem) -> Problem:
    return replace(problem, roles=tuple(role for role in problem.roles if role != "model") or ("other",))


def _tensors(outer: Checkpoint, parts: Sequence[Part], has_own: bool) -> Iterator[Tensor]:
    yield from (tensor for tensor in outer.tensors if has_own or tensor.role != "model")
    models = [part.name for part in parts if part.has("model")]
    averages = sum(part.has("ema") for part in parts) + bool(outer.by_role("ema"))
    for part in parts:
        averaged = _EMA_WORD.sub("", part.name)  # `unet_ema` is the average of `unet`.
        key = averaged if averaged in models and len(models) > 1 else part.name
        prefixes = {"model": f"{part.name}." * (len(models) > 1), "ema": f"{key}." * (max(len(models), averages) > 1)}
        for tensor in part.checkpoint.tensors:
            is_spare = has_own and tensor.role == "model"
            if not (is_spare and part.is_sharded):  # Those are the folder's own weights again.
                role = "other" if is_spare else tensor.role
                name = prefixes.get(role, f"{part.name}/") + tensor.name
                yield tensor.placed(role, name, (part.name, *tensor.where))


def _counters(checkpoints: Sequence[Checkpoint]) -> tuple[int | float | None, int | float | None, frozenset[str]]:
    """The step and epoch: the first that is recorded, else the first in a name. Then which are from a name."""
    found = {}
    for name in ("step", "epoch"):
        known = [(getattr(c, name), name in c.named_counters) for c in checkpoints if getattr(c, name) is not None]
        found[name] = min(known, key=lambda entry: entry[1], default=(None, False))
    return found["step"][0], found["epoch"][0], frozenset(name for name, (_, is_named) in found.items() if is_named)
