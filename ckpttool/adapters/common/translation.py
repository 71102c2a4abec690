"""A model that a converter stored under its own names and row order, as it was before."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.tensor import Tensor


@dataclass(frozen=True)
class Translation:
    """`originals` takes a weight that reads by element. It gives several if it stacks them, and none if the converter
    computed it. It raises for a name that it does not know. `config` builds the model's config, or raises.
    """

    convention: str  # Such as "GGUF".
    originals: Callable[[Tensor], list[Tensor]]
    config: Callable[[], Mapping[str, Any]]
    tied: Mapping[str, str]  # For each name that the original may leave out, the tensor that it is then tied to.


@runtime_checkable
class Translates(Protocol):
    """An adapter for converted models. `translation` raises for an architecture that it cannot map."""

    def translation(self, checkpoint: Checkpoint) -> Translation: ...
