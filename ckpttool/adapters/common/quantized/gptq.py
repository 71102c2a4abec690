"""GPTQ, as AutoGPTQ and GPTQModel save it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpttool.adapters.common.quantized.module import Module
from ckpttool.model.dtypes import DType
from ckpttool.sources.transposed_codes import PackedAlongInputs


def claims(module: Module) -> bool:
    return module.has("qweight") or module.has("qzeros") or (module.has("B") and module.has("s"))  # Those: Marlin's.


def decode(module: Module) -> PackedAlongInputs:
    settings = {**module.settings, **_overrides(module)}
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format") or version not in ("gptq", "gptq_v2"):
        raise module.unknown(f"GPTQ in the format {'marlin' if settings.get('is_marlin_format') else version}")
    if (words := str(settings.get("pack_dtype") or "int32").removeprefix("torch.")) != "int32":
        raise module.unknown(f"GPTQ packed in {words}")
    if (bits := module.count(settings, "bits")) not in (2, 3, 4, 8):
        raise module.unknown(f"GPTQ of {bits} bits")
    codes = module.matrix("qweight", DType.INT32)
    inputs, outputs = codes.shape[0] * 32 // bits, codes.shape[1]
    group_size = min(module.count(settings, "group_size", or_all=inputs), inputs)
    groups = -(-inputs // group_size)
    zero_points = module.take("qzeros", DType.INT32, shape=(groups, -(-outputs * bits // 32)))
    scales = module.scale("scales")
    if scales.shape != (groups, outputs):
        raise module.wrong_shape(scales, str([groups, outputs]))
    is_ordered = not module.has("g_idx") and not (settings.get("desc_act") and groups > 1)
    order = None if is_ordered else module.take("g_idx", DType.INT32, DType.INT64, shape=(inputs,))
    return PackedAlongInputs(
        (outputs, inputs), codes, zero_points, scales, group_size, bits, order,
        zero_points_less_one=version == "gptq", symmetric=settings.get("sym") is True, label=f"GPTQ {bits}-bit",
    )  # fmt: skip


def _overrides(module: Module) -> Mapping[str, Any]:
    """The first rule of `dynamic` that matches the start of the module's name."""
    rules = module.settings.get("dynamic")
    for pattern, changes in rules.items() if isinstance(rules, Mapping) else ():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), module.name):
            return changes if isinstance(changes, Mapping) else {}
    return {}
