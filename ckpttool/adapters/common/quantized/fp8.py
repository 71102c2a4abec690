"""8-bit codes in `weight`, with a scale for the tensor, each output or each block."""

from __future__ import annotations

import sys
from dataclasses import replace

from ckpttool.adapters.common.quantized.module import Module
from ckpttool.model.dtypes import DType
from ckpttool.model.numbers import FLOAT8_FORMATS
from ckpttool.model.tensor import Tensor
from ckpttool.sources.scaled import Scaled, Step

SCALES = ("weight_scale_inv", "weight_scale", "scale_weight", "scale")  # Each multiplies, whatever its name says.


def claims(module: Module) -> bool:
    """With settings, a float8 matrix must have a scale. Without, it may be a plain cast."""
    scales = [name for name in SCALES if module.has(name)]
    if not module.has("weight"):
        return bool(module.settings) and bool({*scales} - {"scale"})
    weight = module.peek("weight")
    if weight.dtype in FLOAT8_FORMATS:
        return bool(scales) or (bool(module.settings) and len(weight.shape) > 1)
    if module.settings:
        return bool({*scales} - {"scale"}) or (weight.dtype is DType.INT8 and bool(scales))
    return weight.dtype is DType.INT8 and "weight_scale" in scales


def decode(module: Module) -> Scaled:
    is_integer = module.peek("weight").dtype is DType.INT8
    if is_integer and module.settings:
        raise module.unknown("fp8 that holds pairs of 4-bit floats in int8")
    codes = module.matrix("weight", *([DType.INT8] if is_integer else FLOAT8_FORMATS), stacked=True)
    scale = _scale(module, next(filter(module.has, SCALES), SCALES[0]))
    shape, block, extent = _layout(module, codes.shape, scale)
    steps = [Step("multiply", scale, block)]
    if module.has("weight_zero_point"):
        steps.insert(0, Step("subtract", module.take("weight_zero_point", shape=scale.shape), block))
    return Scaled(shape, codes, tuple(steps), label=sys.intern(f"{'int8' if is_integer else 'fp8'} {extent}"))


def _scale(module: Module, name: str) -> Tensor:
    if module.peek(name).dtype is not DType.UINT8:
        return module.scale(name)
    module.scales.append(replace(module.take(name), dtype=DType.FLOAT8_E8M0FNU))  # An exponent alone.
    return module.scales[-1]


def _layout(module: Module, shape: tuple[int, ...], scale: Tensor) -> tuple[tuple[int, ...], tuple[int, int], str]:
    if module.settings.get("weight_block_size"):
        block = module.block_size(module.settings, "weight_block_size")
        module.require_grid(scale, shape, block)
        return shape, block, f"in {block[0]}x{block[1]} blocks"
    if scale.numel == 1:
        return shape, (1, 1), "per tensor"
    if not module.settings and scale.shape not in (shape[:-1], (*shape[:-1], 1)):
        raise module.unknown("scales for blocks whose size no config.json gives")
    if len(shape) == 3 and scale.numel == shape[0]:
        return shape, (shape[1], shape[2]), "per tensor"
    module.require_grid(scale, shape, (1, shape[-1]))
    return shape, (1, shape[-1]), "per channel"
