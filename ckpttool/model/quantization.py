"""Which stored tensors stand together for one float weight."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ckpttool.model.errors import CheckpointError
from ckpttool.model.tensor import Tensor


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    values: Tensor  # Reads as float32. It has the name and shape that the weight has in an unquantized model.
    parts: tuple[Tensor, ...]  # All that is stored for it, the codes first.
    scales: tuple[Tensor, ...] = ()  # The parts that hold real numbers, which must be finite.


@dataclass(frozen=True)
class Quantization:
    """A tensor that decodes itself, as torch's and GGUF's do, needs no entry here."""

    weights: tuple[QuantizedWeight, ...] = ()
    extras: tuple[Tensor, ...] = ()  # What only the quantized model needs, such as the scales of its activations.
    errors: tuple[CheckpointError, ...] = ()  # An unknown scheme, or parts that do not fit. Those stay ungrouped.
    declared: str | None = None  # The method by which its config says that weights are quantized.

    def __bool__(self) -> bool:
        return bool(self.weights or self.errors)

    @property
    def parts(self) -> list[Tensor]:
        """The stored tensors that are no weights by themselves."""
        return [*(part for weight in self.weights for part in weight.parts), *self.extras]

    def grouped(self, stored: Iterable[Tensor]) -> tuple[Tensor, ...]:
        """The tensors, with each quantized weight in the place of its codes and without its other parts."""
        if not (self.weights or self.extras):
            return tuple(stored)
        values, parts = {weight.parts[0]: weight.values for weight in self.weights}, set(self.parts)
        return tuple(values.get(tensor, tensor) for tensor in stored if tensor in values or tensor not in parts)

    def require_decodable(self) -> None:
        if self.errors:
            raise self.errors[0]


UNQUANTIZED = Quantization()
