"""Finding each tensor's counterpart: by name, then under wrapper prefixes, then by value, then through a tie."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter, eq
from typing import NamedTuple

from ckpttool.compute.compare.records import Tolerance
from ckpttool.compute.renaming import unwrapped
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import ROLES, Role, Tensor
from ckpttool.ops.diff.lookalikes import pair_by_names
from ckpttool.ops.diff.records import Match, MatchedBy, Matching
from ckpttool.ops.diff.sides import Side
from ckpttool.ops.diff.ties import left_out_ties

_Key = Callable[[Tensor], Hashable]
_SEPARATOR = re.compile(r"[./]")
_MAX_PREFIX_DEPTH = 4


class Pair(NamedTuple):
    a: Tensor | None
    b: Tensor | None
    matched_by: MatchedBy | None
    name: str
    match: Match | None = None  # Where `--match values` found them, and so has compared them.


def pair_tensors(a: Side, b: Side, resources: Resources, match: Matching, tolerance: Tolerance | None) -> list[Pair]:
    """The selected pairs, and the tensors without a counterpart: A's in their order, then those only in B."""
    if match == "names" and (namesakes := _all_namesakes(a, b)) is not None:
        return [Pair(ours, theirs, "name", ours.name) for ours, theirs in zip(a.tensors, namesakes, strict=True)]
    partners, matches = _named_partners(a, b), dict[Tensor, Match]()
    if match == "values":
        from ckpttool.ops.diff.by_value import match_values

        partners, matches = match_values(a.tensors, b.tensors, partners, tolerance, resources)
    leftovers = _left(a, partners), _left(b, _reversed(partners))
    same_bytes = _by_bytes(*leftovers, partners, resources, only_bits=match == "values")
    partners |= same_bytes
    backwards = _reversed(partners)
    ties_a = left_out_ties(a, _left(a, partners), partners, b, resources)
    ties_b = left_out_ties(b, _left(b, backwards), backwards, a, resources)

    pairs = []
    for tensor in a.tensors:
        if (other := partners.get(tensor)) is not None:
            if _wanted(a, tensor, b, other):
                how = "value" if tensor in same_bytes or tensor in matches else _how_named(a, tensor, b, other)
                pairs.append(Pair(tensor, other, how, tensor.name, matches.get(tensor)))
        elif (other := ties_a.get(tensor)) is not None:
            pairs.append(Pair(tensor, other, "tie", tensor.name, matches.get(backwards[other])))
        elif tensor not in a.unselected and tensor not in a.excluded:
            pairs.append(Pair(tensor, None, None, tensor.name))
    for tensor in _left(b, backwards):
        if (other := ties_b.get(tensor)) is not None:
            pairs.append(Pair(other, tensor, "tie", tensor.name, matches.get(other)))
        else:
            pairs.append(Pair(None, tensor, None, tensor.name))
    return pairs


def _all_namesakes(a: Side, b: Side) -> Sequence[Tensor] | None:
    """B's tensors in A's order, in the usual case that both sides have the same names and all are selected."""
    if len(a.tensors) != len(b.tensors) or any(side.aliases or side.unselected or side.excluded for side in (a, b)):
        return None
    label = attrgetter("role", "name")
    if all(map(eq, map(label, a.tensors), map(label, b.tensors))):
        return b.tensors
    theirs: dict[Role, dict[str, Tensor]] = {role: {} for role in ROLES}
    for tensor in b.tensors:
        theirs[tensor.role][tensor.name] = tensor
    try:
        return [theirs[tensor.role].pop(tensor.name) for tensor in a.tensors]
    except KeyError:
        return None


def _named_partners(a: Side, b: Side) -> dict[Tensor, Tensor]:
    partners: dict[Tensor, Tensor] = {}
    for role in ROLES:
        ours, theirs = ({_aliased(side, t): t for t in side.tensors if t.role == role} for side in (a, b))
        found = _by_name(list(ours), list(theirs), any_prefix=role in ("model", "ema"))
        partners |= {ours[first]: theirs[second] for first, second in found.items()}
    return partners


def _aliased(side: Side, tensor: Tensor) -> Tensor:
    alias = side.aliases.get(tensor.name)
    return tensor if alias is None else tensor.placed(tensor.role, alias, tensor.where)


def _how_named(a: Side, ours: Tensor, b: Side, theirs: Tensor) -> MatchedBy:
    if ours.name == theirs.name:
        return "name"
    return "convention" if ours.name in a.aliases or theirs.name in b.aliases else "prefix"


def _reversed(partners: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    return {theirs: ours for ours, theirs in partners.items()}


def _left(side: Side, partners: dict[Tensor, Tensor]) -> list[Tensor]:
    return [t for t in side.tensors if t not in partners and t not in side.unselected and t not in side.excluded]


def _wanted(a: Side, ours: Tensor, b: Side, theirs: Tensor) -> bool:
    """A glob that fits a tensor's name on either side applies to both."""
    return not (ours in a.excluded or theirs in b.excluded or (ours in a.unselected and theirs in b.unselected))


def _by_name(a: Sequence[Tensor], b: Sequence[Tensor], any_prefix: bool) -> dict[Tensor, Tensor]:
    exact = _join(a, b, lambda t: t.name, lambda t: t.name)
    if len(exact) == min(len(a), len(b)):
        return exact
    bare = {t: unwrapped(t.name) for t in (*a, *b)}
    # Where `module` is a layer's real name, removing it makes two names one.
    distinct = all(len({bare[t] for t in side}) == len(side) for side in (a, b))
    keys = bare if distinct else {t: t.name for t in bare}
    partners = _under_prefix(a, b, keys) if any_prefix else {}
    for key in (lambda t: t.name), bare.__getitem__:
        taken = set(partners.values())
        partners |= _join([t for t in a if t not in partners], [t for t in b if t not in taken], key, key)
    return partners


def _under_prefix(a: Sequence[Tensor], b: Sequence[Tensor], keys: dict[Tensor, str]) -> dict[Tensor, Tensor]:
    found = _outer_prefix({keys[t] for t in a}, {keys[t] for t in b})
    if found is None:
        return {}
    start_a, start_b = found
    ours, theirs = [t for t in a if keys[t].startswith(start_a)], [t for t in b if keys[t].startswith(start_b)]
    return _join(ours, theirs, lambda t: keys[t][len(start_a) :], lambda t: keys[t][len(start_b) :])


def _join(a: Sequence[Tensor], b: Sequence[Tensor], key_a: _Key, key_b: _Key) -> dict[Tensor, Tensor]:
    """Pair the tensors whose key is on each side exactly once."""
    theirs = _unique(b, key_b)
    return {tensor: theirs[key] for key, tensor in _unique(a, key_a).items() if key in theirs}


def _unique(tensors: Sequence[Tensor], key: _Key) -> dict[Hashable, Tensor]:
    keys = list(map(key, tensors))
    counts = Counter(keys)
    return {each: tensor for each, tensor in zip(keys, tensors, strict=True) if counts[each] == 1}


def _outer_prefix(a: set[str], b: set[str]) -> tuple[str, str] | None:
    """What to remove from A's names and from B's, where one side holds the other's model as an attribute.

    It must pair most of the smaller side, and more than any other choice: a teacher is never taken for its student.
    """
    votes: Counter[tuple[str, str]] = Counter()
    votes.update((start, "") for name in a for start in _prefixes(name) if name[len(start) :] in b)
    votes.update(("", start) for name in b for start in _prefixes(name) if name[len(start) :] in a)
    counts = [count for _, count in votes.most_common(2)] + [0, 0]
    if counts[0] > max(counts[1], len(a & b), min(len(a), len(b)) / 2):
        return votes.most_common(1)[0][0]
    return None


def _prefixes(name: str) -> Iterator[str]:
    for _, match in zip(range(_MAX_PREFIX_DEPTH), _SEPARATOR.finditer(name), strict=False):
        yield name[: match.end()]


def _by_bytes(
    a: list[Tensor], b: list[Tensor], known: dict[Tensor, Tensor], resources: Resources, *, only_bits: bool
) -> dict[Tensor, Tensor]:
    """Pair leftovers that hold the same bytes. Only those with a like dtype and shape on the other side are read.

    `only_bits` leaves out the tensors of numbers, whose values have been searched already.
    """
    if only_bits:
        a = [t for t in a if t.dequantized().dtype.category == "bits" or not t.numel]
    shared = {_kind(t) for t in a if t.has_data} & {_kind(t) for t in b if t.has_data}
    a, b = ([t for t in side if t.has_data and _kind(t) in shared] for side in (a, b))
    if not a:
        return {}
    from ckpttool.compute.hashing import hash_tensors

    digests = dict(zip((*a, *b), hash_tensors([t.dequantized() for t in (*a, *b)], resources), strict=True))
    groups: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = {}
    for index, side in enumerate((a, b)):
        for tensor in side:
            groups.setdefault((_kind(tensor), digests[tensor]), ([], []))[index].append(tensor)
    return {ours: theirs for ours, theirs, _ in pair_by_names(list(groups.values()), known)}


def _kind(tensor: Tensor) -> Hashable:
    return tensor.role, tensor.dtype, tensor.shape
