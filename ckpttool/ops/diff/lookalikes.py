"""Pairing tensors that their values cannot tell apart, such as untrained biases, by what else is known of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied

_SEPARATOR = re.compile(r"[./]")
Key = Callable[[Tensor], Hashable]


def pair_by_names(
    groups: Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]], known: Mapping[Tensor, Tensor]
) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """Pairs within each group, no tensor twice, each with whether another choice was possible.

    A bias goes to the layer that its layer's weight went to. Failing that, the endings of the names decide, and then
    the order in the files.
    """
    layers = {_layer(ours): _layer(theirs) for ours, theirs in known.items() if _layer(ours) and _layer(theirs)}
    keys: list[tuple[Key, Key]] = [
        (lambda t: (layers.get(_layer(t)), _ending(t, 1)), lambda t: (_layer(t), _ending(t, 1))),
        (lambda t: layers.get(_layer(t)), _layer),
        *((key, key) for key in (_with_ending(3), _with_ending(2), _with_ending(1), _sizes, _with_ending(None))),
    ]
    taken = {*known, *known.values()}
    for ours, theirs in groups:
        has_rivals = max(len(untied(side)) for side in (ours, theirs)) > 1
        for our_key, their_key in keys if len(ours) + len(theirs) > 2 else keys[-1:]:
            waiting: dict[Hashable, list[Tensor]] = {}
            for tensor in reversed(theirs):
                if tensor not in taken:
                    waiting.setdefault(their_key(tensor), []).append(tensor)
            for tensor in ours:
                if tensor not in taken and (queue := waiting.get(our_key(tensor))):
                    taken |= {tensor, queue[-1]}
                    yield tensor, queue.pop(), has_rivals


def _layer(tensor: Tensor) -> tuple[str, ...]:
    return tuple(_SEPARATOR.split(tensor.name)[:-1])


def _ending(tensor: Tensor, depth: int) -> tuple[str, ...]:
    return tuple(_SEPARATOR.split(tensor.name)[-depth:])


def _with_ending(depth: int | None) -> Key:
    """None for a key that all tensors share."""
    return lambda tensor: depth and _ending(tensor, depth)


def _sizes(tensor: Tensor) -> Hashable:
    return tuple(sorted(size for size in tensor.shape if size != 1))
