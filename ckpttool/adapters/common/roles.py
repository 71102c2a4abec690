"""Which tensors in a tree are the model, its average, the optimizer's and so on, told by structure and by key."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.role_hints import (
    Hint,
    hint_of,
    is_flat_optimizer_name,
    is_module,
    is_optimizer,
    is_parameter_name,
    is_scheduler,
    is_stored_state_dict,
    may_name_a_model,
)
from ckpttool.adapters.common.vocabulary import is_score_name, is_setting_name, words
from ckpttool.model.limits import MAX_NESTING, MAX_TENSORS, over_limit
from ckpttool.model.notes import Note
from ckpttool.model.tensor import ROLES, Role, Tensor, settled
from ckpttool.model.tree import CONTAINERS, children, key_text, lookup, mapping_of, resolve

Where = tuple[Any, ...]
_WEIGHT_WORDS = {"w", "b", "theta", "weight", "weights", "param", "params", "bias"}
_TRAINING_ROLES: dict[Hint | None, Role] = {"optimizer": "optimizer", "scheduler": "scheduler", "rng": "rng"}


@dataclass(frozen=True)
class Placement:
    tensors: tuple[Tensor, ...]
    parts: tuple[str, ...]
    optimizers: tuple[tuple[Where, Any], ...]
    loose: bool
    notes: tuple[str, ...]


@dataclass(eq=False)
class _Group:
    """Tensors that lie together under names, as a model's would."""

    where: Where
    hint: Hint | None  # From the keys that lead to it.
    names: list[str]
    tensors: list[Tensor]
    keys: list[Any]  # The last key to each.
    holders: list[Where]  # The keys before that.
    certain: bool  # It has the form of a state dict or a module.
    flat: bool  # It is all of a model, named torch's way, and not one layer of a nested tree.
    named: bool  # Its own key says that it is a model.
    is_dict: bool = False

    @property
    def is_average(self) -> bool:
        names = self.names
        return self.hint == "ema" or ("n_averaged" in names and any(name.startswith("module.") for name in names))

    @property
    def has_own_keys(self) -> bool:
        """Whether its names are the keys of one dict, as they are."""
        return self.names is self.keys and self.is_dict

    @property
    def has_arrays(self) -> bool:
        return any(tensor.shape for tensor in self.tensors)


@dataclass
class _Search:
    """One breadth-first pass. Each container is entered once, so cycles and shared references cost nothing more."""

    path: Path
    declared: Mapping[Where, str]
    groups: list[_Group] = field(default_factory=list)
    loose: list[tuple[Hint | None, Where, Tensor]] = field(default_factory=list)
    optimizers: list[tuple[Where, Any]] = field(default_factory=list)
    _taken: dict[int, set[Any]] = field(default_factory=dict)  # By a container's id, its keys that are in a group.
    _work: int = 0

    def run(self, root: Any) -> None:
        if isinstance(root, Tensor):
            self.loose.append((None, (), root))
        queue: deque[tuple[Any, Where, Hint | None]] = deque([(root, (), None)])
        entered: set[int] = set()
        grouped: set[int] = set()
        while queue:
            node, where, hint = queue.popleft()
            again = id(node) in entered
            if again and id(node) not in grouped:  # One state dict under two keys is listed under both.
                continue
            if len(where) > MAX_NESTING:
                raise over_limit(self.path, "the nesting of values", MAX_NESTING)
            entered.add(id(node))
            hint = self._by_structure(node, where, hint)
            group = self._group(node, where, hint)
            if group is not None:
                self.groups.append(group)
                grouped.add(id(node))
            is_all_taken = group is not None and isinstance(node, dict) and len(group.keys) == len(node)
            for key, child in () if again or is_all_taken else children(node):
                if isinstance(child, Tensor):
                    if key not in self._taken.get(id(node), ()):
                        self._count(1)
                        self.loose.append((_inherit(hint, key, None), (*where, key), child))
                elif isinstance(child, CONTAINERS):
                    queue.append((child, (*where, key), _inherit(hint, key, group)))

    def _count(self, amount: int) -> None:
        self._work += amount
        if self._work > MAX_TENSORS:
            raise over_limit(self.path, "the number of tensors", MAX_TENSORS)

    def _by_structure(self, node: Any, where: Where, hint: Hint | None) -> Hint | None:
        if where in self.declared:
            return "model"
        if is_optimizer(node):
            self.optimizers.append((where, node))
            return "optimizer"
        if hint != "optimizer" and is_scheduler(node):
            return "scheduler"
        if hint in ("optimizer", "rng", "aside") and (is_module(node) or is_stored_state_dict(node)):
            by_own_key_alone = all(hint_of(key) != hint for key in where[:-1]) and hint_of(where[-1]) == hint
            return None if by_own_key_alone and may_name_a_model(where[-1]) else hint
        return hint

    def _group(self, node: Any, where: Where, hint: Hint | None) -> _Group | None:
        if hint in _TRAINING_ROLES or hint == "inside":
            return None
        named = where in self.declared or (bool(where) and hint == "model" and hint_of(where[-1]) == "model")
        if is_module(node):
            members = list(self._module_members(node, "", where, ()))
            if not members:
                return None
            names, tensors, keys, holders = map(list, zip(*members, strict=True))
            return _Group(where, hint, names, tensors, keys, holders, True, True, named)
        if mapping_of(node) is None and not ((named or hint == "ema") and _is_list_of_tensors(node)):
            return None
        return self._direct_group(node, where, hint, named)

    def _direct_group(self, node: Any, where: Where, hint: Hint | None, named: bool) -> _Group | None:
        """The tensors that a dict or a list holds itself."""
        stored = is_stored_state_dict(node)
        keys, tensors, pure = _tensors_in(node)
        if not (stored or named or pure):
            keys, tensors = _without(map(_is_training_state, keys, tensors), keys, tensors)
        names = keys if set(map(type, keys)) <= {str} else list(map(key_text, keys))
        if not (stored or named) and any(map(is_flat_optimizer_name, names)):
            keys, tensors, names = _without(map(is_flat_optimizer_name, names), keys, tensors, names)
        if not keys:
            return None
        self._count(len(keys))
        if not isinstance(node, dict) or len(keys) < len(node):
            self._taken.setdefault(id(node), set()).update(keys)
        flat = stored or where in self.declared
        flat = flat or any("." in name and (pure or is_parameter_name(name)) for name in names)
        certain = flat or any(map(is_parameter_name, names))
        return _Group(
            where, hint, names, tensors, keys, [where] * len(keys), certain, flat, named, isinstance(node, dict)
        )

    def _module_members(
        self, module: Any, prefix: str, where: Where, above: tuple[int, ...]
    ) -> Iterator[tuple[str, Tensor, Any, Where]]:
        """What `state_dict()` would give, but for the class's own hooks."""
        if len(above) > MAX_NESTING:
            raise over_limit(self.path, "the nesting of modules", MAX_NESTING)
        self._count(1)
        transient = lookup(module, "_non_persistent_buffers_set")
        for kind in ("_parameters", "_buffers"):
            held = lookup(module, kind)
            for key, tensor in children(held):
                self._count(1)
                skipped = kind == "_buffers" and isinstance(transient, (set, frozenset)) and key in transient
                if isinstance(tensor, Tensor) and not skipped:
                    self._taken.setdefault(id(held), set()).add(key)
                    yield f"{prefix}{key_text(key)}", tensor, key, (*where, kind)
        above = (*above, id(module))
        for key, inner in children(lookup(module, "_modules")):
            self._count(1)
            if is_module(inner) and id(inner) not in above:
                yield from self._module_members(inner, f"{prefix}{key_text(key)}.", (*where, "_modules", key), above)


def _is_list_of_tensors(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and all(isinstance(child, Tensor) for _, child in children(node))


def _tensors_in(node: Any) -> tuple[list[Any], list[Tensor], bool]:
    """Its keys that have tensors, those tensors, and whether it holds nothing else."""
    if isinstance(node, dict) and set(map(type, node.values())) == {Tensor}:
        return list(node), list(node.values()), True
    keys, values = [key for key, _ in children(node)], [child for _, child in children(node)]
    keys, tensors = _without([not isinstance(child, Tensor) for child in values], keys, values)
    return keys, tensors, len(tensors) == len(values)


def _without(dropped: Iterable[bool], *columns: list[Any]) -> list[list[Any]]:
    kept = [not each for each in dropped]
    return [list(compress(column, kept)) for column in columns]


def _is_training_state(key: Any, tensor: Tensor) -> bool:
    """A loss or a random state that a script put beside its weights."""
    if not isinstance(key, str) or "." in key or is_parameter_name(key):
        return False
    return hint_of(key) in _TRAINING_ROLES or (tensor.numel == 1 and (is_score_name(key) or is_setting_name(key)))


def _inherit(hint: Hint | None, key: Any, group: _Group | None) -> Hint | None:
    """The hint for what lies under `key`."""
    own = hint_of(key)
    if hint in _TRAINING_ROLES or hint == "inside":
        return "scheduler" if hint == "optimizer" and own == "scheduler" else hint
    if group is not None and group.flat:
        added_by_script = "." not in key_text(key) and not key_text(key).startswith("_") and not group.named
        is_own_dict = len(group.holders[0]) == len(group.where)
        return own if added_by_script and is_own_dict and own is not None else "inside"
    if own == "model" and hint is not None:
        return hint
    return own or hint


def place_tensors(path: Path, root: Any, models: Mapping[Where, str] | None = None) -> Placement:
    """Give every tensor in a tree its role and name.

    An adapter that knows where the weights are passes `models`, from each place to the prefix for its names.
    """
    search = _Search(path, models or {})
    search.run(resolve(root))
    groups, notes = search.groups, []
    if models is not None:
        weights = _declared(groups, models)
        averages = _choose([group for group in groups if group not in weights])[1]
    else:
        chosen, averages = _choose(groups)
        if not chosen and averages:
            chosen, averages = averages, []
            notes.append(Note("only_ema", "the only weights are averaged (EMA) ones, so they are taken as the model"))
        weights = _prefixes(chosen)
    tensors = _named(search, weights, _prefixes(averages))
    parts = dict.fromkeys(prefix.removesuffix(".") for group, prefix in weights.items() if group.flat and prefix)
    loose = not any(map(_shows_a_model, weights)) and not search.optimizers
    return Placement(tensors, tuple(parts), tuple(search.optimizers), loose, tuple(notes))


def _declared(groups: Sequence[_Group], models: Mapping[Where, str]) -> dict[_Group, str]:
    """The groups at or below the places that an adapter gave, each with the prefix for its names."""
    prefixes: dict[_Group, str] = {}
    for where, prefix in models.items():
        below = [group for group in groups if group.where[: len(where)] == where]
        chosen = [group for group in below if group.where == where] or _choose(below)[0]
        prefixes |= {group: prefix + inner for group, inner in _prefixes(chosen).items()}
    return prefixes


def _shows_a_model(group: _Group) -> bool:
    return group.certain or group.named or not _WEIGHT_WORDS.isdisjoint(words(group.names[0]))


def _named(search: _Search, weights: Mapping[_Group, str], averages: Mapping[_Group, str]) -> tuple[Tensor, ...]:
    """Every tensor with its role and name, ordered by role."""
    by_role: dict[Role, list[Tensor]] = {role: [] for role in ROLES}

    def by_its_path(role: Role, where: Where, tensor: Tensor) -> None:
        name = _path_name(where)
        by_role[role].append(
            settled(tensor, role, name, where[:-1], where[-1]) if where else tensor.placed(role, name, ())
        )

    for group in search.groups:
        if (prefix := averages.get(group, weights.get(group))) is not None:
            role: Role = "ema" if group in averages else "model"
            names = [prefix + name for name in group.names] if prefix else group.names
            by_role[role] += map(settled, group.tensors, repeat(role), names, group.holders, group.keys)
            continue
        for tensor, above, key in zip(group.tensors, group.holders, group.keys, strict=True):
            by_its_path("other" if group.certain else _TRAINING_ROLES.get(hint_of(key), "other"), (*above, key), tensor)
    for hint, where, tensor in search.loose:
        by_its_path(_TRAINING_ROLES.get(hint, "other"), where, tensor)
    if len(search.groups) == 1 and not search.loose and search.groups[0].has_own_keys:
        return tuple(chain.from_iterable(by_role.values()))
    return tuple(chain.from_iterable(map(_numbered, by_role.values())))


def _choose(groups: Sequence[_Group]) -> tuple[list[_Group], list[_Group]]:
    """The groups that are models and those that are averages of one."""
    averages = [group for group in groups if group.is_average]
    rest = [group for group in groups if not group.is_average and group.hint != "aside"]
    averages = _best_evidence([group for group in averages if group.has_arrays])
    weights = _best_evidence(rest)
    if averages and not any(group.certain or group.named for group in weights):
        weights = [] if any(group.certain for group in averages) else weights
    if not weights and not averages:
        weights = [group for group in groups if group.certain]
    return weights, averages


def _best_evidence(groups: Sequence[_Group]) -> list[_Group]:
    strong = [group for group in groups if group.certain or group.named]
    if any(group.flat for group in strong):
        return [group for group in strong if group.certain or group.has_arrays]
    if strong:  # A nested tree of layers: its other branches belong to it, whatever their leaves are called.
        branches = {group.where[:1] for group in strong}
        return [group for group in groups if group.where[:1] in branches]
    return [group for group in groups if group.has_arrays] or list(groups[:1])


def _prefixes(groups: Sequence[_Group]) -> dict[_Group, str]:
    """Nothing for a lone model. Several are told apart by the keys in which their places differ."""
    if not groups:
        return {}
    shared = 0
    while all(len(group.where) > shared and group.where[shared] == groups[0].where[shared] for group in groups):
        shared += 1
    return {group: "".join(f"{key_text(key)}." for key in group.where[shared:]) for group in groups}


def _path_name(where: Where) -> str:
    return "/".join(map(key_text, where)) if where else "tensor"


def _numbered(own: list[Tensor]) -> list[Tensor]:
    """Number the names that different keys would otherwise share."""
    copies = dict.fromkeys(map(attrgetter("name"), own), 0)
    if len(copies) == len(own):
        return own
    tensors = []
    for tensor in own:
        name = tensor.name
        copies[name] += 1
        while copies[name] > 1 and f"{name}#{copies[name]}" in copies:
            copies[name] += 1
        tensors.append(
            tensor if copies[name] == 1 else tensor.placed(tensor.role, f"{name}#{copies[name]}", tensor.where)
        )
    return tensors
