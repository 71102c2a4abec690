"""Whole tensors in memory, as torch tensors. torch is not imported until they are asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpttool.model.dtypes import DType
from ckpttool.model.errors import UnreadableError
from ckpttool.model.installing import install_command
from ckpttool.model.tensor import Tensor, no_such_type, read_whole, verify_checksums


def to_torch(tensors: Sequence[Tensor]) -> list[Any]:
    """Tied tensors are one object."""
    try:
        import torch
    except ImportError as error:
        remedy = f"Install it with {install_command('torch')}, or read each tensor with Tensor.numpy()"
        raise UnreadableError(None, "missing_dependency", "a state dict needs torch", remedy) from error

    made: dict[Any, Any] = {}
    for tensor in tensors:
        if (tensor.memory or tensor) not in made:
            made[tensor.memory or tensor] = _torch_tensor(torch, tensor)
    verify_checksums(tensors)
    return [made[tensor.memory or tensor] for tensor in tensors]


def _torch_tensor(torch: Any, tensor: Tensor) -> Any:
    name = str(tensor.dtype)
    if tensor.dtype in (DType.QUINT4X2, DType.QUINT2X4) or not hasattr(torch, name):
        raise no_such_type(tensor, "torch")
    dtype = getattr(torch, name.removeprefix("q"))
    if tensor.layout == "meta":
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
    result = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    read_whole(tensor, result.view(-1).view(torch.uint8).numpy().data if tensor.numel else memoryview(bytearray()))
    if tensor.layout != "quantized":
        return result
    scheme: Any = tensor.source
    if scheme.axis is None:
        return torch._make_per_tensor_quantized_tensor(result, scheme.scale, scheme.zero_point)
    scales, zero_points = (_torch_tensor(torch, each) for each in (scheme.scale, scheme.zero_point))
    return torch._make_per_channel_quantized_tensor(result, scales, zero_points, scheme.axis)
