"""Finding the saved state of each of the loop's objects in a checkpoint, ours or another framework's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapters.common.role_hints import hint_of, is_optimizer, is_scheduler
from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.compute.ema_names import with_inner_averages
from ckpttool.compute.selection import Selection, select_tensors
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Role
from ckpttool.model.tree import OrderedState, children, lookup
from ckpttool.training import parts

_MAX_DEPTH = 3
_ABSENT = object()


def own_state(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """The state file's tree, if a Checkpointer wrote it."""
    return lookup(checkpoint.state, "training_state") if checkpoint.format == layout.FORMAT else None


def stored_parts(checkpoint: Checkpoint, wanted: parts.State, rank: int) -> dict[str, Any]:
    """The tree of each wanted part. No values are read."""
    own = own_state(checkpoint)
    trees = {
        name: _own_part(checkpoint, own, name, rank) if own else _foreign_part(checkpoint, name, wanted)
        for name in wanted
    }
    if missing := [name for name, tree in trees.items() if tree is _ABSENT]:
        checkpoint.require_whole()
        found = [name for name in trees if name not in missing]
        held = list(own["parts"] if own else checkpoint.parts)
        detail = f"it has no state for {', '.join(missing)}" + (f"; it holds {', '.join(held)}" if held else "")
        remedy = f"Restore the rest with only={found}" if found else "Give the parts the names they were saved under"
        raise RefusedError(checkpoint.path, "missing_part", detail, remedy)
    return trees


def _own_part(checkpoint: Checkpoint, own: Mapping[str, Any], name: str, rank: int) -> Any:
    rest = own["rank_parts"].get(rank, {}).get(name, own["parts"].get(name, _ABSENT))
    if name not in own["models"]:
        return rest
    checkpoint.require_whole(["model"])
    prefix = f"{name}." if len(own["models"]) > 1 else ""
    weights = checkpoint.state["model"]
    tree = OrderedState({key.removeprefix(prefix): each for key, each in weights.items() if key.startswith(prefix)})
    tree.update(rest)
    tree.attributes = getattr(rest, "attributes", {})
    return tree


def _foreign_part(checkpoint: Checkpoint, name: str, wanted: parts.State) -> Any:
    part = wanted[name]
    if parts.is_network(name, part):
        return _foreign_weights(checkpoint, name, wanted)
    checkpoint.require_whole()
    levels = [[checkpoint.state]]
    for _ in range(_MAX_DEPTH):
        levels.append(list({id(child): child for node in levels[-1] for _, child in children(node)}.values()))
    nodes = [node for level in levels for node in level if isinstance(node, dict)]
    for node in nodes:
        for key in (name, f"{name}_state_dict", f"{name}_state"):
            if isinstance(node.get(key), dict):
                return node[key]
    # Under another name it is taken only where there is no choice on either side.
    for mark, is_kind in (("param_groups", is_optimizer), ("last_epoch", is_scheduler)):
        if [each for each in wanted.values() if hasattr(each, mark)] == [part]:
            found = list(filter(is_kind, nodes))
            return found[0] if len(found) == 1 else _ABSENT
    return _ABSENT


def _foreign_weights(checkpoint: Checkpoint, name: str, wanted: parts.State) -> Any:
    def is_ema(each: str) -> bool:
        return parts.is_average(each, wanted[each])

    rivals = [each for each in wanted if parts.is_network(each, wanted[each]) and is_ema(each) == is_ema(name)]
    rivals = [each for each in rivals if hint_of(each) != "aside" and wanted[each].state_dict()]
    if not wanted[name].state_dict():
        return {}
    checkpoint = with_inner_averages(checkpoint)
    is_named = name in checkpoint.parts
    role: Role = "ema" if is_ema(name) else "model"
    if not is_named and (rivals != [name] or not checkpoint.by_role(role)):
        return _ABSENT
    selected = select_tensors(checkpoint, Selection(part=name) if is_named else Selection(include=(role,)))
    checkpoint.require_whole(selected.roles)
    tree = OrderedState({tensor.name: tensor for tensor in selected.tensors})
    first = selected.tensors[0]
    holder = lookup(checkpoint.state, *first.where[:-1])
    if isinstance(holder, OrderedState) and first.where[-1:] == (first.name,) and "_metadata" in holder.attributes:
        tree.update({key: each for key, each in holder.items() if str(key).endswith("_extra_state")})
    return tree
