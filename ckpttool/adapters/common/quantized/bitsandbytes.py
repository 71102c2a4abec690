"""bitsandbytes. Its tensors describe themselves, so it needs no config."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from ckpttool.adapters.common.quantized.module import Module
from ckpttool.model.dtypes import DType
from ckpttool.model.tensor import Tensor
from ckpttool.sources.code_table import TableCodes
from ckpttool.sources.decoded import Decoded
from ckpttool.sources.dense import checked_sizes
from ckpttool.sources.scaled import Scaled, Step

_STATE = "weight.quant_state.bitsandbytes__"
_KINDS = ("nf4", "fp4")
_MAX_STATE_BYTES = 1 << 16
_MAX_BLOCK = 1 << 16


def claims(module: Module) -> bool:
    if any(map(module.has, ("SCB", "weight.absmax", *(_STATE + kind for kind in _KINDS)))):
        return True
    return bool(module.settings) and module.has("weight") and module.peek("weight").dtype in (DType.INT8, DType.UINT8)


def decode(module: Module) -> Decoded:
    is_8bit = module.has("SCB") or (module.peek("weight").dtype is DType.INT8 and not module.has("weight.absmax"))
    if module.settings.get("load_in_4bit" if is_8bit else "load_in_8bit"):
        found, stated = (8, 4) if is_8bit else (4, 8)
        raise module.misfit(f"load_in_{stated}bit is set, and {module.name} has {found} bits", "config_mismatch")
    return _decode_8bit(module) if is_8bit else _decode_4bit(module)


def _decode_8bit(module: Module) -> Scaled:
    codes = module.matrix("weight", DType.INT8)
    scales = module.scale("SCB", codes.shape[0])
    if module.has("weight_format") and any(module.take("weight_format").read(0, 1)):
        raise module.unknown("bitsandbytes int8 in a GPU's tiled order (weight_format is not 0)")
    steps = Step("multiply", scales, (1, codes.shape[1])), Step("divide", 127.0)
    return Scaled(codes.shape, codes, steps, label="bitsandbytes int8")


def _decode_4bit(module: Module) -> TableCodes:
    codes = module.take("weight")  # Its dtype is only a label.
    kind = next((kind for kind in _KINDS if module.has(_STATE + kind)), _KINDS[0])
    state = _read_state(module, module.take(_STATE + kind, DType.UINT8))
    if (stated := module.settings.get("bnb_4bit_quant_type", kind)) != kind:
        raise module.misfit(f"bnb_4bit_quant_type is {stated}, and {module.name} is {kind}", "config_mismatch")
    shape, block = checked_sizes(module.path, state.get("shape")), _block(module, state, "blocksize")
    count = math.prod(shape)
    if codes.nbytes != (count + 1) // 2:
        raise module.wrong_shape(codes, f"{(count + 1) // 2:,} bytes for {list(shape)}")
    table, blocks = module.scale("weight.quant_map", 16), -(-count // block)
    scales = _nested(module, state, blocks) if "nested_offset" in state else module.scale("weight.absmax", blocks)
    return TableCodes(shape, codes, table, scales, block, label=f"bitsandbytes {kind}")


def _nested(module: Module, state: Mapping[str, Any], count: int) -> Tensor:
    """Scales that are themselves quantized."""
    codes, block = module.take("weight.absmax", DType.UINT8, shape=(count,)), _block(module, state, "nested_blocksize")
    table, scales = (
        module.scale("weight.nested_quant_map", 256),
        module.scale("weight.nested_absmax", -(-count // block)),
    )
    return TableCodes((count,), codes, table, scales, block, float(state["nested_offset"])).as_tensor()


def _read_state(module: Module, tensor: Tensor) -> Mapping[str, Any]:
    try:
        state = json.loads(tensor.read(0, min(tensor.numel, _MAX_STATE_BYTES)))
    except ValueError:
        state = None
    if not isinstance(state, dict):
        raise module.misfit(f"{tensor.name} does not hold a JSON object")
    return state


def _block(module: Module, state: Mapping[str, Any], key: str) -> int:
    size = module.count(state, key)
    if size % 2 or size > _MAX_BLOCK:
        raise module.misfit(f"{module.name} has a {key} of {size:,}")
    return size
