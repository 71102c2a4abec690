"""MLX's affine quantization."""

from __future__ import annotations

from collections.abc import Mapping

from ckpttool.adapters.common.quantized.module import Module
from ckpttool.model.dtypes import DType
from ckpttool.sources.scaled import PackedIntegers, Scaled, Step


def claims(module: Module) -> bool:
    if module.has("weight"):
        return module.peek("weight").dtype is DType.UINT32
    return module.has("scales") and module.has("biases")


def decode(module: Module) -> Scaled:
    own = module.settings.get(module.name)
    settings = {**module.settings, "mode": "affine", **own} if isinstance(own, Mapping) else module.settings
    if (mode := settings.get("mode", "affine")) != "affine":
        raise module.unknown(f"MLX in the mode {mode}")
    bits, group_size = module.count(settings, "bits"), module.count(settings, "group_size")
    if bits > 8:
        raise module.unknown(f"MLX of {bits} bits")
    packed = module.matrix("weight", DType.UINT32, stacked=True)
    shape, block = (*packed.shape[:-1], packed.shape[-1] * 32 // bits), (1, group_size)
    if packed.shape[-1] * 32 % (bits * group_size):
        raise module.wrong_shape(packed, f"rows of whole groups of {group_size}, at {bits} bits")
    scales, biases = module.scale("scales"), module.scale("biases")
    for grid in (scales, biases):
        module.require_grid(grid, shape, block)
    steps = Step("multiply", scales, block), Step("add", biases, block)
    return Scaled(shape, PackedIntegers(shape, packed, bits).as_tensor(), steps, label=f"MLX {bits}-bit")
