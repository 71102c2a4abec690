"""The tree that a conversion writes: one flat state dict, or the source's own tree with the chosen parts in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ckpttool.adapters.common.role_hints import hint_of, is_module, is_optimizer, is_scheduler
from ckpttool.compute.renaming import Renaming
from ckpttool.compute.selection import Selection, matches
from ckpttool.containers.tree_json import Where
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.tensor import Role, Tensor
from ckpttool.model.tree import CONTAINERS, OrderedState, PickledObject, children, key_text, resolve
from ckpttool.ops.convert.layout import Holder, Layout, Slot
from ckpttool.writers.bundle import Omission

_GONE = object()
_HINTED: dict[Any, Role] = {"optimizer": "optimizer", "scheduler": "scheduler", "rng": "rng", "ema": "ema"}


@dataclass
class Shaper:
    """Shapes one tree. `tensors` are the final ones, each with the `where` that it has in the checkpoint."""

    checkpoint: Checkpoint
    tensors: list[Tensor]
    selection: Selection
    renaming: Renaming
    dropped: list[Omission] = field(default_factory=list)  # Values that were left out, other than tensors.

    def __post_init__(self) -> None:
        self._roles = self.selection.roles(("model",))
        self._part = "" if self.selection.part is None else f"{self.selection.part.removesuffix('.')}."
        self._above_any = _all_above(self.checkpoint.tensors)
        self._above_kept: set[Where] = set()
        self._placed: dict[Slot, tuple[Any, Tensor]] = {}
        self._added: dict[int, dict[Any, Tensor]] = {}
        self._holders: dict[int, Holder] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}

    # These have an entry for each tensor, and the commonest conversion needs none of them.
    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(self.checkpoint)

    @cached_property
    def _former(self) -> dict[Where, Tensor]:
        return {tensor.where: tensor for tensor in reversed(self.checkpoint.tensors)}

    @cached_property
    def _listed(self) -> set[Slot]:
        return set(self._layout.slots.values())

    @cached_property
    def _by_object(self) -> dict[int, Tensor | None]:
        """The final tensor for each of the tree's own, by id. None for one that is left out."""
        return {id(stored): None for stored in self._layout.stored.values()}

    def flat(self, *, with_companions: bool) -> OrderedState:
        """The model as `load_state_dict` takes it."""
        state, taken = OrderedState((tensor.name, tensor) for tensor in self.tensors), set()
        self._above_kept = _all_above(self.tensors)
        for holder in self._holders_of("ema" if self.selection.ema else "model") if with_companions else ():
            for key, name in self._companions(holder).items():
                state[name] = self._copy(holder.node[key], (*holder.where, key), "model")
                taken.add((*holder.where, key))
            if versions := self._module_versions(holder, ""):
                state.attributes.setdefault("_metadata", OrderedState()).update(versions)
        self.dropped.clear()
        self._note_rest(self.checkpoint.state, (), taken)
        return state

    def whole(self) -> Any:
        root = resolve(self.checkpoint.state)
        if isinstance(root, Tensor):
            return self.tensors[0] if len(self.tensors) == 1 else {tensor.name: tensor for tensor in self.tensors}
        holders: dict[Role, list[Holder]] = {role: self._holders_of(role) for role in ("model", "ema")}
        for holder in holders["model"] + holders["ema"]:
            if holder.role in self._roles and not (self.selection.ema and holder.role == "ema"):
                self._holders.setdefault(id(holder.node), holder)
                self._companions(holder)
        strays: dict[str, dict[str, Tensor]] = {}
        for tensor in list(self.tensors):
            if not self._place(tensor, holders.get(tensor.role, [])):
                strays.setdefault(tensor.role, {})[tensor.name] = tensor
        tree = self._copy(self.checkpoint.state, (), None)
        tree = {} if tree is _GONE or tree is None else tree
        if not strays:
            return tree
        return {**strays, **tree} if isinstance(tree, dict) and not strays.keys() & tree else {**strays, "state": tree}

    def _holders_of(self, role: Role) -> list[Holder]:
        """Those that the chosen part has weights in, the longest prefix first."""
        own = [holder for holder in self._layout.holders.values() if holder.role == role]
        own = [each for each in own if each.prefix.startswith(self._part) or self._part.startswith(each.prefix)]
        return sorted(own, key=lambda holder: -len(holder.prefix))

    def _new_prefix(self, holder: Holder) -> str:
        return holder.prefix[len(self._part) :]

    def _new_name(self, name: str) -> str | None:
        return self.renaming.apply(name[len(self._part) :]) if name.startswith(self._part) else None

    def _companions(self, holder: Holder) -> dict[str, str]:
        """The new names of a holder's chosen companions. The tensors inside them are kept, whatever their role."""
        found, select, exclude = {}, self.selection.select, self.selection.exclude
        for key in holder.companions():
            name, new = (holder.prefix + key)[len(self._part) :], self._new_name(holder.prefix + key)
            is_selected = not select or any(matches(name, glob) for glob in select)
            if new is not None and is_selected and not any(matches(name, glob) for glob in exclude):
                found[key] = new
        if found:
            places, depth = {(*holder.where, key) for key in found}, len(holder.where) + 1
            present = {tensor.where for tensor in self.tensors}
            for tensor in self.checkpoint.tensors:
                if tensor.where[:depth] in places and tensor.where not in present:
                    self.tensors.append(tensor)
                    self._place(tensor, [])
        return found

    def _module_versions(self, holder: Holder, within: str) -> OrderedState:
        """A state dict's `_metadata`, whose keys are the paths of modules, under the new names."""
        versions, old = OrderedState(), getattr(holder.node, "attributes", {}).get("_metadata")
        if not isinstance(old, dict):
            return versions
        moved = {}  # A rule that needs the last part of a name shows only in what became of the tensors.
        for tensor in self.tensors if self.renaming else ():
            if tensor.where[:-1] == holder.where and tensor.where in self._former:
                moved[self._former[tensor.where].name.rpartition(".")[0]] = tensor.name
        for module, version in old.items():
            path = f"{holder.prefix}{key_text(module)}".removesuffix(".")
            name = moved.get(path) or self._new_name(f"{path}.weight" if path else "weight")
            if name is not None:
                versions[name.removeprefix(within).rpartition(".")[0]] = version
        return versions

    def _place(self, tensor: Tensor, holders: Sequence[Holder]) -> bool:
        slot, former = self._layout.slots.get(tensor.where), self._former.get(tensor.where)
        is_unchanged = former is not None and (former.role, former.name) == (tensor.role, tensor.name)
        where, key = tensor.where, slot[1] if slot else None
        if not is_unchanged or slot is None:
            holder = next((each for each in holders if tensor.name.startswith(self._new_prefix(each))), None)
            if holder is not None:
                key = tensor.name.removeprefix(self._new_prefix(holder))
                where = (*holder.where, key)
            if (holder is None and slot is not None) or (holder and holder.of_module and key not in holder.node):
                detail = f"{tensor.name} cannot be put back into the training state under that name"
                remedy = "Convert the model by itself, without --include, or keep the first part of each name"
                raise RefusedError(self.checkpoint.path, "cannot_hold", detail, remedy)
            if holder is None:
                return False
            if slot is None or slot[0] != id(holder.node):
                self._added.setdefault(id(holder.node), {})[key] = tensor
                slot = None
        if slot is not None:
            self._placed.setdefault(slot, (key, tensor))
            stored = id(self._layout.stored[tensor.where])
            self._by_object[stored] = self._by_object[stored] or tensor
        self._above_kept.update(where[:depth] for depth in range(len(where)))
        return True

    def _role_of(self, node: Any, where: Where, inherited: Role | None) -> Role | None:
        """None for what only leads to the parts, and for a script's own values."""
        hinted = _HINTED.get(hint_of(where[-1])) if where else None
        if inherited is not None:
            return "scheduler" if (inherited, hinted) == ("optimizer", "scheduler") else inherited
        if is_optimizer(node):
            return "optimizer"
        if is_scheduler(node):
            return "scheduler"
        if is_module(node):
            return "ema" if hinted == "ema" else "model"
        return hinted if isinstance(node, CONTAINERS) and id(node) not in self._holders else None

    def _is_wanted(self, role: Role | None) -> bool:
        return (role or "other") in self._roles and not (role == "ema" and self.selection.ema)

    def _copy(self, node: Any, where: Where, inherited: Role | None) -> Any:
        value = resolve(node)
        if isinstance(value, Tensor):
            return self._by_object.get(id(value), value) or _GONE
        if not isinstance(node, CONTAINERS):
            return node
        if id(node) in self._copies:
            return self._copies[id(node)][0]
        role = self._role_of(value, where, inherited)
        if not self._is_wanted(role) and where not in self._above_kept and not self._leads_to_part(value, where, role):
            if isinstance(value, CONTAINERS) and where:
                if where not in self._above_any:
                    self.dropped.append(Omission(role or "other", _path(where), "include", kind="value"))
                return _GONE
            role = "model"  # A numpy number or a path is kept whole, as other scalars are.
        if where in self._above_kept and not self._is_wanted(role):
            role = None
        if isinstance(node, PickledObject):
            return self._copy_object(node, where, role)
        return self._copy_dict(node, where, role) if isinstance(node, dict) else self._copy_sequence(node, where, role)

    def _leads_to_part(self, node: Any, where: Where, role: Role | None, depth: int = 4) -> bool:
        """Whether a wanted part with no tensors, such as a scheduler, lies a little further down."""
        for key, child in children(node) if depth and role in (None, "optimizer") else ():
            if isinstance(child, CONTAINERS):
                inner = self._role_of(child, (*where, key), role)
                if (inner and self._is_wanted(inner)) or self._leads_to_part(child, (*where, key), inner, depth - 1):
                    return True
        return False

    def _remember(self, node: Any, copy: Any) -> Any:
        self._copies[id(node)] = copy, node
        return copy

    def _child(self, parent: Any, key: Any, child: Any, where: Where, role: Role | None) -> tuple[Any, Any]:
        if (id(parent), key) in self._listed:
            return self._placed.get((id(parent), key), (key, _GONE))
        return key, self._copy(child, (*where, key), role)

    def _copy_sequence(self, node: Any, where: Where, role: Role | None) -> Any:
        copy = self._remember(node, []) if isinstance(node, list) else []
        for index, member in enumerate(node):
            value = self._child(node, index, member, where, role)[1]
            copy.append(None if value is _GONE else value)  # The others keep their positions.
        return copy if isinstance(node, list) else self._remember(node, type(node)(copy))

    def _copy_dict(self, node: dict[Any, Any], where: Where, role: Role | None) -> Any:
        copy = self._remember(node, OrderedState() if isinstance(node, OrderedState) else {})
        holder = self._holders.get(id(node))
        names = self._companions(holder) if holder else {}
        left_out = set(holder.companions()).difference(names) if holder else ()
        for key, child in node.items():
            if key in left_out:
                self.dropped.append(Omission("model", key, "exclude", kind="value"))
                continue
            new_key, value = self._child(node, key, child, where, "model" if key in names else role)
            if holder and key in names:
                new_key = names[key].removeprefix(self._new_prefix(holder))
            elif isinstance(key, Tensor):
                new_key = self._by_object.get(id(key)) or key
            if value is not _GONE:
                copy[new_key] = value
        copy.update(self._added.get(id(node), {}))
        if isinstance(node, OrderedState):
            copy.attributes = dict(node.attributes)
            if holder and (self.renaming or self._part) and "_metadata" in node.attributes:
                copy.attributes["_metadata"] = self._module_versions(holder, self._new_prefix(holder))
        return copy

    def _copy_object(self, record: PickledObject, where: Where, role: Role | None) -> PickledObject:
        copy: PickledObject = self._remember(record, replace(record))
        for name in ("args", "kwargs", "state", "items", "elements", "value"):
            part = getattr(record, name)
            if id(part) in self._copies or not isinstance(part, (dict, list, tuple)):
                part = self._copy(part, where, role)
            elif isinstance(part, dict):
                part = self._copy_dict(part, where, role)
            elif name == "state" and record.attributes:  # A dict and slots, whose keys are the object's own.
                part = tuple(self._copy_dict(each, where, role) if isinstance(each, dict) else each for each in part)
            else:
                part = self._copy_sequence(part, where, role)
            setattr(copy, name, None if part is _GONE else part)
        return copy

    def _note_rest(self, node: Any, where: Where, taken: set[Where]) -> None:
        """What lies beside the weights. A part that has tensors is accounted for by those."""
        if is_module(node):
            name = f"{_path(where) or 'module'} (the pickled {node.class_name} around the weights)"
            self.dropped.append(Omission("other", name, "include", kind="value"))
            return
        for key, child in children(node):
            place = (*where, key)
            if type(child) is Tensor or place in taken:
                continue
            if place in self._above_kept:
                self._note_rest(child, place, taken)
            elif place not in self._above_any and not isinstance(child, Tensor | None):
                role = self._role_of(child, place, None) or "other"
                self.dropped.append(Omission(role, _path(place), "include", kind="value"))


def _all_above(tensors: Sequence[Tensor]) -> set[Where]:
    """Every place that leads to one of them."""
    holders = {tensor.above: tensor for tensor in tensors}.values()
    return {tensor.where[:depth] for tensor in holders for depth in range(len(tensor.where))}


def _path(where: Where) -> str:
    return "/".join(map(key_text, where))
