"""Whole tensors in memory, as numpy arrays and torch tensors. Neither library is imported until it is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError, UnreadableError
from ckpttool.model.numbers import decode
from ckpttool.model.tensor import CHUNK_BYTES, Tensor


def to_numpy(tensor: Tensor) -> Any:
    import numpy as np

    if tensor.dtype.category == "bits":
        raise _no_such_type(tensor, "numpy")
    octets = np.empty(tensor.nbytes if tensor.has_data else 0, np.uint8)
    _fill(tensor, octets.data)
    _require_sound([tensor])
    return decode(octets.data, tensor.dtype).reshape(tensor.shape)


def to_torch(tensors: Sequence[Tensor]) -> list[Any]:
    """Tied tensors are one object."""
    try:
        import torch
    except ImportError as error:
        remedy = "Install it with `pip install 'ckpttool[torch]'`, or read each tensor with Tensor.numpy()"
        raise UnreadableError(None, "missing_dependency", "a state dict needs torch", remedy) from error

    made: dict[Any, Any] = {}
    for tensor in tensors:
        if (tensor.memory or tensor) not in made:
            made[tensor.memory or tensor] = _torch_tensor(torch, tensor)
    _require_sound(tensors)
    return [made[tensor.memory or tensor] for tensor in tensors]


def _torch_tensor(torch: Any, tensor: Tensor) -> Any:
    name = str(tensor.dtype)
    if tensor.dtype in (DType.QUINT4X2, DType.QUINT2X4) or not hasattr(torch, name):
        raise _no_such_type(tensor, "torch")
    dtype = getattr(torch, name.removeprefix("q"))
    if tensor.layout == "meta":
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
    result = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    _fill(tensor, result.view(-1).view(torch.uint8).numpy().data if tensor.numel else memoryview(bytearray()))
    if tensor.layout != "quantized":
        return result
    scheme: Any = tensor.source
    if scheme.axis is None:
        return torch._make_per_tensor_quantized_tensor(result, scheme.scale, scheme.zero_point)
    scales, zero_points = (_torch_tensor(torch, each) for each in (scheme.scale, scheme.zero_point))
    return torch._make_per_channel_quantized_tensor(result, scales, zero_points, scheme.axis)


def _no_such_type(tensor: Tensor, library: str) -> RefusedError:
    detail = f"{tensor.name} is {tensor.dtype}, which cannot be given to {library}"
    return RefusedError(None, "cannot_hold", detail, "Take its bytes with Tensor.read()")


def _fill(tensor: Tensor, out: memoryview) -> None:
    itemsize = tensor.dtype.itemsize
    step = max(8 * CHUNK_BYTES, tensor.source.chunk_bytes if tensor.source else 0) // itemsize
    for start in range(0, max(tensor.numel, 1), step):
        tensor.read_into(start, out[start * itemsize : (start + step) * itemsize])


def _require_sound(tensors: Iterable[Tensor]) -> None:
    records: dict[Blob, str] = {}
    for tensor in tensors:
        for blob in tensor.source.blobs() if tensor.source else ():
            records.setdefault(blob.enclosing()[0], tensor.name)
    for record, name in records.items():
        record.verify(name)
