"""A long list whose items are made only when they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

Item = TypeVar("Item")


class Mapped(Sequence[Item]):
    """`make` of each of `keys`."""

    def __init__(self, make: Callable[[Any], Item], keys: Sequence[Any]) -> None:
        self._make, self._keys = make, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return list(map(self._make, self._keys[index])) if isinstance(index, slice) else self._make(self._keys[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._make, self._keys)


class Joined(Sequence[Item]):
    """Several lists, one after another."""

    def __init__(self, *parts: Sequence[Item]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        if isinstance(places, range):
            return [self[place] for place in places]
        for part in self._parts:
            if places < len(part):
                break
            places -= len(part)
        return part[places]

    def __iter__(self) -> Iterator[Item]:
        return chain.from_iterable(self._parts)


def made_whole(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields, with a real list for each that is made on demand."""
    return {key: list(value) if isinstance(value, Mapped) else value for key, value in fields.items()}
