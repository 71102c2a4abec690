"""How a model is quantized, for `inspect`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.model.quantization import Quantization
from ckpttool.model.tensor import Source, Tensor, stored_bytes
from ckpttool.model.ties import untied


@dataclass(frozen=True)
class QuantizedSummary:
    schemes: Mapping[str, int]  # The parameters in each, the most first.
    bits_per_weight: float | None  # Of the quantized weights, with their scales. None if their size is not known.
    bits_overall: float | None  # Of all the parameters.
    plain: tuple[str, ...]  # The matrices that are not quantized.
    weights: tuple[tuple[Tensor, tuple[str, ...]], ...]  # Each quantized weight, and the names of its stored parts.

    def to_json(self) -> dict[str, Any]:
        return {
            "schemes": self.schemes,
            "bits_per_weight": self.bits_per_weight,
            "bits_overall": self.bits_overall,
            "plain": self.plain,
            "weights": [
                {"name": weight.name, "shape": weight.shape, "scheme": weight.scheme, "parts": parts}
                for weight, parts in self.weights
            ],
        }


def summarise(model: Sequence[Tensor], quantization: Quantization) -> QuantizedSummary | None:
    """`model` has one tensor for each weight. None if none of them is quantized."""
    if not any(tensor.scheme for tensor in model if tensor.form.table is None):
        return None
    distinct = untied(model)
    quantized = [tensor for tensor in distinct if tensor.scheme]
    parts = {weight.values.source: weight.parts for weight in quantization.weights}
    schemes: Counter[str] = Counter()
    for tensor in quantized:
        schemes[str(tensor.scheme)] += tensor.numel
    return QuantizedSummary(
        dict(schemes.most_common()),
        _bits(quantized, parts),
        _bits(distinct, parts),
        tuple(t.name for t in distinct if not t.scheme and len(t.shape) > 1 and not t.name.endswith("bias")),
        tuple((t, tuple(part.name for part in parts.get(t.source, (t,)))) for t in model if t.scheme),
    )


def _bits(weights: Sequence[Tensor], parts: Mapping[Source | None, Sequence[Tensor]]) -> float | None:
    stored = [part for weight in weights for part in parts.get(weight.source, (weight,))]
    count = sum(weight.numel for weight in weights)
    if not count or not all(part.has_data for part in stored):
        return None
    return 8 * sum(map(stored_bytes, stored)) / count
