"""Choosing which of a checkpoint's tensors an operation works on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, cast

from ckpttool.compute.ema_names import averaged_model
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.folding import unfolds_to
from ckpttool.model.ranks import InPieces
from ckpttool.model.tensor import ROLES, Role, Tensor
from ckpttool.model.tree import key_text


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which tensors to use. Globs match names after `ema` and `part` are applied, and before any renaming."""

    include: Sequence[Role] | Literal["all"] | None = None  # None is the operation's default.
    ema: bool = False  # The EMA weights in place of the model's.
    part: str | None = None  # One model of several, with its prefix removed.
    select: Sequence[str] = ()
    exclude: Sequence[str] = ()
    join_ranks: bool = False  # The whole model, where its ranks saved it in pieces that only their names place.

    def __post_init__(self) -> None:
        for name in ("include", "select", "exclude"):  # A lone string would otherwise be taken letter by letter.
            value = getattr(self, name)
            if isinstance(value, str) and (name, value) != ("include", "all"):
                object.__setattr__(self, name, (value,))
        for role in () if self.include in (None, "all") else self.include or ():
            if role not in ROLES:
                raise usage(f"--include does not take {role}", f"Choose from {', '.join(ROLES)}, or all")

    def roles(self, default: Sequence[Role]) -> tuple[Role, ...]:
        return ROLES if self.include == "all" else tuple(default if self.include is None else self.include)

    def view_of(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint that the tensors are chosen from: with its ranks joined, if that is asked for."""
        return checkpoint.joined() if self.join_ranks and isinstance(checkpoint, InPieces) else checkpoint


DEFAULT_SELECTION = Selection()
_EMA: tuple[Role] = ("ema",)
_MODULE_KEYS = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True)
class Selected:
    tensors: tuple[Tensor, ...]
    omitted: tuple[tuple[Tensor, str], ...]  # Each with the flag that left it out: include, ema, part, select, exclude.
    roles: tuple[Role, ...]  # The roles, as stored, that the tensors were taken from.
    unmatched: tuple[str, ...]  # The --select globs that match nothing.

    def require_matches(self, checkpoint: Checkpoint) -> None:
        if self.unmatched:
            detail = f"--select {self.unmatched[0]} matches no tensor"
            raise RefusedError(checkpoint.path, "no_match", detail, "See the names with `ckpttool inspect --all`")


def matches(name: str, glob: str) -> bool:
    """A name is also its own glob, whatever brackets it holds. So is a folded name, as `layers.{0..3}.bias`."""
    return name == glob or fnmatchcase(name, glob) or ("{" in glob and unfolds_to(glob, name))


def select_tensors(checkpoint: Checkpoint, selection: Selection, default: Sequence[Role] = ("model",)) -> Selected:
    """Apply a selection. It does not look at `checkpoint.problems`: pass `Selected.roles` to `require_whole`."""
    checkpoint, roles = selection.view_of(checkpoint), selection.roles(default)
    if selection.ema:
        offered, omitted, roles = _with_ema_as_the_model(checkpoint, selection, roles)
    else:
        offered, omitted = list(checkpoint.tensors), []
    if not (selection.ema or selection.select or selection.exclude) and selection.part is None:
        left_out = tuple((tensor, "include") for tensor in offered if tensor.role not in roles)
        return Selected(tuple([t for t in offered if t.role in roles] if left_out else offered), left_out, roles, ())
    prefix = _part_prefix(checkpoint, selection, offered)
    kept, unmatched = [], dict.fromkeys(selection.select)
    for tensor in offered:
        is_weight = tensor.role in ("model", "ema")
        name = tensor.name.removeprefix(prefix) if is_weight else tensor.name
        hits = [glob for glob in selection.select if matches(name, glob)]
        if tensor.role not in roles and not (selection.ema and is_weight):
            omitted.append((tensor, "include"))
        elif is_weight and not tensor.name.startswith(prefix):
            omitted.append((tensor, "part"))
        elif selection.select and not hits:
            omitted.append((tensor, "select"))
        else:
            for glob in hits:
                unmatched.pop(glob, None)
            if any(matches(name, glob) for glob in selection.exclude):
                omitted.append((tensor, "exclude"))
            else:
                kept.append(_as_chosen(tensor, name, selection))
    return Selected(tuple(kept), tuple(omitted), roles, tuple(unmatched))


def _as_chosen(tensor: Tensor, name: str, selection: Selection) -> Tensor:
    role: Role = "model" if selection.ema and tensor.role == "ema" else tensor.role
    return tensor if (role, name) == (tensor.role, tensor.name) else tensor.placed(role, name, tensor.where)


def _with_ema_as_the_model(
    checkpoint: Checkpoint, selection: Selection, roles: Sequence[Role]
) -> tuple[list[Tensor], list[tuple[Tensor, str]], tuple[Role, ...]]:
    """The tensors to choose from, those that the average displaces, and the roles that are read."""
    if not any(tensor.role == "ema" for tensor in checkpoint.tensors):
        checkpoint.require_whole(_EMA)
        raise RefusedError(checkpoint.path, "no_ema", "it has no separate EMA weights", "Leave out --ema")
    weights = averaged_model(checkpoint, _prefix_of(selection))
    used = {(tensor.role, tensor.where) for tensor in weights}
    omitted = [(t, "ema") for t in checkpoint.tensors if t.role in ("model", "ema") and (t.role, t.where) not in used]
    rest = [tensor for tensor in checkpoint.tensors if tensor.role not in ("model", "ema")]
    read = ("ema", *(tensor.role for tensor in weights), *(role for role in roles if role != "model"))
    return [*weights, *rest], omitted, cast(tuple[Role, ...], tuple(dict.fromkeys(read)))


def is_packed(tensor: Tensor) -> bool:
    """torch's quantized layers keep their weights inside a tuple or an object, where they have the role `other`."""
    return "_packed_params" in tensor.name or "_all_weight_values" in tensor.name


def with_packed_weights(checkpoint: Checkpoint) -> Checkpoint:
    """With packed weights counted as their model's, for whatever vouches for all the weights."""
    packed = {tensor for tensor in checkpoint.tensors if tensor.role == "other" and is_packed(tensor)}
    if not packed:
        return checkpoint
    holders: dict[tuple[Any, ...], tuple[Role, str]] = {}  # Each state dict or outermost module, with its prefix.
    for weight in (tensor for tensor in checkpoint.tensors if tensor.role in ("model", "ema")):
        depth = next((depth for depth, key in enumerate(weight.where) if key in _MODULE_KEYS), -1)
        holders[weight.where[:depth]] = weight.role, weight.name.removesuffix(_dotted(weight.where[depth:]))

    def as_weight(tensor: Tensor) -> Tensor:
        where = tensor.where
        depth = max((depth for depth in range(len(where)) if where[:depth] in holders), default=0)
        role, prefix = holders.get(where[:depth], ("model", ""))
        return tensor.placed(role, prefix + (_dotted(where[depth:]) or tensor.name), where)

    return replace(checkpoint, tensors=tuple(as_weight(t) if t in packed else t for t in checkpoint.tensors))


def _dotted(keys: Sequence[Any]) -> str:
    return ".".join(key_text(key) for key in keys if key not in _MODULE_KEYS)


def _prefix_of(selection: Selection) -> str:
    return "" if selection.part is None else f"{selection.part.removesuffix('.')}."


def _part_prefix(checkpoint: Checkpoint, selection: Selection, offered: Sequence[Tensor]) -> str:
    role: Role = "ema" if selection.ema else "model"
    prefix = _prefix_of(selection)
    names = [tensor.name for tensor in offered if tensor.role == role] if prefix else []
    if prefix and not any(name.startswith(prefix) for name in names):
        checkpoint.require_whole((role,))
        known = list(dict.fromkeys(name.partition(".")[0] for name in names if "." in name))
        known = [part for part in checkpoint.parts if any(name.startswith(f"{part}.") for name in names)] or known
        remedy = f"Choose from {', '.join(known[:12])}" if known else "Leave out --part"
        raise RefusedError(checkpoint.path, "no_such_part", f"it has no part called {selection.part}", remedy)
    return prefix
