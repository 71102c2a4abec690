"""The entries of a loop's `state` that have no `state_dict()`: plain values and random generators."""

from __future__ import annotations

import random
from collections.abc import Mapping, MutableMapping
from typing import Any

_GENERATOR_KEY = "rng_state"


class PlainValue:
    """An entry such as `"epoch": 3`, which is loaded by writing it back into the loop's mapping."""

    def __init__(self, state: Mapping[str, Any], name: str) -> None:
        self._state: Any = state
        self._name = name

    @property
    def is_writable(self) -> bool:
        return isinstance(self._state, MutableMapping)

    @property
    def is_learned(self) -> bool:
        """An optimizer holds such a tensor, so no other object can take its place."""
        return bool(getattr(self.state_dict(), "requires_grad", False))

    def state_dict(self) -> Any:
        return self._state[self._name]

    def load_state_dict(self, saved: Any) -> None:
        """A tensor, list or dict is filled in place, as the loop may know it by another name too."""
        import torch

        live = self.state_dict()
        if torch.is_tensor(live) and torch.is_tensor(saved):
            if self.is_learned or (live.shape, live.dtype) == (saved.shape, saved.dtype):
                live.detach().copy_(saved)
            else:
                self._state[self._name] = saved.to(live.device)
        elif type(live) is type(saved) and isinstance(live, (list, dict)):
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(saved)
        else:
            self._state[self._name] = saved


class Generator:
    """A random generator of torch, numpy or Python."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    @staticmethod
    def takes(value: Any) -> bool:
        import numpy as np
        import torch

        return isinstance(value, (torch.Generator, np.random.Generator, np.random.RandomState, random.Random))

    def state_dict(self) -> dict[str, Any]:
        each = self._generator
        if hasattr(each, "bit_generator"):
            return {_GENERATOR_KEY: each.bit_generator.state}
        return {_GENERATOR_KEY: each.getstate() if isinstance(each, random.Random) else each.get_state()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        each = self._generator
        if hasattr(each, "bit_generator"):
            each.bit_generator.state = saved[_GENERATOR_KEY]
        else:
            (each.setstate if isinstance(each, random.Random) else each.set_state)(saved[_GENERATOR_KEY])
