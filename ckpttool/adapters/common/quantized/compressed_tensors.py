"""compressed-tensors, as llm-compressor saves it for vLLM."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpttool.adapters.common.quantized.module import Module
from ckpttool.model.dtypes import DType
from ckpttool.model.numbers import FLOAT8_FORMATS, decode_one
from ckpttool.model.tensor import Tensor
from ckpttool.sources.decoded import Decoded, read_columns
from ckpttool.sources.scaled import PackedFp4, PackedIntegers, Scaled, Step, fields

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_Settings = Mapping[str, Any]
_BYTE_CODES = (DType.INT8, *FLOAT8_FORMATS)


def claims(module: Module) -> bool:
    if module.has("weight_packed") or (module.has("weight_scale") and not module.has("weight")):
        return True
    # Beside a float weight, a scale only says how it will be quantized.
    return module.has("weight") and module.peek("weight").dtype in _BYTE_CODES


def require_known(module: Module) -> None:
    """These change what every weight of the model means."""
    sparsity = module.settings.get("sparsity_config")
    if sparsity and not (isinstance(sparsity, Mapping) and sparsity.get("format") == "dense"):
        raise module.unknown("compressed-tensors and a sparsity_config")
    if module.settings.get("transform_config"):
        raise module.unknown("compressed-tensors and a transform_config")


def decode(module: Module) -> Scaled:
    group = _group_of(module)
    layout = group.get("format") or module.settings.get("format")
    if layout not in _DECODERS:
        raise module.unknown(f"compressed-tensors in the format {layout}")
    return _DECODERS[layout](module, group["weights"])


def _group_of(module: Module) -> _Settings:
    """A module's name decides before a pattern, and that before a class, which the files do not record."""
    groups = [each for each in (module.settings.get("config_groups") or {}).values() if each.get("weights")]
    targets: list[tuple[str, _Settings]] = [(target, each) for each in groups for target in each.get("targets") or ()]
    named = [each for target, each in targets if target == module.name]
    named += [each for target, each in targets if target.startswith("re:") and re.match(target[3:], module.name)]
    return named[0] if named else _group_by_class(module, targets)


def _group_by_class(module: Module, targets: list[tuple[str, _Settings]]) -> _Settings:
    is_embedding = bool(re.search(r"emb[^.]*$|wte$", module.name))
    classes = [(target, each) for target, each in targets if target.isidentifier() and target[0].isupper()]
    fitting = [each for target, each in classes if ("Embedding" in target) == is_embedding]
    fitting = fitting or [each for _, each in classes]
    if not fitting:
        raise module.misfit(f"{module.name} is quantized, and no entry of config_groups names it", "config_mismatch")
    if any(each["weights"] != fitting[0]["weights"] for each in fitting):
        raise module.unknown(f"compressed-tensors groups that tell {module.name} apart only by its class")
    return fitting[0]


def _scale_step(module: Module, weights: _Settings, shape: tuple[int, ...]) -> Step:
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    if strategy == "tensor":
        return Step("multiply", module.scale("weight_scale", 1))
    if strategy == "block":
        block = module.block_size(weights, "block_structure")
    elif strategy in ("group", "tensor_group"):
        block = 1, module.count(weights, "group_size", or_all=shape[-1])
    elif strategy == "channel":
        block = 1, shape[-1]
    else:
        raise module.unknown(f"compressed-tensors and the strategy {strategy}")
    scale = module.scale("weight_scale")
    module.require_grid(scale, shape, block)
    order = module.take("weight_g_idx", DType.INT32, shape=shape[-1:]) if module.has("weight_g_idx") else None
    return Step("multiply", scale, block, order)


def _has_zero_point(module: Module, weights: _Settings) -> bool:
    return module.has("weight_zero_point") or weights.get("symmetric") is False


def _label(weights: _Settings) -> str:
    return f"compressed-tensors {'fp' if weights.get('type') == 'float' else 'int'}{weights.get('num_bits', 8)}"


def _bytes(module: Module, weights: _Settings) -> Scaled:
    codes = module.matrix("weight", *(FLOAT8_FORMATS if weights.get("type") == "float" else [DType.INT8]), stacked=True)
    steps = [_scale_step(module, weights, codes.shape)]
    if _has_zero_point(module, weights):
        points = module.take("weight_zero_point", shape=module.scales[0].shape)
        steps.insert(0, replace(steps[0], operation="subtract", operand=points))
    return Scaled(codes.shape, codes, tuple(steps), label=_label(weights))


def _packed_integers(module: Module, weights: _Settings) -> Scaled:
    packed, bits = module.matrix("weight_packed", DType.INT32), module.count(weights, "num_bits")
    if bits > 8:
        raise module.unknown(f"compressed-tensors of {bits} bits")
    sizes = module.take("weight_shape", DType.INT64, DType.INT32, shape=(2,))
    rows, columns = (decode_one(sizes.read(axis, axis + 1), sizes.dtype) for axis in range(2))
    if packed.shape != (rows, -(-columns * bits // 32)):
        if packed.shape == (rows, -(-columns // (32 // bits))):
            raise module.unknown(f"compressed-tensors of {bits} bits in padded words")
        raise module.wrong_shape(packed, f"{[rows, -(-columns * bits // 32)]} for {bits} bits")
    scale = _scale_step(module, weights, (rows, columns))
    points = _zero_points(module, bits, module.scales[0]) if _has_zero_point(module, weights) else None
    steps = [replace(scale, operation="subtract", operand=points), scale] if points else [scale]
    if points is None or not isinstance(points.source, _PackedDown):  # Only packed zero points have the codes' offset.
        steps.insert(0, Step("subtract", float(1 << (bits - 1))))
    codes = PackedIntegers((rows, columns), packed, bits).as_tensor()
    return Scaled((rows, columns), codes, tuple(steps), label=_label(weights))


def _zero_points(module: Module, bits: int, scale: Tensor) -> Tensor:
    if module.peek("weight_zero_point").dtype is DType.INT8:
        return module.take("weight_zero_point", shape=scale.shape)
    if len(scale.shape) != 2:
        raise module.wrong_shape(scale, "a matrix")
    packed = module.take("weight_zero_point", DType.INT32, shape=(-(-scale.shape[0] * bits // 32), scale.shape[1]))
    return _PackedDown(scale.shape, packed, bits).as_tensor()


@dataclass(frozen=True, eq=False)
class _PackedDown(Decoded):
    """Numbers that are packed along the columns of a matrix."""

    packed: Tensor
    bits: int

    @property
    def tile_rows(self) -> int:
        return -(-super().tile_rows // 32) * 32

    def inputs(self) -> Iterable[Tensor]:
        return (self.packed,)

    def fill(self, first: int, out: Array) -> None:
        rows = range(first * self.bits // 32, -(-(first + len(out)) * self.bits // 32))
        words = read_columns(self.packed, self.width, rows, range(self.width))
        out[:] = fields(words.T.copy().view("u1"), self.bits)[:, : len(out)].T


def _nvfp4(module: Module, weights: _Settings) -> Scaled:
    packed = module.matrix("weight_packed", DType.UINT8)
    shape = packed.shape[0], packed.shape[1] * 2
    scale = _scale_step(module, weights, shape)
    overall = module.scale("weight_global_scale", 1)
    grid = Scaled(module.scales[0].shape, module.scales[0], (Step("divide", overall),)).as_tensor()
    return Scaled(shape, PackedFp4(shape, packed).as_tensor(), (replace(scale, operand=grid),), label="NVFP4")


_DECODERS = {
    "float-quantized": _bytes,
    "int-quantized": _bytes,
    "naive-quantized": _bytes,
    "pack-quantized": _packed_integers,
    "nvfp4-pack-quantized": _nvfp4,
}
