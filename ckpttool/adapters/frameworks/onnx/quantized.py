"""The float weights that an ONNX graph makes from stored codes, scales and zero points."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from ckpttool.containers.onnx.model import Use
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import CheckpointError, UnreadableError
from ckpttool.model.quantization import Quantization, QuantizedWeight
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources import small_integers
from ckpttool.sources.decoded import Decoded, read_bytes
from ckpttool.sources.scaled import FP4, PackedIntegers, Scaled, Step, misfit

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

# ONNX Runtime calls a weight's parts `w_quantized`, `w_scale` and `w_zero_point`, whichever operator takes them.
_CODES = "_quantized"
_CHANNEL_AXES = {
    "MatMulInteger": -1, "QLinearMatMul": -1, "DynamicQuantizeMatMul": -1, "MatMulIntegerToFloat": -1,
    "QAttention": -1, "QLinearConv": 0, "ConvInteger": 0,
}  # fmt: skip
OPERATORS = frozenset({"DequantizeLinear", "QuantizeLinear", "MatMulNBits", *_CHANNEL_AXES})


@dataclass(frozen=True)
class _Recipe:
    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int | None = None
    block_size: int = 0


@dataclass(frozen=True)
class Grouping:
    """A `Checkpoint.grouping`. `names` has the tensor's name for each place that a use refers to."""

    uses: tuple[Use, ...]
    names: tuple[str, ...]

    def __call__(self, checkpoint: Checkpoint) -> Quantization:
        found = _Found({tensor.name: tensor for tensor in checkpoint.tensors})
        for use in self.uses:
            found.follow(use, [None if at is None else found.stored.get(self.names[at]) for at in use.inputs])
        found.follow_names()
        parts = {part for weight in found.weights.values() for part in weight.parts}
        extras = dict.fromkeys(tensor for tensor in found.extras if tensor not in parts)
        return Quantization(tuple(found.weights.values()), tuple(extras), tuple(found.errors.values()))


@dataclass
class _Found:
    stored: dict[str, Tensor]
    weights: dict[Tensor, QuantizedWeight] = field(default_factory=dict)  # By their codes, as the errors are.
    errors: dict[Tensor, CheckpointError] = field(default_factory=dict)
    extras: list[Tensor] = field(default_factory=list)
    _axes: dict[Tensor | None, int] = field(default_factory=dict)

    def follow(self, use: Use, inputs: list[Tensor | None]) -> None:
        first, second, third = (*inputs, None, None, None)[:3]
        if use.operator in _CHANNEL_AXES:
            self._axes |= dict.fromkeys(inputs, _CHANNEL_AXES[use.operator])
        elif use.operator == "MatMulNBits":
            if second is not None:
                self._add(second, partial(_n_bits, second, inputs[2:], use.settings))
        elif use.operator == "DequantizeLinear" and first and second and None not in inputs[: use.given]:
            recipe = _Recipe(first, second, third, use.settings.get("axis", 1), use.settings.get("block_size", 0))
            self._add(first, partial(_linear, recipe, self.stored))
        else:  # The scales of an activation, or of a float weight that the graph itself quantizes.
            self.extras += filter(None, inputs[1:])

    def follow_names(self) -> None:
        for name, codes in self.stored.items():
            base = name.removesuffix(_CODES)
            if base != name and (scale := self.stored.get(f"{base}_scale")) and codes.dtype.category != "float":
                recipe = _Recipe(codes, scale, self.stored.get(f"{base}_zero_point"), self._axes.get(codes))
                self._add(codes, partial(_linear, recipe, self.stored))

    def _add(self, codes: Tensor, make: Callable[[], QuantizedWeight]) -> None:
        if codes not in self.weights and codes not in self.errors:
            try:
                self.weights[codes] = make()
            except CheckpointError as error:
                self.errors[codes] = error


def _linear(recipe: _Recipe, stored: Collection[str]) -> QuantizedWeight:
    """(codes - zero point) * scale, with one scale for the tensor, for each index of an axis, or for each block."""
    codes, scale, zero = recipe.codes, recipe.scale, recipe.zero
    parts = tuple(filter(None, (codes, scale, zero)))
    _require_real_numbers(parts)
    if zero is not None and zero.numel not in (1, scale.numel):
        raise misfit(zero, f"{zero.name} has {zero.numel:,} zero points for {scale.numel:,} scales")
    shape, block = _as_matrices(recipe)
    steps = [Step("subtract", _as_numbers(zero), block)] if zero else []
    source = Scaled(shape, _as_numbers(codes), (*steps, Step("multiply", scale, block)), label=f"ONNX {codes.dtype}")
    plain_name = codes.name.removesuffix(_CODES)
    return _weight(source, codes.shape, codes.name if plain_name in stored else plain_name, parts)


def _as_matrices(recipe: _Recipe) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The codes' shape as a stack of matrices, and the rows and columns of those that share a scale."""
    shape, scale, axis, block_size = recipe.codes.shape, recipe.scale, recipe.axis, recipe.block_size
    if scale.numel == 1 or 0 in shape:
        return (math.prod(shape), 1), (1, 1)
    if axis is None:
        raise _unknown(recipe.codes, "it has several scales, and no known operator says along which axis")
    if not -len(shape) <= axis < len(shape) or block_size < 0:
        raise misfit(scale, f"{recipe.codes.name} has no axis {axis}, or no blocks of {block_size}")
    axis %= len(shape)
    outer, along, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    wanted = (*shape[:axis], -(-along // block_size), *shape[axis + 1 :]) if block_size else (along,)
    if scale.shape != wanted:
        raise misfit(scale, f"{scale.name} has shape {list(scale.shape)}, and {recipe.codes.name} needs {list(wanted)}")
    if block_size:
        return ((outer, along), (1, block_size)) if inner == 1 else ((outer, along, inner), (block_size, 1))
    return ((along, inner), (1, inner)) if outer == 1 else ((outer, along * inner), (outer, inner))


def _n_bits(codes: Tensor, inputs: Sequence[Tensor | None], settings: dict[str, int]) -> QuantizedWeight:
    """ONNX Runtime's MatMulNBits keeps a row of packed blocks for each output, as a torch Linear has its rows."""
    scale, zero, groups = (*inputs, None, None, None)[:3]
    rows, width, bits, size = (
        settings.get(key, usual) for key, usual in (("N", 0), ("K", 0), ("bits", 4), ("block_size", 0))
    )
    parts = tuple(filter(None, (codes, scale, zero)))
    if scale is None or groups or bits not in (2, 4, 8) or min(rows, width, size) < 1:
        raise _unknown(codes, "it is a kind of MatMulNBits that cannot be decoded")
    _require_real_numbers(parts)
    blocks = -(-width // size)
    is_packed = zero is not None and zero.dtype is DType.UINT8
    zeros = -(-blocks * bits // 8) if is_packed else blocks
    fits = codes.dtype is DType.UINT8 and codes.numel * 8 == rows * blocks * size * bits and size * bits % 8 == 0
    if not fits or scale.numel != rows * blocks or (zero and zero.numel != rows * zeros):
        raise misfit(codes, f"the parts of {codes.name} do not fit {rows:,} rows of {width:,} in blocks of {size}")

    def unpacked(tensor: Tensor, count: int) -> Tensor:
        return PackedIntegers((rows, count), replace(tensor, shape=(rows, tensor.numel // rows)), bits).as_tensor()

    middle = float(1 << bits - 1) if zero is None else unpacked(zero, blocks) if is_packed else _as_numbers(zero)
    steps = Step("subtract", middle, (1, size)), Step("multiply", scale, (1, size))
    source = Scaled((rows, width), unpacked(codes, width), steps, label=f"ONNX {bits}-bit")
    return _weight(source, (rows, width), codes.name, parts)


def _require_real_numbers(parts: tuple[Tensor, ...]) -> None:
    """The codes are first, and the scales second."""
    are_real = all(part.has_data and part.dtype.category not in ("complex", "bool") for part in parts)
    if not are_real or parts[1].dtype.category != "float":
        raise _unknown(parts[0], "one of its parts has a type that cannot be used")


def _weight(source: Source, shape: tuple[int, ...], name: str, parts: tuple[Tensor, ...]) -> QuantizedWeight:
    return QuantizedWeight(
        Tensor(DType.FLOAT32, shape, source).placed("model", name, parts[0].where), parts, parts[1:2]
    )


def _unknown(codes: Tensor, why: str) -> UnreadableError:
    path = next((blob.path for blob in codes.source.blobs()), None) if codes.source else None
    detail = f"the quantized weight {codes.name} cannot be decoded: {why}"
    return UnreadableError(path, "unknown_quantization", detail, "Use the model that it was quantized from")


@dataclass(frozen=True, eq=False)
class _Float4(Decoded):
    codes: Tensor

    def inputs(self) -> Iterable[Tensor]:
        return (self.codes,)

    def fill(self, first: int, out: Array) -> None:
        import numpy as np

        out[:, 0] = np.array(FP4, "<f4")[read_bytes(self.codes, first, len(out))]


def _as_numbers(tensor: Tensor) -> Tensor:
    """Codes of under a byte are carried as bits, and here they are needed as what they count."""
    if tensor.dtype is DType.FLOAT4_E2M1FN:
        return _Float4((tensor.numel, 1), tensor).as_tensor()
    return replace(tensor, dtype=DType.INT8) if tensor.dtype in small_integers.BITS else tensor
