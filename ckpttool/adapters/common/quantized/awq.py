"""AWQ, as AutoAWQ saves it."""

from __future__ import annotations

from ckpttool.adapters.common.quantized.module import Module
from ckpttool.model.dtypes import DType
from ckpttool.sources.transposed_codes import PackedAlongOutputs

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def claims(module: Module) -> bool:
    return module.has("qweight") or module.has("qzeros")


def decode(module: Module) -> PackedAlongOutputs:
    settings = {_OLD_KEYS.get(key, key): value for key, value in module.settings.items()}
    for key in ("version", "format", "checkpoint_format"):
        if (layout := str(settings.get(key) or "gemm").lower()) != "gemm":
            raise module.unknown(f"AWQ in the layout {layout}")
    if settings.get("backend") == "llm-awq":
        raise module.unknown("AWQ in the layout of llm-awq")
    if (bits := module.count(settings, "bits")) != 4:
        raise module.unknown(f"AWQ of {bits} bits")
    codes = module.matrix("qweight", DType.INT32)
    inputs, outputs = codes.shape[0], codes.shape[1] * 8
    group_size = min(module.count(settings, "group_size", or_all=inputs), inputs)
    groups = -(-inputs // group_size)
    zero_points = module.take("qzeros", DType.INT32, shape=(groups, outputs // 8))
    scales = module.scale("scales")
    if scales.shape != (groups, outputs):
        raise module.wrong_shape(scales, str([groups, outputs]))
    return PackedAlongOutputs((outputs, inputs), codes, zero_points, scales, group_size, label="AWQ 4-bit")
