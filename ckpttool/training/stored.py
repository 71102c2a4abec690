"""Finding the saved state of each of the loop's objects in a checkpoint, ours or another framework's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.adapters.common.role_hints import hint_of, is_optimizer, is_scheduler
from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.compute.ema_names import with_inner_averages
from ckpttool.compute.selection import Selection, select_tensors
from ckpttool.containers.tree_json import tensor_leaves
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Role
from ckpttool.model.tree import OrderedState, children, lookup
from ckpttool.training import parts
from ckpttool.training.plain_parts import PlainValue

_MAX_DEPTH = 3
_ABSENT = object()


def own_state(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """The state file's tree, if a Checkpointer wrote it."""
    return lookup(checkpoint.state, "training_state") if checkpoint.format == layout.FORMAT else None


def has_floats(tree: Any) -> bool:
    return any(tensor.dtype.category == "float" for _, tensor in tensor_leaves(tree))


def stored_parts(checkpoint: Checkpoint, wanted: parts.Parts, rank: int) -> tuple[dict[str, Any], RefusedError | None]:
    """The tree of each wanted part that it has, and an error on those that it lacks. No values are read."""
    own = own_state(checkpoint)
    trees = {
        name: _own_part(checkpoint, own, name, rank) if own else _foreign_part(checkpoint, name, wanted)
        for name in wanted
    }
    found = {name: tree for name, tree in trees.items() if tree is not _ABSENT}
    if len(found) == len(trees):
        return found, None
    checkpoint.require_whole()
    missing, held = [name for name in trees if name not in found], list(own["parts"] if own else checkpoint.parts)
    detail = f"it has no state for {', '.join(missing)}" + (f"; it holds {', '.join(held)}" if held else "")
    detail += ". Its optimizer state was taken out to save room" if checkpoint.stripped else ""
    remedy = f"Restore the rest with only={list(found)}" if found else "Give the parts the names they were saved under"
    return found, RefusedError(checkpoint.path, "missing_part", detail, remedy)


def _own_part(checkpoint: Checkpoint, own: Mapping[str, Any], name: str, rank: int) -> Any:
    rest = own["rank_parts"].get(rank, {}).get(name, own["parts"].get(name, _ABSENT))
    buffers = _without_prefix(own.get("rank_buffers", {}).get(rank, {}), f"{name}/")
    if name in own["models"]:
        checkpoint.require_whole(["model"])
        weights = _without_prefix(checkpoint.state["model"], f"{name}." if len(own["models"]) > 1 else "")
    else:
        weights = {}
        if "shards" in own:
            checkpoint.require_whole(["ema", "optimizer", "other"])
        if not buffers or rest is _ABSENT:
            return rest
    tree = OrderedState({**weights, **rest})
    tree.update({key: each for key, each in buffers.items() if key in tree})
    tree.attributes = getattr(rest, "attributes", {})
    return tree


def _without_prefix(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): each for key, each in tensors.items() if key.startswith(prefix)}


def _foreign_part(checkpoint: Checkpoint, name: str, wanted: parts.Parts) -> Any:
    part = wanted[name]
    if parts.is_network(name, part):
        return _foreign_weights(checkpoint, name, wanted)
    checkpoint.require_whole()
    nodes = _dicts_near_the_top(checkpoint.state)
    if isinstance(part, PlainValue):
        return _foreign_value(checkpoint.state, name)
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


def _dicts_near_the_top(state: Any) -> list[dict[Any, Any]]:
    levels = [[state]]
    for _ in range(_MAX_DEPTH):
        levels.append(list({id(child): child for node in levels[-1] for _, child in children(node)}.values()))
    return [node for level in levels for node in level if isinstance(node, dict)]


def _foreign_value(state: Any, name: str) -> Any:
    """At the top, or at the top of just one of the files. Deeper down, `step` or `epoch` may count anything."""
    if isinstance(state, dict) and name in state:
        return state[name]
    found = [node[name] for _, node in children(state) if isinstance(node, dict) and name in node]
    return found[0] if len(found) == 1 else _ABSENT


def _foreign_weights(checkpoint: Checkpoint, name: str, wanted: parts.Parts) -> Any:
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
