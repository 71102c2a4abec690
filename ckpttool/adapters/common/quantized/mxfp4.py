"""MXFP4, as gpt-oss keeps its experts: `gate_up_proj_blocks` and `gate_up_proj_scales`."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.adapters.common.quantized.module import Module
from ckpttool.model.dtypes import DType
from ckpttool.sources.transposed_codes import TransposedFp4


def claims(module: Module) -> bool:
    parts = [module.peek(part) for part in ("blocks", "scales") if module.has(part)]
    is_bytes = all(part.dtype is DType.UINT8 for part in parts)
    return module.prefix.endswith("_") and is_bytes and len(parts) > (0 if module.settings else 1)


def decode(module: Module) -> TransposedFp4:
    blocks = module.take("blocks")
    if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
        raise module.wrong_shape(blocks, "[experts, outputs, inputs / 32, 16]")
    exponents = module.take("scales", shape=blocks.shape[:-1])
    module.scales.append(replace(exponents, dtype=DType.FLOAT8_E8M0FNU))
    experts, outputs, groups = exponents.shape
    return TransposedFp4((experts, groups * 32, outputs), blocks, exponents, label="MXFP4")
