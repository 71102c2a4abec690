"""The stored tensors of one layer, as a scheme takes them apart."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.model.dtypes import DType
from ckpttool.model.errors import DamagedError, UnreadableError
from ckpttool.model.numbers import FLOAT8_FORMATS
from ckpttool.model.tensor import Tensor

CODE_TYPES = frozenset({*FLOAT8_FORMATS, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.UINT32})
_REMEDY = "Copy the weights and their config again, from one export"


@dataclass
class Module:
    path: Path
    prefix: str  # What the names of its tensors begin with, such as "model.layers.0.mlp.up_proj.".
    tensors: Mapping[str, Tensor]  # All of the model's, by name.
    settings: Mapping[str, Any]
    leaf: str = "weight"  # A layer of fused experts calls it otherwise, as in `up_proj` and `up_proj_scale_inv`.
    taken: list[Tensor] = field(default_factory=list)  # A scheme takes the codes first.
    scales: list[Tensor] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.prefix[:-1]

    @property
    def weight_name(self) -> str:
        return self.name if self.prefix.endswith("_") else self.prefix + self.leaf

    def name_of(self, part: str) -> str:
        if self.leaf == "weight":
            return self.prefix + part
        return f"{self.prefix}{self.leaf}{part.removeprefix('weight') if part.startswith('weight') else f'_{part}'}"

    def has(self, part: str) -> bool:
        return self.name_of(part) in self.tensors

    def peek(self, part: str) -> Tensor:
        if (tensor := self.tensors.get(self.name_of(part))) is None:
            raise self.misfit(f"{self.name_of(part)} is missing, and the quantized weight needs it", "missing_part")
        return tensor

    def take(self, part: str, *dtypes: DType, shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = self.peek(part)
        if dtypes and tensor.dtype not in dtypes:
            raise self.misfit(f"{tensor.name} is {tensor.dtype}, and should be {' or '.join(dtypes)}")
        if shape is not None and tensor.shape != shape:
            raise self.wrong_shape(tensor, str(list(shape)))
        if not tensor.numel or not tensor.has_data:
            raise self.misfit(f"{tensor.name} has no values")
        self.taken.append(tensor)
        return tensor

    def matrix(self, part: str, *dtypes: DType, stacked: bool = False) -> Tensor:
        tensor = self.take(part, *dtypes)
        if len(tensor.shape) < 2 or (len(tensor.shape) > 2 and not stacked):
            raise self.wrong_shape(tensor, "a matrix")
        return tensor

    def scale(self, part: str, count: int | None = None) -> Tensor:
        tensor = self.take(part)
        if tensor.dtype.category != "float":
            raise self.misfit(f"{tensor.name} is {tensor.dtype}, and should be a float")
        if count is not None and tensor.numel != count:
            raise self.wrong_shape(tensor, f"{count:,} values")
        self.scales.append(tensor)
        return tensor

    def require_grid(self, grid: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> None:
        """Axes of size 1 may be left out or added."""
        wanted = (*shape[:-2], *(math.ceil(size / step) for size, step in zip(shape[-2:], block, strict=True)))
        if grid.shape != wanted and [size for size in grid.shape if size != 1] != [
            size for size in wanted if size != 1
        ]:
            raise self.wrong_shape(grid, f"{list(wanted)} for {list(shape)} in blocks of {block[0]} by {block[1]}")

    def count(self, settings: Mapping[str, Any], key: str, *, or_all: int | None = None) -> int:
        """A setting that is a positive number. With `or_all`, -1 stands for that."""
        value = or_all if or_all and settings.get(key) == -1 else settings.get(key)
        if type(value) is not int or value < 1:
            raise self.misfit(f"the quantization config gives {key} as {value!r}", "config_mismatch")
        return value

    def block_size(self, settings: Mapping[str, Any], key: str) -> tuple[int, int]:
        value = settings.get(key)
        if not isinstance(value, (list, tuple)) or len(value) != 2:
            raise self.misfit(f"the quantization config gives {key} as {value!r}", "config_mismatch")
        return self.count({key: value[0]}, key), self.count({key: value[1]}, key)

    def wrong_shape(self, tensor: Tensor, wanted: str) -> DamagedError:
        detail = f"{tensor.name} has the shape {list(tensor.shape)}, where the other parts and the config need {wanted}"
        return self.misfit(detail)

    def misfit(self, detail: str, cause: str = "quantization_mismatch") -> DamagedError:
        return DamagedError(self.path, cause, detail, _REMEDY)

    def unknown(self, scheme: str) -> UnreadableError:
        return unknown_scheme(self.path, scheme)


def unknown_scheme(path: Path, scheme: str) -> UnreadableError:
    detail = f"its weights are quantized with {scheme}, which cannot be decoded"
    return UnreadableError(path, "unknown_quantization", detail, "Dequantize it with the library that wrote it")
