"""Whole tensors in memory, as numpy arrays and torch tensors. Neither library is imported until it is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import DamagedError, RefusedError, UnreadableError
from ckpttool.model.tensor import CHUNK_BYTES, Tensor

# Mantissa bits, exponent bias, and the codes that are NaN.
_FLOAT8 = {
    DType.FLOAT8_E4M3FN: (3, 7, (0x7F, 0xFF)),
    DType.FLOAT8_E4M3FNUZ: (3, 8, (0x80,)),
    DType.FLOAT8_E5M2FNUZ: (2, 16, (0x80,)),
}


def to_numpy(tensor: Tensor) -> Any:
    import numpy as np

    if tensor.dtype.category == "bits":
        raise _no_such_type(tensor, "numpy")
    octets = np.empty(tensor.nbytes if tensor.has_data else 0, np.uint8)
    _fill(tensor, octets.data)
    _require_sound([tensor])
    values = octets.view(tensor.dtype.numpy) if tensor.dtype.numpy else _widened(octets, tensor.dtype)
    return values.reshape(tensor.shape)


def _widened(octets: Any, dtype: DType) -> Any:
    import numpy as np

    if dtype is DType.BFLOAT16:
        return (octets.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype is DType.COMPLEX32:
        return octets.view("<f2").astype(np.float32).view(np.complex64)
    codes = np.arange(256)
    if dtype is DType.FLOAT8_E5M2:  # The upper half of a float16.
        table = (codes << 8).astype(np.uint16).view(np.float16)
    elif dtype is DType.FLOAT8_E8M0FNU:
        table = np.where(codes < 255, np.ldexp(1.0, codes - 127), np.nan)
    else:
        bits, bias, not_numbers = _FLOAT8[dtype]
        exponent, mantissa = np.divmod(codes & 0x7F, 1 << bits)
        table = np.ldexp(mantissa + (exponent > 0) * 2.0**bits, np.maximum(exponent, 1) - bias - bits)
        table[0x80:] *= -1
        table[list(not_numbers)] = np.nan
    return table.astype(np.float32)[octets]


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
    step = 8 * CHUNK_BYTES // itemsize
    for start in range(0, max(tensor.numel, 1), step):
        tensor.read_into(start, out[start * itemsize : (start + step) * itemsize])


def _require_sound(tensors: Iterable[Tensor]) -> None:
    from zlib_ng import zlib_ng

    records: dict[Blob, str] = {}
    for tensor in tensors:
        for blob in tensor.source.blobs() if tensor.source else ():
            records.setdefault(blob.enclosing()[0], tensor.name)
    for record, name in records.items():
        if record.crc is not None:
            value = 0
            for offset in range(0, record.size, CHUNK_BYTES):
                value = zlib_ng.crc32(record.read(offset, CHUNK_BYTES), value)
            if value != record.crc:
                detail = f"{record.label} ({name}) fails its CRC-32: its bytes have changed since it was saved"
                raise DamagedError(record.path, "crc_mismatch", detail, "Restore the file from another copy")
