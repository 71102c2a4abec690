"""Torch tensors as the lazy tensors that the writers take: copied aside, or read where they are."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.compute.cores import usable_cores
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import BY_NAME
from ckpttool.model.errors import RefusedError
from ckpttool.model.limits import MIB
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.dense import Contiguous
from ckpttool.storage.blobs import MemoryBlob

Buffers = dict[int, list[Any]]  # numpy arrays of bytes, by their size.
_SMALL_BYTES = 1 << 15
_PIECE_BYTES = 16 * MIB
_MAX_THREADS = 8  # Memory is no faster with more.


class Snapshot:
    """The tensors of one save. With `copy`, and once sealed, they are safe from what training does next.

    It takes over the buffers of the `previous` one, which must be done with: filling memory that is already mapped is
    several times faster than filling new memory.
    """

    def __init__(self, *, copy: bool, previous: Snapshot | None = None) -> None:
        self._copy = copy
        self._spare: Buffers = previous._used if previous else {}
        self._used: Buffers = {}
        self._pending: list[tuple[Any, Any]] = []  # Large copies, as (to, from), left for `seal` to make together.
        self._taken: dict[Hashable, tuple[Any, Source]] = {}  # The value is kept, so that its address is not reused.
        self._held: dict[Hashable, tuple[Any, Any]] = {}

    def take(self, value: Any, where: str) -> Tensor:
        """Tied tensors get one source."""
        require_storable(value, where)
        value = value.detach()
        if (key := _memory_of(value)) not in self._taken:
            self._taken[key] = value, _in_memory(self._copied(value), value) if self._copy else _in_place(value)
        return Tensor(BY_NAME[dtype_name(value.dtype)], tuple(value.shape), self._taken[key][1], name=where)

    def hold(self, value: Any, where: str) -> Any:
        """As `take`, but as a torch tensor for torch's own writers. Tied tensors get one object."""
        import torch

        require_storable(value, where)
        if (key := _memory_of(value)) not in self._held:
            held = value
            if self._copy and value.numel():
                held = torch.from_numpy(self._copied(value)).view(value.dtype).view(value.shape)
            self._held[key] = value, held
        return self._held[key][1]

    def seal(self) -> None:
        """Finish the copies, and let go of the live tensors and of the buffers that were not needed again."""
        pending, self._pending, self._spare, self._taken, self._held = self._pending, [], {}, {}, {}
        pieces = [
            (target[start : start + _PIECE_BYTES], source[start : start + _PIECE_BYTES])
            for target, source in pending
            for start in range(0, len(source), _PIECE_BYTES)
        ]
        if pieces:
            # Not torch's own threads: they all meet after each tensor, which on busy cores takes longer than the copy.
            count = min(usable_cores(), _MAX_THREADS)
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(_copy_pieces, (pieces[first::count] for first in range(count))))

    def _copied(self, value: Any) -> Any:
        """A numpy array of bytes, which has the values once the snapshot is sealed."""
        import torch

        size = value.numel() * value.element_size()
        buffer = self._spare[size].pop() if self._spare.get(size) else _new_buffer(size, pinned=value.is_cuda)
        self._used.setdefault(size, []).append(buffer)
        if size >= _SMALL_BYTES and (octets := _octets(value)) is not None:
            self._pending.append((buffer, octets))
        elif size:
            torch.from_numpy(buffer).view(value.dtype).view(value.shape).copy_(value)
        return buffer


def _memory_of(value: Any) -> Hashable:
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()


def _in_memory(octets: Any, value: Any) -> Source:
    return Contiguous(MemoryBlob(Path("memory"), octets), 0, value.element_size())


def _copy_pieces(pieces: list[tuple[Any, Any]]) -> None:
    for target, source in pieces:
        target[:] = source


def _octets(value: Any) -> Any:
    """A tensor's memory as a numpy array of bytes, if that is its elements in C order."""
    import torch

    if value.device.type != "cpu" or not value.is_contiguous() or value.is_conj() or value.is_neg():
        return None
    return value.view(-1).view(torch.uint8).numpy() if value.numel() > 1 else None


def _new_buffer(size: int, *, pinned: bool) -> Any:
    import numpy as np
    import torch

    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    return np.empty(size, np.uint8)  # Unlike torch, numpy asks for huge pages, which are far quicker to fill.


def _in_place(value: Any) -> Source:
    import torch

    if (octets := _octets(value)) is not None:
        return _in_memory(octets, value)
    if value.is_cuda:  # It is read on other threads, which do not wait for this one's stream.
        torch.cuda.current_stream(value.device).synchronize()
    return _Live(value)


@dataclass(frozen=True, slots=True, eq=False)
class _Live(Source):
    value: Any

    def blobs(self) -> tuple[Blob, ...]:
        return ()

    def read_into(self, start: int, out: memoryview) -> None:
        import torch

        _copy_range(self.value, start, torch.frombuffer(out, dtype=torch.uint8).view(self.value.dtype))


def _copy_range(value: Any, start: int, out: Any) -> None:
    """Elements in C order from any strides, with no copy of the whole."""
    if value.dim() < 2 or value.is_contiguous():
        out.copy_((value if value.dim() == 1 else value.view(-1))[start : start + len(out)])
        return
    width = value[0].numel()
    while len(out):
        row, skipped = divmod(start, width)
        if skipped or len(out) < width:
            count = min(width - skipped, len(out))
            _copy_range(value[row], skipped, out[:count])
        else:
            count = len(out) // width * width
            out[:count].view(-1, *value.shape[1:]).copy_(value[row : row + count // width])
        start, out = start + count, out[count:]


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def require_supported_sharding(value: Any, where: str) -> None:
    if any(kind.__name__ == "ShardedTensor" for kind in type(value).__mro__):
        detail = f"{where} is a ShardedTensor, and Checkpointer takes sharded state only as DTensors"
        remedy = "Use torch.distributed.checkpoint; ckpttool's commands list, validate and prune its folders"
        raise RefusedError(None, "sharded_state", detail, remedy)


def require_storable(value: Any, where: str) -> None:
    import torch

    require_supported_sharding(value, where)
    if torch.nn.parameter.is_lazy(value) or value.is_meta:
        raise RefusedError(None, "no_data", f"{where} has no values yet", "Initialize the model before saving it")
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    if is_wrapper or not is_dense or dtype_name(value.dtype) not in BY_NAME:
        detail = f"{where} is a {type(value).__name__} of {value.dtype} ({value.layout}), which cannot be stored"
        raise RefusedError(None, "cannot_hold", detail, "Have state_dict() give plain dense tensors")
